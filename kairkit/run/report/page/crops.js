// One part of a test image from every run. All panels show the same square, so they zoom and move together.

const LEAST_SIDE = 8;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** The square on show, in the image's pixels. It stays within the part of the image that the page holds. */
function squareOf({left, top, square, panels: [{width, height}]}, changed) {
  const most = Math.min(width, height);
  const view = {...square, least: Math.min(LEAST_SIDE, square.side, most), most};
  view.move = (across, down) => {
    view.left = clamp(view.left + across, left, left + width - view.side);
    view.top = clamp(view.top + down, top, top + height - view.side);
    changed();
  };
  /** The point at `x` and `y`, from 0 to 1, stays where it is. */
  view.zoom = (side, x = 0.5, y = 0.5) => {
    const before = view.side;
    view.side = clamp(side, view.least, most);
    view.move(x * (before - view.side), y * (before - view.side));
  };
  return view;
}

function steer(frame, view) {
  let held = null;
  frame.onpointerdown = (event) => {
    held = event;
    frame.setPointerCapture(event.pointerId);
  };
  frame.onpointerup = frame.onpointercancel = () => (held = null);
  frame.onpointermove = (event) => {
    if (event.pointerId !== held?.pointerId) return;
    const [from, pixels] = [held, view.side / frame.clientWidth];
    held = event;
    view.move((from.clientX - event.clientX) * pixels, (from.clientY - event.clientY) * pixels);
  };
  frame.onwheel = (event) => {
    const {left, top, width} = frame.getBoundingClientRect();
    const before = view.side;
    view.zoom(before * 1.15 ** Math.sign(event.deltaY), (event.clientX - left) / width, (event.clientY - top) / width);
    if (view.side !== before) event.preventDefault(); // at either end the page scrolls on
  };
  frame.onkeydown = (event) => {
    const way = {ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1]}[event.key];
    if (!way) return;
    event.preventDefault();
    view.move(...way.map((sign) => sign * Math.ceil(view.side / 8)));
  };
}

function sampleViewer(sample) {
  const zoom = html("input", {type: "range", min: 0, max: 1, step: 0.02, "aria-label": "Zoom"});
  const [flag, grid] = [html("code"), html("div.panels")];
  const view = squareOf(sample, () => {
    const side = Math.round(view.side);
    const [left, top] = [view.left, view.top].map((start) => Math.floor(start + view.side - side + 1e-6));
    const place = {left: left - sample.left, top: top - sample.top, side, width: sample.panels[0].width};
    for (const [name, value] of Object.entries(place)) grid.style.setProperty(`--${name}`, Math.max(value, 0));
    zoom.value = Math.log(view.most / view.side) / Math.log(view.most / view.least) || 0;
    flag.textContent = `${sample.name}@${Math.max(left, sample.left)},${Math.max(top, sample.top)},${side}`;
  });
  zoom.oninput = () => view.zoom(view.most * (view.least / view.most) ** zoom.value);
  const panels = sample.panels.map(({title, source, run, step}) => {
    const frame = html("div.frame", {tabindex: 0}, html("img", {src: source, alt: title, draggable: false}));
    const caption = run === null ? title : [html(`span.key.${colourOf(run)}`, title), ` step ${whole(step)}`];
    steer(frame, view);
    return {run, element: html("figure", frame, html("figcaption.note", caption))};
  });
  view.zoom(view.side);
  const tools = html("div.tools", html("label", "Zoom", zoom), html("span.note", "For a figure: --crop ", flag));
  return {grid, panels, element: html("div", tools, grid)};
}

function cropsSection(samples, notes, hidden) {
  const [viewers, place] = [samples.map(sampleViewer), html("div")];
  const buttons = samples.map(({name}) => html("button", name));
  let chosen = 0;
  function redraw() {
    const {grid, panels, element} = viewers[chosen];
    grid.replaceChildren(...panels.filter(({run}) => !hidden.has(run)).map((panel) => panel.element));
    place.replaceChildren(element);
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
  }
  buttons.forEach((button, index) => (button.onclick = () => redraw((chosen = index))));
  redraw();
  const note = ["G of each run at its last validation. Drag or scroll on one, and all follow.", ...notes].join(" ");
  return {redraw, element: section("Pictures", note, html("div.card.crops", html("div.choices", buttons), place))};
}
