// The review page: one tenant's queue, a picture at a time or in groups.

import { call, caller, tenantPath } from "./api.js";
import { byId, el, pill, show, singly, tell } from "./dom.js";
import { REASONS, count, plural } from "./format.js";
import { labelPicker } from "./label_picker.js";
import { outbox } from "./outbox.js";
import { pictureAddress } from "./pictures.js";
import { groupsView } from "./review_groups.js";

const HELD = 3;
const SIZE = 1200;
const RENEW_MS = 60_000;
const MOST_UNDONE = 50;

/** It names this tab to the service, which gives it the same pictures after a reload. */
function reviewerName() {
  if (!sessionStorage.getItem("reviewer")) sessionStorage.setItem("reviewer", crypto.getRandomValues(new Uint32Array(2)).join("-"));
  return sessionStorage.getItem("reviewer");
}

export function reviewPage(refresh) {
  const [section, image, outcome] = ["review", "review-image", "review-outcome"].map(byId);
  const [reviewer, groups, picker] = [reviewerName(), groupsView(), labelPicker(label)];
  const sending = outbox("outbox", onSent);
  let name, isGrouped, visible, claimedAt, summary;
  let items = [];
  let done = [];
  let changes = 0;

  const path = (verb) => `${tenantPath(name)}/review/${verb}`;

  function onSent(refusal) {
    if (refusal) {
      tell(outcome, "bad", `Not saved for ${plural(refusal.ids.length, "picture")}. ${refusal.message}${isGrouped ? " Press Groups to see what is still waiting." : ""}`);
      const saved = done.map((own) => ({ ...own, ids: own.ids.filter((id) => !refusal.ids.includes(id)) }));
      if (name) remember(saved.filter((own) => own.ids.length));
    }
    byId("review-unsaved").hidden = !sending.isStuck;
    show(byId("review-unsaved"), `${plural(sending.length, "decision")} not saved yet. Keep this tab open: they are sent once the service answers.`);
    if (!sending.length && !section.hidden) refresh();
  }

  async function claim() {
    const before = changes;
    const reply = await call("POST", path("claim"), { json: { reviewer, count: HELD } });
    // A decision made meanwhile is not in the reply, which would bring its picture back.
    if (before !== changes) return;
    const held = items.filter((item) => reply.items.some((own) => own.id === item.id));
    items = [...held, ...reply.items.filter((own) => !held.some((item) => item.id === own.id))];
    claimedAt = Date.now();
  }

  function drawPicture() {
    const [item] = items;
    byId("review-empty").hidden = Boolean(item);
    if (item?.id === visible) return;
    [visible, image.hidden] = [undefined, true];
    show(byId("review-facts"));
    if (!item) return;
    pictureAddress(item.id, SIZE).then(
      (address) => {
        if (items[0]?.id !== item.id) return;
        [visible, image.src, image.hidden, image.dataset.id] = [item.id, address, false, item.id];
        show(byId("review-facts"), facts(item));
      },
      (error) => {
        if (error.status === 404) items = items.filter((own) => own.id !== item.id);
        tell(outcome, "bad", error.message);
      },
    );
    for (const next of items.slice(1)) pictureAddress(next.id, SIZE).catch(() => {});
  }

  function facts({ audit, answer, reason, reference }) {
    const own = reference && el("span", { class: "quiet" }, reference);
    if (audit) return [pill("plain", "Audit"), el("span", {}, "The model's answer is hidden, so that it cannot sway yours."), own];
    const agree = el("button", { type: "button", id: "agree", onclick: singly(() => picker.pick(answer)) }, el("kbd", { "aria-hidden": true }, "↵"), `It is ${answer}`);
    return [agree, el("span", { class: "quiet" }, `${REASONS[reason] ?? reason}.`), own];
  }

  /** Takes the pictures that a decision is about off the page. None until they can be seen. */
  function take() {
    const ids = isGrouped ? groups.take() : visible ? [visible] : [];
    if (!ids.length) return ids;
    remember([...done, { ids, item: isGrouped ? null : items[0] }].slice(-MOST_UNDONE));
    items = items.filter((item) => !ids.includes(item.id));
    drawPicture();
    return ids;
  }

  function remember(decisions) {
    done = decisions;
    changes++;
    sessionStorage.setItem(`done ${name}`, JSON.stringify(done));
    byId("review-undo").setAttribute("aria-disabled", !done.length);
  }

  function label(fields) {
    const ids = take();
    if (!ids.length) return;
    sending.post(`feedback?reviewer=${reviewer}`, { items: ids.map((id) => ({ id, ...fields })) });
    tell(outcome, "", `${plural(ids.length, "picture")} labelled: ${fields.label ?? fields.new_class ?? "none of these"}.`);
  }

  function skip() {
    const wasAudited = !isGrouped && items[0]?.audit;
    const ids = take();
    if (!ids.length) return;
    sending.post(path("skip"), { ids });
    tell(outcome, wasAudited ? "warn" : "", `${plural(ids.length, "picture")} skipped.${wasAudited ? " An audited one counts as a wrong answer until it has a label." : ""}`);
  }

  function undo() {
    if (!done.length) return;
    const { ids, item } = done.at(-1);
    remember(done.slice(0, -1));
    sending.post(path("reopen"), { ids, reviewer, only_own: true });
    if (item) items = [item, ...items];
    else groups.putBack(ids);
    setMode(!item);
    tell(outcome, "", "Undone. Label it again.");
  }

  async function reopenSkipped() {
    const page = await call("GET", `${tenantPath(name)}/review?status=skipped&limit=1000`).catch((error) => tell(outcome, "bad", error.message));
    if (page) sending.post(path("reopen"), { ids: page.items.map((item) => item.id), only_own: true });
  }

  function setMode(grouped) {
    isGrouped = grouped;
    for (const [id, isOn] of [["single", !grouped], ["grouped", grouped]]) {
      byId(`show-${id}`).setAttribute("aria-pressed", isOn);
      byId(`review-${id}`).hidden = !isOn;
    }
    drawPicture();
  }

  const actions = { x: () => picker.pick(null), s: skip, u: undo };
  for (const [id, key] of [["review-none", "x"], ["review-skip", "s"], ["review-undo", "u"]]) {
    byId(id).addEventListener("click", singly(actions[key]));
  }
  byId("review-skipped").addEventListener("click", reopenSkipped);
  byId("show-single").addEventListener("click", () => setMode(false));
  byId("show-grouped").addEventListener("click", () => {
    setMode(true);
    groups.load(name).catch((error) => tell(outcome, "bad", error.message));
  });
  // A clicked button that kept the focus would take the next Enter, which is meant to agree with the model.
  section.addEventListener("click", (event) => event.detail > 0 && document.activeElement.matches("button") && document.activeElement.blur());
  addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("input, select");
    if (section.hidden || isTyping || event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
    const key = event.key.toLowerCase();
    if (key in actions) actions[key]();
    else if (key === "enter" && !isGrouped && !event.target.matches("button, a")) byId("agree")?.click();
    else if (!picker.press(key)) return;
    event.preventDefault();
  });

  return {
    section,
    countUnsaved: () => sending.length,

    open(tenant) {
      [name, items, claimedAt, summary] = [tenant, [], 0, undefined];
      remember(JSON.parse(sessionStorage.getItem(`done ${name}`) ?? "[]"));
      picker.open();
      tell(outcome, "");
      setMode(false);
    },

    async load() {
      const isDue = items.length < HELD || Date.now() > claimedAt + RENEW_MS;
      if (isDue && !isGrouped && !sending.length) await claim();
      drawPicture();
      return (summary = await call("GET", path("summary")));
    },

    render({ open, skipped, labelled, advice }) {
      show(byId("review-title"), `Review ${name}`);
      Object.assign(byId("review-back"), { href: `#/tenants/${name}`, hidden: caller.role === "review" });
      show(byId("review-counts"), `${count(open)} waiting, ${count(labelled)} labelled`);
      Object.assign(byId("review-skipped"), { hidden: !skipped, textContent: `Bring back ${count(skipped)} skipped` });
      show(byId("review-empty"), el("p", { class: "lead" }, open ? "Other reviewers hold all that is waiting" : "Nothing is waiting"));
      show(byId("review-advice"), advice.text);
      picker.render(name, summary);
    },
  };
}
