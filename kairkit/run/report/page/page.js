// The page as a whole.

function tile(title, value, ...notes) {
  return html("div.tile", html("p.note", title), html("p.value", value), notes);
}

function tiles({step, total, metric, best, speed}) {
  const note = (text) => html("p.note", text);
  return html("div.tiles",
    tile("Step", [whole(step), total && html("small", ` of ${whole(total)}`)],
      total && html("progress", {value: step, max: total})),
    best.map((record) =>
      tile(`Best ${metric} of ${record.label}`, figure(record.value), note(`at step ${whole(record.step)}`))),
    speed.steps_per_second && tile("Speed", [figure(speed.steps_per_second, 3), html("small", " steps/s")],
      note(`${Math.round(100 * speed.waiting_for_data)}% waiting for data`)));
}

function leftOutNote({galleries, scores, training, options}) {
  const counts = {"test sets' results": galleries, curves: scores + training, "groups of options": options};
  const parts = Object.entries(counts).filter(([, count]) => count).map(([what, count]) => `${what}: ${whole(count)}`);
  return parts.length && html("p.note.thinned", `Left out to keep this page small are ${parts.join("; ")}.`);
}

function scoresSection({scores, step, metric, best, protocol}) {
  const notes = [
    scores.some(({lines}) => lines.length > 1) && "G is the network and E the running average of its weights.",
    best.length && "A ring marks the best step.",
    protocol && `Protocol: ${protocol}.`,
  ];
  const charts = scores.map((score) => chart(score, step, score.name === metric ? best : []));
  return charts.length && section("Validation", notes.filter(Boolean).join(" "), html("div.cards", charts));
}

function trainingSection({training, step}) {
  const thinned = training.some(({lines}) => lines[0].points.some(([first, last]) => first < last));
  const note = thinned && "A line is the mean of neighbouring steps, in a band from the lowest to the highest value.";
  const charts = training.map((curve) => chart(curve, step, [], curve.name !== "lr"));
  return charts.length && section("Training", note, html("div.cards", charts));
}

function optionsSection({options}) {
  const groups = options.map(({name, rows}) => html("details.card",
    html("summary", name || "general"),
    html("table.options", rows.map(([key, value]) => html("tr", html("th", key), html("td", value))))));
  return section("Options", "Those of the latest start.", html("div.groups", groups));
}

const run = JSON.parse(document.getElementById("data").textContent);
document.title = `${run.name} · run report`;
fill(document.querySelector("main"), {}, [
  html("header",
    html("h1", run.name),
    html(run.error ? "span.state.warning" : "span.state", run.state),
    html("p.note", [run.model && `model ${run.model}`, `written ${run.written}`].filter(Boolean).join(" · ")),
    run.error && html("p.warning.error", run.error)),
  tiles(run),
  leftOutNote(run.left_out),
  scoresSection(run),
  run.galleries.map((gallery) => gallerySection(gallery, run)),
  trainingSection(run),
  optionsSection(run),
]);
