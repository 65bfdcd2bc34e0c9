// A tenant's part in the loop: its queue, the next step, and what each version has automated.

import { call, caller, tenantPath } from "./api.js";
import { ask, change, report } from "./changes.js";
import { byId, el, meter, show, tell } from "./dom.js";
import { count, megabytes, percent, plural } from "./format.js";
import { jobView, latestJob, startJob } from "./jobs.js";

const MOST_VERSIONS = 6;

function automated(versions) {
  const row = ({ model, version, accepted, rejected }) => {
    const share = accepted / (accepted + rejected);
    const title = el("th", { scope: "row" }, `${model} v${version}`, el("small", {}, plural(accepted + rejected, "answer")));
    return el("tr", {}, title, el("td", {}, meter([[share, null]])), el("td", {}, percent(share)));
  };
  if (!versions.length) return el("p", { class: "quiet" }, "No answers in the last 30 days.");
  return el("table", { class: "counts" }, el("tbody", {}, versions.slice(-MOST_VERSIONS).map(row)));
}

function download(name, blob) {
  const link = el("a", { href: URL.createObjectURL(blob), download: `${name}.zip` });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export function loopPanel(refresh) {
  const outcome = byId("loop-outcome");
  let name;

  const act = (request, describe = () => null) => report(outcome, request, describe).then(refresh);

  function keep() {
    const words = "Its rejected and audited pictures will be stored in the database, within a quota and an age.";
    act(change("PATCH", tenantPath(name), { json: { keep_images: "review" }, question: `Keep ${name}'s pictures for review?`, words, verb: "Keep them", waits: false }));
  }

  async function erase() {
    const path = `${tenantPath(name)}/review`;
    if (await ask(`Erase all of ${name}'s kept pictures?`, "Labelled ones go too, for good.", null, "Erase", "bad")) act(call("DELETE", path), () => "They are erased.");
  }

  const save = () => act(call("GET", `${tenantPath(name)}/export`, { asFile: true }), (blob) => download(name, blob) ?? null);

  function buttons({ advice, model, open, labelled, size }) {
    const isAdmin = caller.role === "admin";
    const style = (action) => (advice.action === action ? "primary" : "");
    const button = (text, onclick, action) => el("button", { type: "button", class: style(action), "data-key": `${text} ${model}`, onclick }, text);
    const link = (text, href, action) => el("a", { class: `button ${style(action)}`, href }, text);
    return [
      advice.action === "keep" && button("Keep pictures…", keep, "keep"),
      (open > 0 || advice.action !== "keep") && link(`Review ${count(open)} waiting`, `#/review/${name}`, "label"),
      isAdmin && labelled > 0 && button("Improve", () => act(startJob(model, "improve", { quick: true })), "improve"),
      isAdmin && advice.action === "certify" && button("Test it again", () => act(startJob(model, "certify", { version: advice.version, tenants: [name] })), "certify"),
      isAdmin && advice.action === "promote" && link(`Compare version ${advice.version}`, `#/models/${model}/${advice.version}/${name}`, "promote"),
      labelled > 0 && button("Export", save),
      size > 0 && button("Erase…", erase),
    ];
  }

  return {
    open(next) {
      name = next;
      tell(outcome, "");
    },
    async load() {
      const summary = await call("GET", `${tenantPath(name)}/review/summary`);
      return { ...summary, job: caller.role === "admin" ? await latestJob(summary.model) : null };
    },
    render(summary) {
      const { advice, labelled, labelled_audited: audited, skipped, dropped, size, versions, job } = summary;
      show(byId("loop-advice"), advice.text);
      show(byId("loop-counts"), size + dropped > 0 && `${count(labelled)} labelled, ${count(audited)} of them audited. ${count(skipped)} skipped, ${count(dropped)} dropped. ${megabytes(size)} kept.`);
      show(byId("loop-buttons"), buttons(summary));
      show(byId("loop-job"), jobView(job, refresh, name));
      show(byId("automated"), automated(versions));
    },
  };
}
