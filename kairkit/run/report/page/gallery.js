// A test set's samples: for G or E, at any of the steps, and the worst ones.

/** Small pictures grow by a whole factor, which keeps their pixels even. */
function widthLimit({width, height}) {
  return `${width * Math.max(Math.floor(320 / Math.max(width, height, 64)), 1)}px`;
}

function draw(element, picture) {
  const {title, source, width, height} = picture;
  if (element.getAttribute("src") !== source) element.src = source;
  element.style.maxWidth = widthLimit(picture);
  return fill(element, {alt: title, width, height}, []);
}

function image(picture) {
  return draw(html("img", {draggable: false}), picture);
}

/** Buttons of which one is pressed. They stay the same elements, and so keep the focus. */
function choice(onChoice) {
  const element = html("div.choice");
  function offer(titles, chosen) {
    while (element.children.length > titles.length) element.lastChild.remove();
    titles.forEach((title, index) => {
      const button = element.children[index] ?? element.appendChild(html("button"));
      button.textContent = title;
      button.onclick = () => onChoice(index);
      button.setAttribute("aria-pressed", index === chosen);
    });
    element.hidden = titles.length < 2;
  }
  return {element, offer};
}

/** Two pictures that meet at a slider. */
function comparison() {
  const [after, before] = [0, 1].map(() => html("img", {draggable: false}));
  const [left, right] = [html("span.tag.left"), html("span.tag.right")];
  const slider = html("input", {type: "range", step: 0.5, value: 50, "aria-label": "Where the pictures meet"});
  const element = html("div.compare", after, html("div.before", before), left, right, html("div.divider"), slider);
  slider.oninput = () => element.style.setProperty("--split", `${slider.value}%`);
  function show(onLeft, onRight) {
    draw(before, onLeft);
    draw(after, onRight);
    [left.textContent, right.textContent] = [onLeft.title, onRight.title];
    element.style.maxWidth = widthLimit(onRight);
    element.style.setProperty("--shape", `${onRight.width} / ${onRight.height}`);
  }
  return {element, show};
}

/** A clip's picture is a strip of its frames. All strips in `view` show the same one, there and back again. */
function playButton(view, frames) {
  const button = html("button.play");
  let [tick, timer] = [0, null];
  view.classList.add("clip");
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

function factsLine(title, facts) {
  return html("p.facts", title && html("span.whose", title),
    facts.map(([key, value]) => html("span", `${key} `, html("b", String(figure(value))))));
}

/** `show(views, label)` takes a sample's views at one step, by label, or nothing if it has none there. */
function sampleCard(name, images, hasAverage) {
  const [cropNote, stage, scores] = [html("span.note"), html("div"), html("div")];
  const frame = comparison();
  let [shown, against, player] = [null, {}, null];
  const others = choice((index) => {
    against = shown.others[index];
    show(shown.views, shown.label);
  });
  const caption = html("figcaption", html("h3", name, cropNote), others.element);
  const picturesOf = (view) => (view?.pictures ?? []).map(([title, key]) => ({title, ...images[key]}));

  function show(views, label) {
    const [pictures, rival] = [picturesOf(views?.[label]), label === "G" ? "E" : "G"];
    const [output, ...rest] = pictures;
    const [rivals] = picturesOf(views?.[rival]);
    const slides = output && !output.whole;
    const choices = slides ? [...rest, ...(rivals && !rivals.whole ? [{...rivals, title: rival, rival}] : [])] : [];
    const isChosen = (picture) => (against.rival ? picture.rival : !picture.rival && picture.title === against.title);
    const chosen = Math.max(choices.findIndex(isChosen), 0);
    shown = {views, label, others: choices};
    others.offer(choices.map(({title}) => title), chosen);
    cropNote.textContent = output?.cropped ? " centre" : "";
    if (slides) {
      frame.show(choices[chosen], {...output, title: hasAverage ? label : output.title});
      if (!frame.element.parentNode) stage.replaceChildren(frame.element);
      if (output.frames) player ??= frame.element.appendChild(playButton(frame.element, output.frames));
    } else if (output) {
      const titled = (picture) => html("div", image(picture), rest.length && html("p.note", picture.title));
      stage.replaceChildren(html("div.pictures", pictures.map(titled)));
    } else {
      stage.replaceChildren(views?.[label] ? "" : html("p.note.absent", `Nothing of ${label} was kept at this step.`));
    }
    const labels = [label, choices[chosen]?.rival].filter((each) => views?.[each]);
    scores.replaceChildren(...labels.map((each) => factsLine(hasAverage && each, views[each].facts)));
  }
  return {element: html("figure.card.sample", caption, stage, scores), show};
}

/** Walks `steps`, and tells `onMove` of it. */
function stepSlider(steps, best, onMove) {
  const last = steps.length - 1;
  const slider = html("input", {type: "range", min: 0, max: last, value: last, "aria-label": "Validated step"});
  const bestOf = (step) => best.filter((record) => record.step === step).map(({label}) => label).join(" and ");
  const ticks = steps.map(({step}) => html(bestOf(step) ? "i.record" : "i"));
  const [number, note] = [html("b"), html("span.note")];
  function current() {
    const entry = steps[slider.valueAsNumber];
    number.textContent = `step ${whole(entry.step)}`;
    note.textContent = bestOf(entry.step) && ` best of ${bestOf(entry.step)}`;
    slider.setAttribute("aria-valuetext", number.textContent + note.textContent);
    return entry;
  }
  slider.oninput = onMove;
  return {track: last && html("div.steps", slider, html("div.ticks", ticks)), text: html("p.at", number, note), current};
}

/** The samples that are followed over the steps. `show(label)` draws them. */
function followedPart({steps, samples, images}, {best, validations}, switcher, hasAverage, redraw) {
  const cards = samples.map(({name}) => sampleCard(name, images, hasAverage));
  const [slider, means] = [stepSlider(steps, best, redraw), html("div.means")];
  function show(label) {
    const entry = slider.current();
    cards.forEach((card, index) => card.show(samples[index].views[entry.step], label));
    means.replaceChildren(entry.means[label]?.length ? factsLine("Whole set", entry.means[label]) : "");
  }
  const element = html("div.followed",
    html("div.card.controls", switcher, slider.text, means, slider.track),
    steps.length < validations && html("p.note.thinned",
      `Pictures are kept of ${whole(steps.length)} of the ${whole(validations)} validated steps.`),
    html("div.cards.samples", cards.map(({element}) => element)));
  return {element, show};
}

function worstPart({step, worst}, images, switcher, hasAverage) {
  const cards = worst.samples.map(({name}) => sampleCard(name, images, hasAverage));
  const end = `${worst.higher_is_better ? "lowest" : "highest"} ${worst.figure}`;
  const element = html("div.worst",
    html("div.part", html("h3", `The worst ${cards.length} of ${whole(worst.among)}`), switcher,
      html("p.note", `By G's ${end} at step ${whole(step)}.`)),
    html("div.cards.samples", cards.map(({element}) => element)));
  return {element, show: (label) => cards.forEach((card, index) => card.show(worst.samples[index].views, label))};
}

function gallerySection(gallery, run) {
  const {name, samples, images, last} = gallery;
  const worst = last?.worst?.samples ?? [];
  const allViews = [...samples.flatMap(({views}) => Object.values(views)), ...worst.map(({views}) => views)];
  const hasAverage = allViews.some((views) => views.E);
  const labels = hasAverage ? ["G", "E"] : ["G"];
  const switchers = [];
  let chosen = 0;
  function switcher() {
    switchers.push(choice((index) => redraw((chosen = index))));
    return fill(switchers.at(-1).element, {class: "choice networks", role: "group", "aria-label": "Network"}, []);
  }
  function redraw() {
    switchers.forEach(({offer}) => offer(labels, chosen));
    parts.forEach(({show}) => show(labels[chosen]));
  }
  const parts = [
    samples.length && followedPart(gallery, run, switcher(), hasAverage, redraw),
    worst.length && worstPart(last, images, switcher(), hasAverage),
  ].filter(Boolean);
  redraw();

  const summary = last ? summaryCards(last.summary) : [];
  const summaryNotes = last && [
    `From G at step ${whole(last.step)}.`,
    last.summary.left_out && ` ${whole(last.summary.left_out)} more did not fit in the page.`,
  ];
  const hasSummary = summary.length || last?.summary.left_out;
  return (parts.length || hasSummary) && section(`Results on ${name}`,
    gallery.without_room && "Its pictures did not fit in the page.",
    last?.summary.warning && html("p.warning", last.summary.warning),
    parts.map(({element}) => element),
    hasSummary && [
      html("div.part", html("h3", "Summary"), html("p.note", summaryNotes)), html("div.cards.summary", summary)]);
}
