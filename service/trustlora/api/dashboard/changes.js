// Every write goes through here: its impact is shown first, and it waits for a certificate.

import { call } from "./api.js";
import { el, table, tell } from "./dom.js";
import { count, outlook, plural } from "./format.js";

const MOST_TENANTS = 6;
export const WAITING = "Working… A new mix waits for its table, and nothing changes until then.";

/** A lost certificate outweighs any loss of coverage. */
function harm({ before, after }) {
  const worth = (side) => 2 * (side?.calibration === "certified") + (side?.expected_coverage ?? 0);
  return worth(before) - worth(after);
}

function impactTable(impact) {
  if (!impact) return null;
  if (!impact.length) return el("p", { class: "quiet" }, "No tenant is affected.");
  const row = ({ tenant, before, after }) => [tenant, outlook(before), outlook(after)];
  const worst = impact.toSorted((one, other) => harm(other) - harm(one)).slice(0, MOST_TENANTS);
  return [
    table(["Tenant", "Now", "After"], worst.map(row)),
    impact.length > worst.length && el("small", {}, `The ${count(worst.length)} worst hit of ${plural(impact.length, "tenant")}.`),
  ];
}

/** Resolves to whether the person agrees. Leaving the page declines. */
export function ask(question, words, impact, verb, tone) {
  const buttons = [el("button", { value: "yes", class: `primary ${tone}` }, verb), el("button", { value: "", autofocus: "" }, "Cancel")];
  const dialog = el(
    "dialog",
    { class: "card", "aria-label": question },
    el("p", { class: "lead" }, question),
    words && el("p", { class: tone && `notice ${tone}` }, words),
    impactTable(impact),
    el("form", { method: "dialog", class: "row" }, buttons),
  );
  const decline = () => dialog.close();
  addEventListener("hashchange", decline);
  document.body.appendChild(dialog).showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      removeEventListener("hashchange", decline);
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}

/** Refuses to go on if what a question said has stopped being true while it was open. */
export async function confirmStill(isStillSo) {
  if (!(await isStillSo())) throw new Error("Nothing was done, since someone else changed this while you were deciding. Look again.");
}

async function tryThenMake(method, path, { question, verb, isStillSo = () => true, words = null, isPreviewed = false, waits = true, query = {}, ...content }) {
  const place = location.hash;
  const send = (more) => call(method, `${path}?${new URLSearchParams({ ...query, ...more })}`, content);
  async function agrees(...parts) {
    if (place !== location.hash || !(await ask(question, ...parts))) return false;
    await confirmStill(isStillSo);
    return true;
  }
  const safely = waits ? { wait: "certified" } : {};
  try {
    if (!isPreviewed) {
      const { impact } = await send({ ...safely, dry_run: true });
      if (!(await agrees(words, impact, verb, ""))) return null;
    }
    return await send(safely);
  } catch (error) {
    if (!error.impact) throw error;
    return (await agrees(error.message, error.impact, `${verb} anyway`, "bad")) ? send({}) : null;
  }
}

const underWay = new Map();

/** Joins a second click to the first, for as long as the first's work on `subject` goes on. */
export function once(subject, work) {
  if (!underWay.has(subject)) underWay.set(subject, work().finally(() => underWay.delete(subject)));
  return underWay.get(subject);
}

/**
 * Resolves to the write's reply, or to null if the person declines it.
 * With `isPreviewed` the caller has shown the impact, so only a refusal asks the question.
 * `isStillSo` checks what the question says, such as a version, once the person has agreed.
 */
export const change = (method, path, options) => once(`${method} ${path} ${options.question}`, () => tryThenMake(method, path, options));

/** Tells how a change is going, unless the person has left its page meanwhile. */
export async function report(outcome, request, describe, meanwhile = "Working…") {
  const place = location.hash;
  tell(outcome, "", meanwhile);
  const [tone, text] = await request.then((reply) => ["good", reply && describe(reply)], (error) => ["bad", error.message]);
  if (place === location.hash) tell(outcome, tone, text);
}
