// Several runs on one page.

const HUES = 10;
const colourOf = (run) => `run${run % HUES}`;

function tableSection({head, numeric, rows, best, notes}, runs) {
  const side = (column) => (numeric[column] ? ".number" : "");
  const name = (text) => (runs.includes(text) ? html(`span.key.${colourOf(runs.indexOf(text))}`, text) : text);
  const body = rows.map(([first, ...others], y) => html("tr",
    html("th", name(first)),
    others.map((text, x) => html(`td${side(x + 1)}`, best[y][x + 1] ? html("b", text) : text))));
  return html("section.overview",
    html("div.card.scroll", {tabindex: 0}, html("table.runs",
      html("thead", html("tr", head.map((title, column) => html(`th${side(column)}`, title)))),
      html("tbody", body))),
    notes.map((note) => html("p.note", note)));
}

function curvesSection(title, note, charts, hidden, preferLog) {
  const lastStep = Math.max(...charts.flatMap(({lines}) => lines.map((line) => line.points.at(-1)[1])));
  const drawn = charts.map(({name, lines}) => {
    const shown = lines.filter((line) => !hidden.has(line.run))
      .map((line) => ({...line, colour: colourOf(line.run)}));
    return shown.length && chart({name, lines: shown}, lastStep, [], preferLog && name !== "lr");
  }).filter(Boolean);
  return drawn.length && section(title, note, html("div.cards.curves", drawn));
}

/** A button for each run, which takes it out of the curves and the pictures, and puts it back. */
function legend(runs, hidden, changed) {
  return html("div.legend", runs.map((name, run) => {
    const button = html("button", {"aria-pressed": true}, html(`span.key.${colourOf(run)}`, name));
    button.onclick = () => {
      hidden.delete(run) || hidden.add(run);
      button.setAttribute("aria-pressed", !hidden.has(run));
      changed();
    };
    return button;
  }));
}

const compared = JSON.parse(document.getElementById("data").textContent);
const hidden = new Set();
const [validation, training] = [html("div"), html("div")];
const pictures = compared.samples.length && cropsSection(compared.samples, compared.picture_notes, hidden);

function drawCurves() {
  const dashed = compared.scores.some(({lines}) => lines.some((line) => line.dashed));
  const note = `A ring marks the best step.${dashed ? " A dashed line is from another test set or protocol." : ""}`;
  validation.replaceChildren(curvesSection("Validation", note, compared.scores, hidden, false) || "");
  training.replaceChildren(curvesSection("Training", "", compared.training, hidden, true) || "");
}

const title = `${whole(compared.runs.length)} ${compared.runs.length === 1 ? "run" : "runs compared"}`;
document.title = title;
drawCurves();
fill(document.querySelector("main"), {}, [
  html("header", html("h1", title), html("p.note", `written ${compared.written}`)),
  compared.tables.map((table) => tableSection(table, compared.runs)),
  legend(compared.runs, hidden, () => {
    drawCurves();
    pictures && pictures.redraw();
  }),
  pictures && pictures.element,
  validation,
  training,
]);
