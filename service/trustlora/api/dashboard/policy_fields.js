// The policy's fields as inputs: how each is shown, and how what was typed is read.

import { byId, el, show } from "./dom.js";

/** Takes 0.05, 0,05 and 5%. */
function share(text, field) {
  const number = text.trim().replace(",", ".").replace(/\s*%$/, "");
  const value = Number((Number(number || NaN) / (text.includes("%") ? 100 : 1)).toPrecision(12));
  if (!(value >= 0 && value <= 1)) throw new Error(`${field} must be between 0 and 1. Write 0.05 or 5%.`);
  return value;
}

function version(text, field) {
  if (!/^\s*\d*\s*$/.test(text)) throw new Error(`${field} must be a version's number, or empty.`);
  return text.trim() ? Number(text) : null;
}

/** A line for each class, such as "ok = 95%". A name may hold an equals sign itself. */
function classShares(text, field) {
  const lines = text.split("\n").filter((line) => line.trim());
  const pair = (line) => {
    const [, name, value] = line.match(/^(.+)=([^=]*)$/) ?? [];
    if (!name) throw new Error(`Write each line of ${field} as: class = share.`);
    return [name.trim(), share(value, field)];
  };
  return lines.length ? Object.fromEntries(lines.map(pair)) : null;
}

const emptyOr = (read) => (text, field) => (text.trim() ? read(text, field) : null);
const typed = (read, write = (value) => String(value ?? "")) => ({
  write,
  get: (input) => input.value,
  set: (input, text) => (input.value = text),
  read,
});
const checkbox = { write: String, get: (input) => String(input.checked), set: (input, text) => (input.checked = text === "true"), read: JSON.parse };
const labelList = {
  write: (labels) => JSON.stringify((labels ?? []).toSorted()),
  get: (input) => JSON.stringify([...input.selectedOptions].map((option) => option.value).sort()),
  set: (input, text) => [...input.options].forEach((option) => (option.selected = JSON.parse(text).includes(option.value))),
  read: (text) => (text === "[]" ? null : JSON.parse(text)),
};
const lines = (shares) => Object.entries(shares ?? {}).map((pair) => pair.join(" = ")).join("\n");

const KINDS = {
  alpha: typed(Number),
  max_risk: typed(emptyOr(share)),
  on_drift: typed(String),
  on_broken: typed(String),
  coverage: typed(emptyOr(share)),
  threshold: typed(emptyOr(share)),
  audit_rate: typed(share),
  keep_images: typed(String),
  score: typed(String),
  "traffic.corrupted": typed(share),
  "traffic.unknown": typed(share),
  "traffic.classes": typed(classShares, lines),
  accept_labels: labelList,
  label_risks: typed(classShares, lines),
  model: typed((text) => text.trim()),
  version: typed(version),
  shadow: typed(version),
  shadow_share: typed(share),
  allow_estimate: checkbox,
  trust: checkbox,
};

export const FIELDS = Object.entries(KINDS).map(([name, kind]) => {
  const [input, [outer, inner]] = [byId("policy").elements[name], name.split(".")];
  const stored = (tenant) => kind.write(inner ? tenant[outer][inner] : tenant[outer]);
  return {
    input,
    differsFrom: (tenant) => kind.get(input) !== stored(tenant),
    reset: (tenant) => kind.get(input) === stored(tenant) || kind.set(input, stored(tenant)),
    addTo(changes) {
      const value = kind.read(kind.get(input), name);
      changes[outer] = inner ? { ...changes[outer], [inner]: value } : value;
    },
  };
});

/** Offers the scores and labels of the version that serves the tenant. */
export function offerChoices({ scores, labels }) {
  const options = (names) => names.map((name) => el("option", { value: name }, name));
  show(byId("policy").elements.score, options(scores));
  show(byId("policy").elements.accept_labels, options(labels));
}
