// The policy form. An edit is previewed, and changes nothing until it is applied.

import { call, tenantPath } from "./api.js";
import { WAITING, change } from "./changes.js";
import { byId, el, tell } from "./dom.js";
import { ownCoverage, percent, rule, standing } from "./format.js";

const PAUSE_MS = 120;

/** Takes 0.05, 0,05 and 5%. */
function parseShare(text) {
  const number = text.trim().replace(",", ".").replace(/\s*%$/, "");
  const share = Number((Number(number) / (text.includes("%") ? 100 : 1)).toPrecision(12));
  if (!(share > 0 && share < 1)) throw new Error("max_risk must be between 0 and 1. Write 0.05 or 5%.");
  return share;
}

export function policyPanel(refresh) {
  const inputs = { alpha: byId("alpha"), max_risk: byId("max-risk"), on_drift: byId("on-drift"), on_broken: byId("on-broken") };
  const readers = { alpha: Number, max_risk: parseShare, on_drift: String, on_broken: String };
  const edited = new Set();
  let name, tenant, timer;
  let latest = 0;

  const changes = () => Object.fromEntries([...edited].map((field) => [field, readers[field](inputs[field].value)]));

  function showEdits() {
    byId("alpha-value").textContent = Number(inputs.alpha.value).toFixed(2);
    // Not `disabled`, which would drop the keyboard's focus.
    for (const id of ["apply", "undo"]) byId(id).setAttribute("aria-disabled", !edited.size);
  }

  function expect(verb, plan, more = "") {
    if (ownCoverage(plan) === null) {
      const why = plan.calibrating ? "until this mix's table is made" : "since this mix has no table";
      return tell(byId("preview"), "warn", `Coverage is unknown ${why} (${standing(plan)}).`);
    }
    if (!plan.expected_coverage && plan.calibration === "none" && !plan.warning) {
      return tell(byId("preview"), "warn", "No calibration image would be accepted, or the model has none to go by.");
    }
    const pending = plan.calibrating ? " Its exact table is still to be made." : "";
    const isFromLabels = plan.calibrated_on === "feedback";
    const loses = tenant.calibrated_on === "feedback" && !isFromLabels ? " Your recalibration does not carry over to another α." : "";
    const traffic = plan.coverage_basis === "observed" ? "its answers so far" : isFromLabels ? "traffic like your labels'" : "the stated traffic";
    const tone = loses || plan.warning ? "warn" : "";
    tell(byId("preview"), tone, `${verb} `, el("b", {}, percent(plan.expected_coverage)), `${more}, on ${traffic} (${standing(plan)}).${pending}${loses}`);
  }

  function render(present) {
    // A slow poll may bring an older revision than the one that was just applied.
    if (present.name !== name || present.revision < tenant?.revision) return;
    tenant = present;
    for (const [field, input] of Object.entries(inputs)) {
      const value = String(tenant[field] ?? "");
      if (!edited.has(field) && input.value !== value) input.value = value;
    }
    inputs.max_risk.placeholder = tenant.max_risk === null ? rule(tenant) : "";
    showEdits();
    if (!edited.size) expect("Expected to accept", tenant);
  }

  function discardEdits() {
    edited.clear();
    clearTimeout(timer);
    latest++;
  }

  async function preview() {
    const turn = ++latest;
    try {
      const plan = await call("PATCH", `${tenantPath(name)}?dry_run=true`, { json: changes() });
      const present = plan.impact[0].before.expected_coverage;
      if (turn === latest) expect("Would accept", plan, present === null ? "" : ` instead of ${percent(present)}`);
    } catch (error) {
      if (turn === latest) tell(byId("preview"), "bad", error.message);
    }
  }

  for (const [field, input] of Object.entries(inputs)) {
    input.addEventListener("input", () => {
      clearTimeout(timer);
      latest++;
      if (input.value === String(tenant[field] ?? "")) edited.delete(field);
      else edited.add(field);
      if (edited.size) timer = setTimeout(preview, PAUSE_MS);
      render(tenant);
    });
  }

  byId("undo").addEventListener("click", () => {
    discardEdits();
    render(tenant);
  });

  byId("policy").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (!edited.size) return;
    clearTimeout(timer);
    const turn = ++latest;
    try {
      const content = { json: changes(), revision: tenant.revision };
      tell(byId("preview"), "", WAITING);
      const applied = await change("PATCH", tenantPath(name), { ...content, question: `Change ${name}'s policy?`, verb: "Apply", isPreviewed: true });
      if (!applied) return turn === latest && preview();
      if (turn === latest) discardEdits();
      render(applied);
    } catch (error) {
      if (turn === latest) tell(byId("preview"), "bad", error.message);
    }
    refresh();
  });

  return {
    render,
    open(next) {
      [name, tenant] = [next, undefined];
      discardEdits();
    },
  };
}
