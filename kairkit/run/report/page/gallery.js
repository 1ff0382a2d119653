// A test set's pictures and tables.

/** Small pictures grow by a whole factor, which keeps their pixels even. */
function widthLimit({width, height}) {
  return `max-width: ${width * Math.max(Math.floor(320 / Math.max(width, height, 64)), 1)}px`;
}

function image(picture) {
  const {title, source, width, height} = picture;
  return html("img", {src: source, alt: title, width, height, style: widthLimit(picture), draggable: false});
}

/** The output on the right of a slider, and a choice of the other pictures on its left. */
function comparison([output, ...others]) {
  const [before, tag] = [image(others[0]), html("span.tag.left")];
  const slider = html("input", {type: "range", step: 0.5, value: 50, "aria-label": "Where the pictures meet"});
  const frame = html("div.compare", {style: widthLimit(output)},
    image(output), html("div.before", before), tag, html("span.tag.right", output.title), html("div.divider"), slider);
  slider.oninput = () => frame.style.setProperty("--split", `${slider.value}%`);

  const buttons = others.map((picture) => html("button", picture.title));
  function choose(chosen) {
    before.src = others[chosen].source;
    before.alt = tag.textContent = others[chosen].title;
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
  }
  buttons.forEach((button, index) => (button.onclick = () => choose(index)));
  choose(0);
  return [frame, others.length > 1 && buttons];
}

/** A clip's picture is a strip of its frames. All strips in `view` show the same one, there and back again. */
function playButton(view, {width, height}, frames) {
  const button = html("button.play");
  let [tick, timer] = [0, null];
  view.classList.add("clip");
  view.style.setProperty("--shape", `${width} / ${height}`);
  function advance() {
    tick = (tick + 1) % (2 * frames - 2);
    view.style.setProperty("--frame", `${(100 * Math.min(tick, 2 * frames - 2 - tick)) / (frames - 1)}%`);
  }
  function play(on) {
    clearInterval(timer);
    timer = on ? setInterval(advance, 100) : null;
    button.textContent = on ? "Pause" : "Play";
  }
  button.onclick = () => play(!timer);
  play(!matchMedia("(prefers-reduced-motion: reduce)").matches);
  return button;
}

function sampleCard({name, facts, pictures, slider, cropped, frames}) {
  const titled = (picture) => html("div", image(picture), pictures.length > 1 && html("p.note", picture.title));
  const [view, buttons] = slider ? comparison(pictures) : [html("div.pictures", pictures.map(titled))];
  return html("figure.card.sample",
    html("figcaption", html("h3", name, cropped && html("span.note", " centre")), buttons,
      frames && playButton(view, pictures[0], frames)),
    view,
    html("p.facts", facts.map(([key, value]) => html("span", `${key} `, html("b", figure(value))))));
}

function tableCard({name, rows, left_out: leftOut}) {
  const sizes = rows.map(([, value]) => (Number.isFinite(value) ? Math.max(value, 0) : 0));
  const largest = Math.max(...sizes);
  const body = rows.map(([key, value], index) => html("tr",
    html("th", key),
    largest && html("td.bar", html("div", {style: `width: ${(100 * sizes[index]) / largest}%`})),
    html("td", figure(value))));
  return html("figure.card", html("figcaption", html("h3", name)),
    html("div.scroll", html("table.values", body)),
    leftOut && html("p.note", `and ${whole(leftOut)} more`));
}

function matrixCard({name, labels, rows}) {
  const body = rows.map((row, y) => {
    const total = row.filter(Number.isFinite).reduce((sum, value) => sum + Math.abs(value), 0);
    return html("tr", html("th", {title: labels[y]}, html("span", labels[y])), row.map((value, x) => {
      const share = Math.abs(value) / total || 0;
      const title = `${labels[y]} → ${labels[x]}: ${figure(value)}, ${Math.round(100 * share)}% of the row`;
      return html("td", {title, style: `--tint: ${60 * Math.sqrt(share)}%`}, value && figure(value, 3));
    }));
  });
  const head = html("tr", html("th"), labels.map((label) => html("th", {title: label}, html("span", label))));
  return html(rows.length > 12 ? "figure.card.wide" : "figure.card", html("figcaption", html("h3", name)),
    html("div.scroll", html("table.matrix", html("thead", head), html("tbody", body))));
}

function gallerySection({name, step, samples, pictures, matrices, tables}) {
  const summary = [
    ...matrices.map(matrixCard),
    ...pictures.map((picture) =>
      html("figure.card", html("figcaption", html("h3", picture.title)), html("div.pictures", image(picture)))),
    ...tables.map(tableCard),
  ];
  return summary.length + samples.length && section(`Results on ${name}`, `From G at step ${whole(step)}.`,
    summary.length && html("div.cards.summary", summary),
    samples.length && html("div.cards.samples", samples.map(sampleCard)));
}
