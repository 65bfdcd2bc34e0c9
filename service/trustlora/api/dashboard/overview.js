// Every tenant, one to a row.

import { call, caller, lookUp, tenantPath } from "./api.js";
import { change, report } from "./changes.js";
import { sparkline } from "./charts.js";
import { byId, el, show, tell } from "./dom.js";
import { STANDINGS, count, expectedAccuracy, expectedRejection, firstSteps, healthPill, percent, plural, rule, servedBy, standing } from "./format.js";

function row(summary) {
  const { tenant, totals, drift, audit } = summary;
  const expected = expectedRejection(summary);
  const cell = (title, value, note) => el("td", { "data-title": title }, value, el("small", {}, note));
  return el(
    "tr",
    {},
    el(
      "th",
      { scope: "row" },
      el("a", { href: `#/tenants/${tenant.name}`, "data-key": tenant.name }, tenant.name),
      el("small", {}, `${servedBy(tenant)}, α ${tenant.alpha}, ${rule(tenant)} (${STANDINGS[tenant.calibration]})`),
    ),
    el("td", {}, healthPill(summary), el("small", {}, summary.health === tenant.warning ? STANDINGS[tenant.calibration] : standing(tenant))),
    el("td", {}, sparkline(summary.rejection_ratios, expected)),
    cell("Rejected", percent(totals.rejection_ratio), `${percent(expected)} expected`),
    cell("Estimated accuracy", percent(drift.estimated_accuracy), `${percent(expectedAccuracy(summary))} expected`),
    cell("Audited error", percent(audit.accepted_error), plural(audit.accepted_labels, "label")),
    cell("Answers", count(totals.accepted + totals.rejected), `${count(totals.accepted)} accepted`),
  );
}

async function create(name, model) {
  // A PUT would replace the policy of one that exists.
  const isFree = async () => !(await lookUp(tenantPath(name)));
  if (!(await isFree())) throw new Error(`There is a tenant named ${name} already.`);
  return change("PUT", tenantPath(name), { json: { model }, question: `Create ${name}, on the model ${model}?`, verb: "Create", isStillSo: isFree, waits: false });
}

byId("create").addEventListener("submit", (event) => {
  event.preventDefault();
  const creating = create(byId("create-name").value, byId("create-model").value.trim());
  report(byId("create-outcome"), creating, (tenant) => (location.hash = `#/tenants/${tenant.name}`) && null);
});

export const overviewPage = {
  section: byId("overview"),

  open: () => tell(byId("create-outcome"), ""),

  load: (span) => call("GET", `stats?${new URLSearchParams({ span, name: byId("filter").value.trim() })}`),

  render({ tenants, total, in_trouble: unwell, replicas }) {
    const alarms = unwell ? `${count(unwell)} in trouble` : "none in trouble";
    const scope = byId("filter").value.trim() ? " among all tenants" : "";
    byId("create").hidden = caller.role !== "admin";
    const cut = total > tenants.length ? ` Showing ${tenants.length}, trouble first.` : "";
    const spread = replicas > 1 ? ` Answers are summed over ${replicas} replicas. Drift is the answering one's.` : "";
    show(byId("overview-summary"), `${total ? plural(total, "tenant") : "No tenant has such a name"}, ${alarms}${scope}.${cut}${spread}`);
    byId("overview-empty").hidden = !total || tenants.some(({ totals }) => totals.accepted + totals.rejected);
    show(byId("overview-empty"), firstSteps(tenants[0]?.tenant.name, caller));
    show(byId("tenant-rows"), tenants.map(row));
  },
};
