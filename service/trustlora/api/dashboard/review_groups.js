// Rejected pictures that look alike. One group is open, and a label goes to its chosen pictures.

import { call, tenantPath } from "./api.js";
import { byId, el, show } from "./dom.js";
import { count, plural } from "./format.js";
import { thumbnail } from "./pictures.js";

const COVERS = 4;
const AT_ONCE = 36;

export function groupsView() {
  let groups = [];
  let present;
  let unchosen = new Set();

  const shown = () => present?.ids.slice(0, AT_ONCE) ?? [];

  function toggle(id, button) {
    if (!unchosen.delete(id)) unchosen.add(id);
    button.setAttribute("aria-pressed", !unchosen.has(id));
    describe();
  }

  function describe() {
    const chosen = shown().filter((id) => !unchosen.has(id)).length;
    const words = present
      ? `${count(chosen)} of ${plural(present.ids.length, "picture")} chosen, the most typical first. Tap those that do not belong, then give the rest their class.`
      : "No rejected picture is waiting. Audited ones come only one at a time.";
    show(byId("group-words"), words);
  }

  function open(group) {
    [present, unchosen] = [group, new Set()];
    const cover = (own, place) =>
      el(
        "button",
        { type: "button", "aria-pressed": own === present, "aria-label": `Group ${place + 1}`, onclick: () => open(own) },
        el("span", { class: "covers" }, own.ids.slice(0, COVERS).map(thumbnail)),
        el("small", {}, `${count(own.ids.length)}, ${own.isUndone ? "undone" : `nearest ${own.nearest_label}`}`),
      );
    const tile = (id, place) =>
      el("button", { type: "button", "aria-pressed": true, "aria-label": `Picture ${place + 1}`, onclick: (event) => toggle(id, event.currentTarget) }, thumbnail(id));
    byId("group-pictures").replaceChildren(...shown().map(tile));
    byId("group-list").replaceChildren(...groups.map(cover));
    describe();
  }

  return {
    async load(tenant) {
      [groups, present] = [[], undefined];
      for (const id of ["group-list", "group-pictures"]) show(byId(id));
      show(byId("group-words"), "Looking for groups…");
      ({ groups } = await call("GET", `${tenantPath(tenant)}/review/groups`));
      open(groups[0]);
    },
    /** Takes the chosen pictures out. The others that were shown go to the group's end. */
    take() {
      const [seen, taken] = [shown(), shown().filter((id) => !unchosen.has(id))];
      if (!taken.length) return taken;
      present.ids = [...present.ids.slice(AT_ONCE), ...seen.filter((id) => unchosen.has(id))];
      const isDone = present.ids.length === unchosen.size;
      groups = groups.filter((group) => group !== present || !isDone);
      open(isDone ? groups[0] : present);
      return taken;
    },
    putBack(ids) {
      groups.unshift({ ids, isUndone: true });
      open(groups[0]);
    },
  };
}
