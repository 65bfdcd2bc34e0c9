// The policy form. An edit is previewed, and changes nothing until it is applied.

import { call, ownModel, tenantPath } from "./api.js";
import { WAITING, change } from "./changes.js";
import { byId, el, show, tell } from "./dom.js";
import { ownCoverage, percent, rule, standing } from "./format.js";
import { FIELDS, offerChoices } from "./policy_fields.js";

const PAUSE_MS = 120;
const CONFLICT = "Not saved: someone else changed this policy while you were editing. The history has their change. Apply again to put yours on top of it.";

const tabledAlphas = (model) =>
  model.calibrated_mixes.filter((own) => own.semantic >= 0 && own.covariate >= 0 && Object.keys(own).length === 2).map((own) => own.semantic);

export function policyPanel(refresh) {
  const edited = new Set();
  let name, tenant, timer, editedRevision, described, isSaving;
  let latest = 0;

  function changes() {
    const fields = {};
    for (const field of edited) field.addTo(fields);
    return fields;
  }

  /** Fetches the choices that depend on its version, and marks the values of α that certify. */
  async function describe(present) {
    const model = await call("GET", `model?${new URLSearchParams(ownModel(present))}`);
    if (present.name !== name) return;
    offerChoices(model);
    render(tenant);
    const certified = [];
    for (const alpha of [...new Set([...tabledAlphas(model), present.alpha])].sort()) {
      const plan = await call("POST", `${tenantPath(present.name)}/preview`, { json: { alpha } }).catch(() => null);
      if (plan?.calibration === "certified") certified.push(alpha);
    }
    if (present.name !== name) return;
    show(byId("certified-alphas"), certified.map((value) => el("option", { value })));
    show(byId("alpha-words"), certified.length ? `Certified at α ${certified.join(", ")}` : "No α is certified now");
  }

  function showEdits() {
    byId("alpha-value").textContent = Number(byId("alpha").value).toFixed(2);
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
    for (const field of FIELDS) if (!edited.has(field)) field.reset(tenant);
    byId("max-risk").placeholder = tenant.max_risk === null ? rule(tenant) : "";
    const state = JSON.stringify([name, tenant.revision, tenant.serving_version, tenant.mix, standing(tenant)]);
    if (state !== described) {
      described = state;
      describe(tenant).catch(() => (described = undefined));
    }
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

  for (const field of FIELDS) {
    field.input.addEventListener("input", () => {
      clearTimeout(timer);
      latest++;
      // What the person saw as they began. A later refresh must not vouch for another's edit.
      if (!edited.size) editedRevision = tenant.revision;
      if (field.differsFrom(tenant)) edited.add(field);
      else edited.delete(field);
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
    if (!edited.size || isSaving) return;
    clearTimeout(timer);
    const turn = ++latest;
    isSaving = true;
    try {
      const content = { json: changes(), revision: editedRevision };
      tell(byId("preview"), "", WAITING);
      const applied = await change("PATCH", tenantPath(name), { ...content, question: `Change ${name}'s policy?`, verb: "Apply", isPreviewed: true, waits: tenant.calibration === "certified" });
      if (!applied) return turn === latest && preview();
      if (turn === latest) discardEdits();
      editedRevision = applied.revision;
      render(applied);
    } catch (error) {
      const isConflict = error.status === 412;
      if (isConflict) await refresh().then(() => (editedRevision = tenant.revision));
      if (turn === latest) tell(byId("preview"), "bad", isConflict ? CONFLICT : error.message);
    } finally {
      isSaving = false;
    }
    refresh();
  });

  return {
    render,
    open(next) {
      [name, tenant, described] = [next, undefined, undefined];
      show(byId("alpha-words"));
      discardEdits();
    },
  };
}
