// What changed for a tenant, who changed it, and what that did.

import { el } from "./dom.js";
import { moment, outlook } from "./format.js";

export function historyRow({ created_at: time, revision, action, cause, key, impact }) {
  const cell = (title, ...children) => el("td", { "data-title": title }, ...children);
  return el(
    "tr",
    {},
    el("th", { scope: "row" }, moment(time), el("small", {}, `Revision ${revision}`)),
    cell("Change", cause ?? action, cause && el("small", {}, action)),
    cell("Key", key ?? "–"),
    cell("Before", outlook(impact?.before)),
    cell("After", outlook(impact?.after)),
  );
}
