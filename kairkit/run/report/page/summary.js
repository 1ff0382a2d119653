// What a task's summary of a test set holds beside its figures.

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

function summaryCards({matrices, pictures, tables}) {
  const pictureCard = (picture) =>
    html("figure.card", html("figcaption", html("h3", picture.title)), html("div.pictures", image(picture)));
  return [...matrices.map(matrixCard), ...pictures.map(pictureCard), ...tables.map(tableCard)];
}
