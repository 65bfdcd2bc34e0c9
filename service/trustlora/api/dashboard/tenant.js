// One tenant's page.

import { accessPanel } from "./access.js";
import { adaptersPanel } from "./adapters.js";
import { call, caller, ownModel, tenantPath } from "./api.js";
import { latencyChart, rejectionChart, scoreChart } from "./charts.js";
import { change, report } from "./changes.js";
import { byId, el, meter, pill, show, tell } from "./dom.js";
import { REASONS, STANDINGS, count, duration, expectedAccuracy, expectedRejection, firstSteps, healthPill, percent, plural, rule, servedBy, standing, warningPill, warningTone } from "./format.js";
import { historyRow } from "./history.js";
import { loopPanel } from "./loop.js";
import { pager } from "./pager.js";
import { policyPanel } from "./policy.js";
import { trialPanel } from "./trial.js";
import { auditWords, driftWords, warningWords } from "./verdicts.js";

const MOST_LABELS = 10;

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

/** Why it accepts nothing or far too little, with the change that began it and the way back. */
function problem({ problem: refusal, health, historyPage, adapterPage }, adapters) {
  if (!refusal && health !== "rejecting") return null;
  const harmed = ({ impact }) => impact?.before?.expected_coverage > 0 && !impact.after.expected_coverage;
  const entry = historyPage.revisions.find((own) => own.action !== "table" && own.impact?.before);
  const cause = entry && (harmed(entry) || entry.action === "swap") && entry;
  const words = refusal ?? "It rejects far more than its calibration expects. Try one of its pictures below, or look at them in the review queue.";
  if (!cause) return el("div", {}, words);
  const swapped = cause.action === "swap" && adapterPage.adapters.find((own) => cause.cause.split(" ").includes(own.name));
  return [
    el("div", {}, el("p", {}, `This began with a change: ${cause.cause}`), el("small", {}, words)),
    caller.role === "admin" && swapped && el("button", { type: "button", "data-key": swapped.name, onclick: () => adapters.rollBack(swapped) }, "Undo the swap…"),
    caller.role === "admin" && cause.action === "promote" && el("a", { class: "button", href: `#/models/${cause.policy.model}` }, "Roll the model back…"),
  ];
}

export function tenantPage(refresh) {
  const [policy, adapters, trial] = [policyPanel(refresh), adaptersPanel(refresh), trialPanel()];
  const [loop, access] = [loopPanel(refresh), accessPanel(refresh)];
  const adapterPages = pager("adapter-pages", 20, ["Previous", "Next"], refresh);
  const historyPages = pager("history-pages", 10, ["Newer", "Older"], refresh);
  let name;

  byId("recalibrate").addEventListener("click", () => {
    const asking = { question: `Recalibrate ${name} from its labels?`, words: "This uses the labels up.", verb: "Recalibrate" };
    const describe = (reply) => `Set from ${plural(reply.labels_used, "label")}: expect ${percent(reply.expected_coverage)} accepted (${standing(reply)}).`;
    report(byId("recalibration"), change("POST", `${tenantPath(name)}/recalibrate`, asking), describe).then(refresh);
  });

  byId("drop-calibration").addEventListener("click", () => {
    const asking = { question: `Put ${name} back on the model's tables?`, words: "Its own calibration is deleted.", verb: "Go back", waits: false };
    report(byId("recalibration"), change("DELETE", `${tenantPath(name)}/calibration`, asking), () => "It is on the model's tables.").then(refresh);
  });

  byId("end-alarms").addEventListener("click", () => {
    const words = "This sets aside the scores and labels so far, and fixes nothing. Do it only if their cause is gone. The history records your key.";
    // It changes no table, and a tenant whose rule is never certified must be able to do it too.
    const asking = { question: `End ${name}'s alarms?`, words, verb: "End alarms", waits: false };
    report(byId("ending"), change("DELETE", `${tenantPath(name)}/alarm`, asking), () => null).then(refresh);
  });

  return {
    section: byId("tenant"),

    open(tenant) {
      name = tenant;
      for (const id of ["recalibration", "ending"]) tell(byId(id), "");
      for (const panel of [policy, adapters, trial, loop, access, adapterPages, historyPages]) panel.open(tenant);
    },

    async load(span) {
      const [stats, historyPage, summary, keys] = await Promise.all([
        call("GET", `${tenantPath(name)}/stats?span=${span}`),
        call("GET", `${tenantPath(name)}/history?newest_first=true&${historyPages.query()}`),
        loop.load(),
        access.load(),
      ]);
      const adapterPage = await call("GET", `adapters?${adapterPages.query()}&${new URLSearchParams(ownModel(stats.tenant))}`);
      return { ...stats, adapterPage, historyPage, summary, keys };
    },

    render(stats) {
      const { tenant, totals } = stats;
      show(byId("tenant-name"), tenant.name);
      show(
        byId("tenant-state"),
        healthPill(stats),
        stats.health === "uncalibrated" && warningPill(tenant.warning),
        tenant.warning === "broken" && stats.drift.alarm && warningPill("drift"),
        tenant.calibrating && pill("warn", "Calibrating"),
        tenant.caveat && pill("warn", `It is ${tenant.caveat}`),
        el("span", { class: "quiet" }, `${servedBy(tenant)}${tenant.int8 ? " in int8" : ""}, α ${tenant.alpha}, ${rule(tenant)} (${STANDINGS[tenant.calibration]})`),
      );
      const trouble = problem(stats, adapters);
      byId("tenant-problem").hidden = !trouble;
      show(byId("tenant-problem"), trouble);
      Object.assign(byId("tenant-warning"), { hidden: !tenant.warning, className: `notice warning ${warningTone(tenant.warning)}` });
      show(byId("warning-words"), tenant.warning && warningWords(stats));
      // Repeats are no stored evidence: the warning goes when other images come.
      byId("end-alarms").hidden = tenant.warning === "repeats";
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
      byId("drop-calibration").hidden = tenant.calibrated_on === "model";
      loop.render(stats.summary);
      access.render(stats.keys);
      policy.render(tenant);
      adapters.render(tenant, stats.adapterPage.adapters);
      adapterPages.render(stats.adapterPage);
      show(byId("history-rows"), stats.historyPage.revisions.map(historyRow));
      historyPages.render(stats.historyPage);
      trial.render(tenant);
    },
  };
}
