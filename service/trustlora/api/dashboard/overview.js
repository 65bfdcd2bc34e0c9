// Every tenant, one to a row.

import { call, caller } from "./api.js";
import { sparkline } from "./charts.js";
import { byId, el, show } from "./dom.js";
import { STANDINGS, count, expectedAccuracy, expectedRejection, firstSteps, healthPill, percent, plural, rule, standing } from "./format.js";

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
      el("small", {}, `α ${tenant.alpha}, ${rule(tenant)}`),
    ),
    el("td", {}, healthPill(summary), el("small", {}, summary.health === tenant.warning ? STANDINGS[tenant.calibration] : standing(tenant))),
    el("td", {}, sparkline(summary.rejection_ratios, expected)),
    cell("Rejected", percent(totals.rejection_ratio), `${percent(expected)} expected`),
    cell("Estimated accuracy", percent(drift.estimated_accuracy), `${percent(expectedAccuracy(summary))} expected`),
    cell("Audited error", percent(audit.accepted_error), plural(audit.accepted_labels, "label")),
    cell("Answers", count(totals.accepted + totals.rejected), `${count(totals.accepted)} accepted`),
  );
}

export const overviewPage = {
  section: byId("overview"),

  load: (span) => call("GET", `stats?${new URLSearchParams({ span, name: byId("filter").value.trim() })}`),

  render({ tenants, total, replicas }) {
    const unwell = tenants.filter((summary) => summary.health !== "ok").length;
    const alarms = unwell ? `${unwell === tenants.length && total > unwell ? "at least " : ""}${count(unwell)} with an alarm` : "none with an alarm";
    const cut = total > tenants.length ? ` Showing ${tenants.length}, alarms first.` : "";
    const spread = replicas > 1 ? ` Answers are summed over ${replicas} replicas. Drift is the answering one's.` : "";
    show(byId("overview-summary"), total ? `${plural(total, "tenant")}, ${alarms}.${cut}${spread}` : "No tenant has such a name.");
    byId("overview-empty").hidden = !total || tenants.some(({ totals }) => totals.accepted + totals.rejected);
    show(byId("overview-empty"), firstSteps(tenants[0]?.tenant.name, caller));
    show(byId("tenant-rows"), tenants.map(row));
  },
};
