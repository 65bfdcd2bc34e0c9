// One page of a long list at a time, so that a refresh costs the same however long the list is.

import { byId, el, show } from "./dom.js";

export function pager(id, limit, [backText, onText], refresh) {
  let cursors = [];
  let next = null;

  function turnTo(others) {
    // Forgetting `next` keeps a double click from counting the same page twice.
    [cursors, next] = [others, null];
    refresh();
  }

  const button = (text, isPossible, onclick) => el("button", { type: "button", "data-key": text, "aria-disabled": !isPossible, onclick }, text);

  return {
    query: () => new URLSearchParams(cursors.length ? { limit, after: cursors.at(-1) } : { limit }),
    open() {
      [cursors, next] = [[], null];
    },
    render(page) {
      next = page.next;
      byId(id).hidden = !next && !cursors.length;
      show(
        byId(id),
        button(backText, cursors.length, () => turnTo(cursors.slice(0, -1))),
        button(onText, next, () => next && turnTo([...cursors, next])),
      );
    },
  };
}
