// Numbers and short names, as the page writes them.

import { el, pill } from "./dom.js";

const ABSENT = "–";

export const count = (value) => value.toLocaleString("en");
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share, digits = 1) => (share === null ? ABSENT : `${(100 * share).toFixed(digits)}%`);
export const budget = (share) => `${Number((100 * share).toPrecision(4))}%`;

export function duration(seconds) {
  if (seconds === null) return ABSENT;
  return seconds < 1 ? `${Number((1000 * seconds).toPrecision(2))} ms` : `${seconds.toFixed(1)} s`;
}

export function rule(tenant) {
  if (tenant.max_risk !== null) return `at most ${budget(tenant.max_risk)} wrong`;
  if (tenant.coverage !== null) return `accept ${budget(tenant.coverage)}`;
  return `confidence from ${budget(tenant.threshold)}`;
}

export const moment = (time) => new Date(time).toLocaleString("en", { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" });
export const megabytes = (bytes) => `${count(Number((bytes / 1e6).toPrecision(3)))} MB`;
export const servedBy = (tenant) => `${tenant.model} v${tenant.serving_version ?? "?"}${tenant.version ? " (pinned)" : ""}`;

export const STANDINGS = { certified: "certified", estimated: "estimated, with no bound", none: "no guarantee" };
export const REASONS = {
  unknown: "Probably none of the classes",
  uncertain: "Probably a mix-up",
  label: "Label is not accepted",
  drift: "Drift alarm was up",
  broken: "Promise was broken",
  uncalibrated: "Policy cannot be kept",
};
const WARNINGS = { broken: "Promise broken", drift: "Drift alarm", repeats: "Repeated images" };

export const warningTone = (warning) => (warning === "repeats" ? "warn" : "bad");
export const warningPill = (warning) => warning && pill(warningTone(warning), WARNINGS[warning]);
export const standing = ({ calibration, warning }) =>
  `${STANDINGS[calibration]}${warning ? `; ${WARNINGS[warning].toLowerCase()}` : ""}`;

/** Null where the only figure to be had is from another mix's table. */
export const ownCoverage = (tenant) => (["borrowed", "unknown"].includes(tenant.coverage_basis) ? null : tenant.expected_coverage);

/** One side of a change's impact. */
export function outlook(side) {
  if (!side) return ABSENT;
  const share = side.expected_coverage === null ? "Coverage unknown" : `${percent(side.expected_coverage)} accepted`;
  return el("span", {}, share, el("small", {}, standing(side)));
}

/** False for a model that has seen no images, until the tenant is recalibrated. */
const hasBaseline = ({ drift }) => drift.expected_accuracy > 0;

export const expectedAccuracy = (summary) => (hasBaseline(summary) ? summary.drift.expected_accuracy : null);

/** Without a table of its own, what the statistics call expected is from another mix's. */
export const hasOwnTable = (tenant) => ["measured", "interpolated"].includes(tenant.coverage_basis);

export function expectedRejection(summary) {
  if (!hasBaseline(summary) || !hasOwnTable(summary.tenant)) return null;
  return summary.totals.expected_rejection_ratio ?? 1 - summary.tenant.expected_coverage;
}

export function healthPill({ health, drift, tenant }) {
  if (health === "uncalibrated") return pill("bad", "Rejecting everything");
  if (health === "rejecting") return pill("bad", "Rejecting too much");
  if (health !== "ok") return warningPill(health);
  if (!hasBaseline({ drift })) return pill("plain", "Nothing to compare with");
  if (drift.images_needed) return pill("plain", "Too few images to judge");
  return tenant.calibration === "certified" ? pill("good", "Healthy") : pill("warn", "No certificate");
}

export function firstSteps(tenant, caller) {
  const key = caller.key_id ? ` -H "Authorization: Bearer $${caller.tenant ? "KEY" : "TRUSTLORA_ADMIN_KEY"}"` : "";
  const address = new URL("v1/predict", location.href);
  return [
    el("p", { class: "lead" }, "No traffic in this time span"),
    el("p", {}, "Choose a longer span above, or send an image:"),
    el("pre", {}, `curl${key} -H 'X-Tenant: ${tenant}' --data-binary @photo.jpg ${address}`),
    el("p", { class: "quiet" }, "To see an alarm without traffic of your own, run ", el("code", {}, "trustlora demo"), "."),
  ];
}
