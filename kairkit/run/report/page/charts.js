// Curves. A point stands for one value, or for a span of steps with its mean, lowest and highest value.

const CHART = {height: 180, top: 10, right: 14, bottom: 24, letter: 6.6};

function readPoint([first, last, notFinite, mean, low, high]) {
  return {first, last, step: (first + last) / 2, notFinite, mean, low, high, drawn: Number.isFinite(mean)};
}

function roundTicks(low, high, count, smallest = 0) {
  const rough = Math.max((high - low) / count, smallest);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const ticks = Array.from({length: count + 2}, (_, index) => (Math.ceil(low / gap) + index) * gap);
  return ticks.filter((tick) => tick <= high).map((tick) => Number(tick.toPrecision(12)));
}

function logTicks(low, high) {
  if (high - low < 1) return roundTicks(10 ** low, 10 ** high, 5);
  const powers = roundTicks(Math.floor(low), high, 6, 1);
  const ticks = powers.flatMap((power) => (high - low < 2.5 ? [1, 3] : [1]).map((factor) => factor * 10 ** power));
  return ticks.filter((tick) => Math.log10(tick) >= low && Math.log10(tick) <= high);
}

function valueAxis(low, high, logarithmic) {
  const warp = logarithmic ? Math.log10 : (value) => value;
  const margin = 0.07 * (warp(high) - warp(low) || Math.abs(warp(low)) || 1);
  const [from, to] = [warp(low) - margin, warp(high) + margin];
  const inner = CHART.height - CHART.top - CHART.bottom;
  return {
    ticks: logarithmic ? logTicks(from, to) : roundTicks(from, to, 6),
    y: (value) => CHART.top + (inner * (to - warp(value))) / (to - from),
  };
}

/** The stretches of a line between its gaps. */
function stretches(points) {
  const found = [[]];
  for (const point of points) point.drawn ? found.at(-1).push(point) : found.push([]);
  return found.filter((stretch) => stretch.length);
}

function drawLine(line, x, y) {
  const path = (points, key) => points.map((point) => `${x(point.step).toFixed(1)},${y(point[key]).toFixed(1)}`);
  const shapes = stretches(line.points).map((points) => [
    points.some((point) => point.low < point.high) &&
      svg("path", {class: "band", d: `M${[...path(points, "high"), ...path(points, "low").reverse()].join("L")}Z`}),
    svg("path", {class: line.dashed ? "curve dashed" : "curve", d: `M${path(points, "mean").join("L")}`}),
    (points.length === 1 || line.points.length <= 30) &&
      points.map((point) => svg("circle", {cx: x(point.step), cy: y(point.mean), r: 2.5})),
  ]);
  const faults = line.points.filter((point) => point.notFinite).map((point) => `M${x(point.step)},1v8`);
  const best = line.best && Number.isFinite(line.best.value) && line.best;
  return svg("g", {class: line.colour}, shapes,
    faults.length && svg("path", {class: "fault", d: faults.join("")}),
    best && svg("circle", {class: "best", cx: x(best.step), cy: y(best.value), r: 6}));
}

function describePoint(line, point) {
  const range = point.low < point.high && ` (${figure(point.low)} to ${figure(point.high)})`;
  const faults = point.notFinite && (point.drawn ? `, ${whole(point.notFinite)} not finite` : "not finite");
  return html("div", html(`span.key.${line.colour}`, line.label),
    point.drawn && html("b", figure(point.mean, 5)), range, faults);
}

/** Shows the values nearest to the pointer. The arrow keys walk along the steps. */
function followPointer(picture, tip, lines, x, y) {
  const cursor = picture.appendChild(svg("g", {}));
  const nearest = (points, place) =>
    points.reduce((one, other) => (Math.abs(x(other.step) - place) < Math.abs(x(one.step) - place) ? other : one));
  const byStep = new Map(lines.flatMap((line) => line.points).reverse().map((point) => [point.step, point]));
  const walk = [...byStep.values()].sort((one, other) => one.step - other.step);
  let current = walk.at(-1);

  function show(place) {
    current = nearest(walk, place);
    const at = x(current.step);
    const found = lines.map((line) => [line, nearest(line.points, at)])
      .filter(([, point]) => point.first <= current.last && point.last >= current.first);
    cursor.replaceChildren(
      svg("path", {class: "cursor", d: `M${at},${CHART.top}V${CHART.height - CHART.bottom}`}),
      ...found.filter(([, point]) => point.drawn).map(([line, point]) =>
        svg("circle", {class: line.colour, cx: x(point.step), cy: y(point.mean), r: 4})));
    const {first, last} = current;
    const steps = first === last ? `step ${whole(first)}` : `steps ${whole(first)} to ${whole(last)}`;
    tip.replaceChildren(html("div.note", steps), ...found.map(([line, point]) => describePoint(line, point)));
    tip.hidden = false;
    const beside = at > picture.clientWidth / 2 ? at - tip.offsetWidth - 10 : at + 10;
    tip.style.left = `${Math.max(0, Math.min(beside, picture.clientWidth - tip.offsetWidth))}px`;
  }

  function hide() {
    tip.hidden = true;
    cursor.replaceChildren();
  }

  picture.onpointermove = picture.onpointerdown = (event) => show(event.clientX - picture.getBoundingClientRect().left);
  picture.onpointerleave = (event) => event.pointerType === "touch" || hide();
  picture.onblur = hide;
  picture.onkeydown = (event) => {
    const move = {ArrowLeft: -1, ArrowRight: 1}[event.key];
    if (move) show(x((walk[walk.indexOf(current) + move] ?? current).step));
  };
  hide();
}

function drawPlot(name, lines, lastStep, width, axis, tip) {
  const notation = axis.ticks.some((tick) => figure(tick).includes("e")) ? scientific : figure;
  const labels = axis.ticks.map((tick) => (tick ? notation(tick, 6) : "0"));
  const left = 10 + CHART.letter * Math.max(3, ...labels.map((label) => label.length));
  const x = (step) => left + ((width - left - CHART.right) * step) / lastStep;
  const short = new Intl.NumberFormat("en-US", {notation: "compact", maximumFractionDigits: 2});
  const picture = svg("svg", {width, height: CHART.height, role: "img", tabindex: 0, "aria-label": `${name} by step`},
    axis.ticks.map((tick, index) => [
      svg("path", {class: "rule", d: `M${left},${Math.round(axis.y(tick)) + 0.5}H${width - CHART.right}`}),
      svg("text", {x: left - 8, y: axis.y(tick) + 4, "text-anchor": "end"}, labels[index]),
    ]),
    roundTicks(0, lastStep, Math.ceil(width / 70), 1).map((step) =>
      svg("text", {x: x(step), y: CHART.height - 5, "text-anchor": "middle"}, short.format(step))),
    lines.map((line) => drawLine(line, x, axis.y)));
  followPointer(picture, tip, lines, x, axis.y);
  return picture;
}

function chart({name, lines: given}, lastStep, best = [], preferLog = false) {
  const lines = given.map((line, index) => ({
    colour: index ? "second" : "first",
    best: best.find((record) => record.label === line.label),
    ...line,
    points: line.points.map(readPoint),
  }));
  const points = lines.flatMap((line) => line.points);
  const values = points.filter((point) => point.drawn).flatMap((point) => [point.low, point.high]);
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 0));
  const notFinite = points.reduce((sum, point) => sum + point.notFinite, 0);
  let logarithmic = preferLog && low > 0 && high > 20 * low;

  const [plot, tip, scale] = [html("div.plot"), html("div.tip"), html("button", {title: "Logarithmic axis"}, "log")];
  function draw() {
    const axis = valueAxis(low, high, logarithmic);
    scale.setAttribute("aria-pressed", logarithmic);
    plot.replaceChildren(drawPlot(name, lines, Math.max(lastStep, 1), plot.clientWidth, axis, tip), tip);
  }
  scale.onclick = () => {
    logarithmic = !logarithmic;
    draw();
  };
  new ResizeObserver(() => plot.isConnected && draw()).observe(plot);

  const latest = lines.map((line) =>
    html(`span.key.${line.colour}`, {title: "The latest value"}, line.label, html("b", figure(line.latest))));
  return html("figure.card.chart",
    html("figcaption", html("h3", name), latest, low > 0 && high > low && scale),
    plot,
    notFinite && html("p.warning", `${whole(notFinite)} not finite, marked at the top`));
}
