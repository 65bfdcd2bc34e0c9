// The policy form. An edit is previewed, and changes nothing until it is applied.

import { call, tenantPath } from "./api.js";
import { byId, el, tell } from "./dom.js";
import { STANDINGS, percent, rule } from "./format.js";

const PAUSE_MS = 120;

/** Takes 0.05, 0,05 and 5%. */
function parseShare(text) {
  const number = text.trim().replace(",", ".").replace(/\s*%$/, "");
  const share = Number((Number(number) / (text.includes("%") ? 100 : 1)).toPrecision(12));
  if (!(share > 0 && share < 1)) throw new Error("max_risk must be between 0 and 1. Write 0.05 or 5%.");
  return share;
}

export function policyPanel(refresh) {
  const inputs = { alpha: byId("alpha"), max_risk: byId("max-risk"), on_drift: byId("on-drift") };
  const readers = { alpha: Number, max_risk: parseShare, on_drift: String };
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
    if (!plan.expected_coverage && plan.calibration === "none") {
      return tell(byId("preview"), "warn", "No calibration image would be accepted, or the model has none to go by.");
    }
    const pending = plan.calibrating ? " Its exact table follows in the background." : "";
    const isFromLabels = plan.calibrated_on === "feedback";
    const loses = tenant.calibrated_on === "feedback" && !isFromLabels ? " Your recalibration does not carry over to another α." : "";
    const basis = `on ${isFromLabels ? "traffic like your labels'" : "the stated traffic"} (${STANDINGS[plan.calibration]})`;
    tell(byId("preview"), loses && "warn", `${verb} `, el("b", {}, percent(plan.expected_coverage)), `${more}, ${basis}.${pending}${loses}`);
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
      const plan = await call("POST", `${tenantPath(name)}/preview`, { json: changes() });
      if (turn === latest) expect("Would accept", plan, ` instead of ${percent(tenant.expected_coverage)}`);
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
      const applied = await call("PATCH", tenantPath(name), { json: changes(), revision: tenant.revision });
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
