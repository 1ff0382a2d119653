"use strict";
// Building blocks. Every text enters the page as a text node, so none can become markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** html("p.note", {title: "..."}, children...). Children that are empty or false are left out. */
function html(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  if (classes.length) attributes.class = classes.join(" ");
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

function whole(number) {
  return number.toLocaleString("en-US");
}

function scientific(value, digits) {
  return value.toExponential(digits - 1).replace(/\.?0*e\+?/, "e");
}

/** A number for reading. Texts stay as they are, such as "inf" and "nan". */
function figure(value, digits = 4) {
  if (typeof value !== "number") return value;
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e7)) return scientific(value, digits);
  return size >= 10 ** digits ? whole(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

function section(title, note, ...content) {
  return html("section", html("h2", title), note && html("p.note", note), content);
}
