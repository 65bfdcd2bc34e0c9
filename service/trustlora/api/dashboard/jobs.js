// Starting a job, and following it.

import { call, modelPath } from "./api.js";
import { once } from "./changes.js";
import { el, meter } from "./dom.js";
import { moment } from "./format.js";

export const startJob = (model, kind, json) => once("job", () => call("POST", `${modelPath(model)}/${kind}`, { json }));
export const latestJob = async (model) => (await call("GET", `jobs?${new URLSearchParams({ model, limit: 1 })}`)).jobs[0];
export const isUnderWay = (job) => ["queued", "running"].includes(job?.state);

/** With `tenant`, it leaves out the others' certificates. */
export function jobView(job, refresh, tenant) {
  if (!job) return null;
  const title = job.kind === "improve" ? "Improving" : `Testing version ${job.version}`;
  if (isUnderWay(job)) {
    const cancel = () => call("DELETE", `jobs/${job.id}`).finally(refresh);
    return [
      el("p", { class: "row split" }, `${title}: ${job.step ?? "waiting for its turn"}`, el("button", { type: "button", "data-key": job.id, onclick: cancel }, "Cancel")),
      meter([[job.progress, null]]),
    ];
  }
  const made = job.kind === "improve" ? `Version ${job.version} was made.` : `Version ${job.version} was tested.`;
  return [
    el("p", { class: `outcome ${job.error ? "bad" : ""}` }, job.error ? `${title} failed. ${job.error}` : [made, ...job.notes].join(" "), el("small", {}, moment(job.created_at))),
    ...job.certificates.filter((own) => !tenant || own.tenant === tenant).slice(0, 10).map((own) => el("p", { class: `outcome ${own.certified ? "good" : "warn"}` }, `${own.tenant}: ${own.summary}`)),
  ];
}
