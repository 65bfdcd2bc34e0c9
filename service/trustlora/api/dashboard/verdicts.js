// The warning, drift and the audited error, in plain words.

import { el, meter } from "./dom.js";
import { budget, count, moment, ownCoverage, percent, plural } from "./format.js";

const lead = (tone, text) => el("p", { class: `lead ${tone}` }, text);
const say = (text) => el("p", {}, text);

/** Why to doubt a tenant's answers, and what a person can do about it. */
export function warningWords({ tenant, drift, broken_since: brokenSince }) {
  if (tenant.warning === "repeats") {
    return "Most of the latest images are one picture. It counts once, so drift and errors could go unseen. Check for a stuck camera or a retry loop.";
  }
  const [evidence, cure] = {
    broken: ["Audited labels show more errors than were promised", "Recalibrate from labels, and recheck what was accepted lately."],
    drift: ["The traffic is harder than calibration", "Fix the source, and the alarm clears by itself. If the change is lasting, label audited answers and recalibrate."],
  }[tenant.warning];
  const rejects = (tenant.warning === "broken" && tenant.on_broken === "reject") || (drift.alarm && tenant.on_drift === "reject");
  const since = tenant.warning === "broken" ? brokenSince : drift.since;
  return `${evidence}${since ? ` since about ${moment(since)}` : ""}, so no answer is certified${rejects ? " and all are rejected" : ""}. ${cure} Editing the policy does not erase the evidence.`;
}

export function driftWords({ drift, scores, health }) {
  if (!scores.edges.length) {
    return [lead("plain", "Nothing to compare with"), say("The model has seen no images. Label audited answers, and recalibrate.")];
  }
  if (drift.alarm && drift.images_needed) {
    return [lead("bad", "The traffic was harder than calibration"), say("The alarm is from earlier images. It stays up until enough new ones look normal.")];
  }
  if (drift.images_needed) {
    return [
      lead("plain", "Too few images to judge"),
      say(`It takes ${count(drift.images_needed)} more. Repeats of one image do not count, and a restart starts anew.`),
    ];
  }
  const tone = drift.alarm ? "bad" : health === "ok" ? "good" : "plain";
  const evidence = `${percent(drift.low_scores / drift.images, 0)} of the last ${count(drift.images)} images have low scores, where 20% should.`;
  const mmd = drift.trust_mmd === null ? "" : ` TRUST MMD: ${drift.trust_mmd.toFixed(2)}.`;
  const scale = Math.max(2 * drift.low_score_limit, drift.low_scores);
  return [
    lead(tone, drift.alarm ? "The traffic is harder than calibration" : "No sign of harder traffic"),
    say(drift.alarm ? `${evidence} The alarm stays up until enough new ones look normal.` : evidence),
    meter([[drift.low_scores / scale, tone]], drift.low_score_limit / scale),
    el("small", {}, `${plural(drift.low_scores, "low score")}. The alarm goes up at ${drift.low_score_limit} in ${drift.window}.${mmd}`),
  ];
}

function stillNeeded(audit, tenant) {
  const coverage = ownCoverage(tenant);
  if (coverage === 0) return "Nothing is being accepted, so there is nothing to audit.";
  if (!tenant.audit_rate) return "No answer is being marked for audit. Raise audit_rate.";
  if (audit.labels_needed === null) return "At this error rate, even 5,000 labels would not settle it.";
  if (coverage === null) return `A verdict takes about ${count(audit.labels_needed)} more.`;
  const perAnswer = tenant.audit_rate * coverage;
  const answers = Number((audit.labels_needed / perAnswer).toPrecision(2));
  return `A verdict takes about ${count(audit.labels_needed)} more, or ${count(Math.ceil(answers))} predictions at an audit rate of ${budget(tenant.audit_rate)}.`;
}

export function auditWords({ audit, tenant }) {
  const promised = tenant.max_risk === null ? "" : budget(tenant.max_risk);
  const labels = Object.entries(audit.by_label);
  const [label, own] = labels.find(([, { verdict }]) => verdict === "broken") ?? [];
  const brokenPromise = own ? `${budget(own.max_risk)} promise for ${label}` : `${promised} promise`;
  const [tone, title] = {
    broken: ["bad", promised ? `The ${brokenPromise} is broken` : "An earlier promise was broken"],
    holds: ["good", `The ${promised} promise holds`],
    undecided: ["plain", "No verdict yet"],
    null: ["plain", "This policy promises no error rate"],
  }[audit.verdict];
  const sentences = [
    audit.accepted_labels
      ? `Of ${plural(audit.accepted_labels, "audited, accepted answer")}, ${count(audit.accepted_errors)} ${audit.accepted_errors === 1 ? "was" : "were"} wrong.`
      : "Have people label the answers marked audit, and send the labels to /v1/feedback.",
  ];
  for (const [name, its] of labels) {
    if (its.accepted_labels) sentences.push(`Of ${count(its.accepted_labels)} that said ${name}, ${count(its.accepted_errors)} ${its.accepted_errors === 1 ? "was" : "were"} wrong, against a budget of ${budget(its.max_risk)}.`);
  }
  if (audit.verdict === "undecided") sentences.push(stillNeeded(audit, tenant));
  if (audit.verdict === "broken") {
    if (!own && audit.accepted_error <= tenant.max_risk) sentences.push("The verdict is from the latest of them, or from an earlier policy.");
    sentences.push("Recalibrate to get a threshold that fits this traffic.");
  }
  const words = [lead(tone, title), say(sentences.join(" "))];
  if (audit.accepted_error === null) return words;
  const { accepted_error_low: low, accepted_error_high: high } = audit;
  const scale = 1.25 * Math.max(high, tenant.max_risk ?? 0);
  const gap = audit.calibration_error === null ? "" : ` Confidence is off by ${(100 * audit.calibration_error).toFixed(1)} points.`;
  return [
    ...words,
    meter([[low / scale, "gap"], [(high - low) / scale, tone]], tenant.max_risk && tenant.max_risk / scale),
    el("small", {}, `95% interval: ${percent(low)} to ${percent(high)}.${gap}`),
  ];
}
