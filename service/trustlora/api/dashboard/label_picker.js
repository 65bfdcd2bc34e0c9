// The choice of a class: a key for each of the first, a search for the rest, and a new one by name.

import { byId, el, show, singly } from "./dom.js";
import { count } from "./format.js";

// Less n, s, u and x, which do other things.
const KEYS = "1234567890abcdefghijklmopqrtvwyz";
const fold = (text) => text.normalize("NFKC").replace(/\s+/g, " ").trim().toLowerCase();

/** `choose` gets a feedback item without its id. */
export function labelPicker(choose) {
  const search = byId("class-search");
  let labels = [];
  let added = [];
  // Each class that this tab has offered, at the place of its key. One that has gone leaves a gap.
  let places = [];
  let storageKey;

  function givePlaces() {
    places = [...new Set([...places, ...labels, ...added])];
    if (storageKey) sessionStorage.setItem(storageKey, JSON.stringify(places));
  }

  function pick(name) {
    search.value = "";
    search.blur();
    const isKnown = name === null || labels.includes(name);
    if (!isKnown && !added.includes(name)) added.push(name);
    givePlaces();
    choose(isKnown ? { label: name } : { label: null, new_class: name });
    draw();
  }

  function everything() {
    const offered = new Set([...labels, ...added]);
    return places.filter((name) => offered.has(name));
  }

  function matches() {
    const typed = fold(search.value);
    const rank = (name) => (fold(name) === typed ? 0 : fold(name).startsWith(typed) ? 1 : 2);
    return everything().filter((name) => fold(name).includes(typed)).sort((one, other) => (typed ? rank(one) - rank(other) : 0));
  }

  const isNewName = () => fold(search.value) !== "" && !everything().some((name) => fold(name) === fold(search.value));

  function draw() {
    const found = matches();
    const keyOf = (name, place) => (fold(search.value) ? (place ? null : "↵") : (KEYS[places.indexOf(name)] ?? null));
    const button = (name, text, key) =>
      el("button", { type: "button", "data-key": `class ${name}`, onclick: singly(() => pick(name)) }, key && el("kbd", { "aria-hidden": true }, key), text);
    show(
      byId("classes"),
      found.slice(0, KEYS.length).map((name, place) => button(name, name, keyOf(name, place))),
      isNewName() && button(search.value.trim(), `New class “${search.value.trim()}”`, "⇧↵"),
      found.length > KEYS.length && el("small", {}, `Search for the other ${count(found.length - KEYS.length)}.`),
    );
  }

  search.addEventListener("input", draw);
  search.addEventListener("keydown", (event) => {
    if (event.key === "Escape") search.blur();
    if (event.key !== "Enter" || event.isComposing || !fold(search.value)) return;
    if (event.shiftKey && isNewName()) pick(search.value.trim());
    else if (matches().length) pick(matches()[0]);
  });

  return {
    pick,
    /** Returns whether the key was one of its own. */
    press(key) {
      const name = places[KEYS.indexOf(key)];
      if (key === "/" || key === "n") search.focus();
      else if (key.length === 1 && everything().includes(name)) pick(name);
      else return false;
      return true;
    },
    open() {
      [labels, added, places, storageKey, search.value] = [[], [], [], undefined, ""];
    },
    /** Classes keep their places, so that a key never changes its meaning under a reviewer's hands. */
    render(tenant, summary) {
      storageKey = `classes ${tenant} ${summary.model}`;
      places = JSON.parse(sessionStorage.getItem(storageKey) ?? "[]");
      labels = summary.labels;
      added = [...new Set([...added, ...summary.new_classes])].filter((name) => !labels.includes(name));
      givePlaces();
      draw();
    },
  };
}
