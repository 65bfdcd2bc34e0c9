// One tenant's page.

import { adaptersPanel } from "./adapters.js";
import { call, caller, tenantPath } from "./api.js";
import { latencyChart, rejectionChart, scoreChart } from "./charts.js";
import { byId, el, meter, pill, show, tell } from "./dom.js";
import { STANDINGS, count, duration, expectedAccuracy, expectedRejection, firstSteps, healthPill, percent, plural, rule } from "./format.js";
import { policyPanel } from "./policy.js";
import { trialPanel } from "./trial.js";
import { auditWords, driftWords } from "./verdicts.js";

const MOST_LABELS = 10;
const REASONS = {
  unknown: "Probably none of the classes",
  uncertain: "Probably a mix-up",
  label: "Label is not accepted",
  drift: "Drift alarm was up",
  uncalibrated: "Policy cannot be kept",
};

function figures(stats) {
  const { totals, drift, audit } = stats;
  const figure = (title, value, note, isBad = false) =>
    el("div", {}, el("dt", {}, title), el("dd", { class: isBad ? "bad" : null }, value, el("small", {}, note)));
  return [
    figure("Answers", count(totals.accepted + totals.rejected), `${count(totals.accepted)} accepted`),
    figure("Rejected", percent(totals.rejection_ratio), `${percent(expectedRejection(stats))} expected`),
    figure("Estimated accuracy", percent(drift.estimated_accuracy), `${percent(expectedAccuracy(stats))} at calibration`, drift.alarm),
    figure("Accepted and wrong", percent(audit.accepted_error), `from ${plural(audit.accepted_labels, "audited label")}`, audit.verdict === "broken"),
    figure("Latency, p95", duration(totals.latency_p95_seconds), `median ${duration(totals.latency_p50_seconds)}`),
  ];
}

function countsTable(rows) {
  const line = ([title, parts, value]) =>
    el("tr", {}, el("th", { scope: "row" }, title), el("td", {}, meter(parts)), el("td", {}, value));
  return rows.length ? el("table", { class: "counts" }, el("tbody", {}, rows.map(line))) : el("p", { class: "quiet" }, "None in this time span.");
}

function reasonsTable({ reasons, totals }) {
  const ranked = Object.entries(reasons).sort((one, other) => other[1] - one[1]);
  return countsTable(ranked.map(([reason, n]) => [
    el("span", {}, reason, el("small", {}, REASONS[reason] ?? "")), [[n / totals.rejected, "warn"]], count(n),
  ]));
}

function labelsTable({ labels }) {
  const most = labels[0]?.accepted + labels[0]?.rejected;
  const rows = labels.slice(0, MOST_LABELS).map(({ label, accepted, rejected }) => [
    label, [[accepted / most, null], [rejected / most, "warn"]], `${count(accepted)} / ${count(rejected)}`,
  ]);
  const others = labels.length > MOST_LABELS ? ` The commonest ${MOST_LABELS} of ${count(labels.length)}.` : "";
  return [countsTable(rows), rows.length > 0 && el("small", {}, `Accepted / rejected.${others}`)];
}

export function tenantPage(refresh) {
  const [policy, adapters, trial] = [policyPanel(refresh), adaptersPanel(refresh), trialPanel()];
  let name;

  byId("recalibrate").addEventListener("click", async () => {
    const [outcome, asked] = [byId("recalibration"), name];
    tell(outcome, "", "Recalibrating…");
    try {
      const reply = await call("POST", `${tenantPath(asked)}/recalibrate`);
      const result = `Set from ${plural(reply.labels_used, "label")}: expect ${percent(reply.expected_coverage)} accepted (${STANDINGS[reply.calibration]}).`;
      if (asked === name) tell(outcome, "good", result);
    } catch (error) {
      if (asked === name) tell(outcome, "bad", error.message);
    }
    refresh();
  });

  return {
    section: byId("tenant"),

    open(tenant) {
      name = tenant;
      tell(byId("recalibration"), "");
      for (const panel of [policy, adapters, trial]) panel.open(tenant);
    },

    async load(span) {
      const [stats, list] = await Promise.all([call("GET", `${tenantPath(name)}/stats?span=${span}`), call("GET", "adapters")]);
      return { ...stats, adapters: list.adapters };
    },

    render(stats) {
      const { tenant, totals } = stats;
      show(byId("tenant-name"), tenant.name);
      show(
        byId("tenant-state"),
        healthPill(stats),
        stats.health === "broken" && stats.drift.alarm && pill("bad", "Drift alarm"),
        tenant.calibrating && pill("warn", "Calibrating"),
        el("span", { class: "quiet" }, `α ${tenant.alpha}, ${rule(tenant)} (${STANDINGS[tenant.calibration]})`),
      );
      byId("tenant-problem").hidden = !stats.problem;
      show(byId("tenant-problem"), stats.problem);
      byId("tenant-empty").hidden = totals.accepted + totals.rejected > 0;
      show(byId("tenant-empty"), firstSteps(tenant.name, caller));
      show(byId("figures"), figures(stats));
      show(byId("drift-words"), driftWords(stats));
      show(byId("audit-words"), auditWords(stats));
      show(byId("reasons"), reasonsTable(stats));
      show(byId("labels"), labelsTable(stats));
      rejectionChart(byId("rejection-chart"), stats);
      scoreChart(byId("score-chart"), stats);
      latencyChart(byId("latency-chart"), stats);
      policy.render(tenant);
      adapters.render(tenant, stats.adapters);
      trial.render(tenant);
    },
  };
}
