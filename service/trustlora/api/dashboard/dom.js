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
