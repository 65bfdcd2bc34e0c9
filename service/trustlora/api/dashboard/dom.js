// Everything on the page is built here, from nodes and never from markup, so text stays text.

export const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child !== null && child !== false));
  return element;
}

export const el = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces the children if they differ, and keeps the focus on the one with the same data-key. */
export function show(parent, ...children) {
  const next = fill(parent.cloneNode(false), {}, children);
  if (next.isEqualNode(parent)) return;
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...next.childNodes);
  if (key) parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

export function tell(element, tone, ...children) {
  element.className = `outcome ${tone}`;
  show(element, ...children);
}

export const pill = (tone, text) => el("span", { class: `pill ${tone}` }, text);

/** Each part is [share, tone]. `mark` is a share to draw a tick at. */
export function meter(parts, mark = null) {
  const extent = (share) => `${(100 * Math.min(share, 1)).toFixed(1)}%`;
  return el(
    "div",
    { class: "meter", "aria-hidden": true },
    parts.map(([share, tone]) => el("i", { class: tone, style: `width:${extent(share)}` })),
    mark !== null && el("b", { style: `left:${extent(mark)}` }),
  );
}

/** Each row's first cell is its heading. On a phone, a `stacked` table puts each title above its cell. */
export function table(titles, rows, style = "") {
  const line = ([heading, ...cells]) =>
    el("tr", {}, el("th", { scope: "row" }, heading), cells.map((cell, n) => el("td", { "data-title": (style && titles[n + 1]) || null }, cell)));
  const head = el("tr", {}, titles.map((title) => el("th", { scope: "col" }, title)));
  return el("table", { class: `ruled ${style}` }, el("thead", {}, head), el("tbody", {}, rows.map(line)));
}

/** A button in a list that is drawn again and again. `subject` tells it from its like in other rows. */
export const rowButton = (text, subject, more) =>
  el("button", { type: "button", "data-key": `${text} ${subject}`, "aria-label": `${text} ${subject}`, ...more }, text);

const DOUBLE_CLICK_MS = 300;
let lastClick = {};

/** A click handler that passes over a double click's second half, which would decide the next picture too. */
export const singly = (act) => (event) => {
  const [before, { timeStamp, clientX, clientY }] = [lastClick, event];
  lastClick = { timeStamp, clientX, clientY };
  const isSecond = event.detail > 0 && timeStamp - before.timeStamp < DOUBLE_CLICK_MS && Math.hypot(clientX - before.clientX, clientY - before.clientY) < 10;
  if (!isSecond) act();
};
