// The models, and one model's versions: upload, comparison, promotion and rollback.

import { call, modelPath, tenantPath, upload } from "./api.js";
import { ask, change, confirmStill, once, report } from "./changes.js";
import { comparisonView } from "./comparison.js";
import { byId, el, pill, rowButton, show, table, tell } from "./dom.js";
import { count, megabytes, moment, plural } from "./format.js";
import { isUnderWay, jobView, latestJob, startJob } from "./jobs.js";

const LOADING = "Working… The version is loaded and its tables are made first, and nothing changes until then.";
const MOST_NAMES = 4;

function some(names) {
  const rest = names.length - MOST_NAMES;
  return `${names.slice(0, MOST_NAMES).join(", ")}${rest > 0 ? ` and ${count(rest)} more` : ""}`;
}

export function modelsPage(refresh) {
  const [outcome, compared, progress] = ["model-outcome", "compared-tenant", "model-progress"].map(byId);
  let name, chosen, live, wanted;

  const act = (request, describe) => report(outcome, request, describe, LOADING).then(refresh);
  const nowLive = (reply) => `Version ${reply.live} of ${reply.name} is live, in place of version ${reply.previous}.`;

  /** A dry run names the tenants that it would hurt, and only then is `force` offered. */
  const switchTo = (action, verb, json) => once("switch", () => tryThenSwitch(action, verb, json));

  async function tryThenSwitch(action, verb, json) {
    const [place, path] = [location.hash, `${modelPath(name)}/${action}`];
    const tryIt = () => call("POST", `${path}?dry_run=true`, { json });
    const gist = (reply) => JSON.stringify([reply.live, reply.previous, reply.hurt.toSorted()]);
    const tried = await tryIt();
    const hurts = tried.hurt.length > 0;
    const words = hurts && `${some(tried.hurt)} would lose the certificate, or reject everything.`;
    const question = `Make version ${tried.live} of ${name} live, in place of version ${tried.previous}?`;
    if (place !== location.hash || !(await ask(question, words, tried.impact, hurts ? `${verb} anyway` : verb, hurts ? "bad" : ""))) return null;
    await confirmStill(async () => gist(await tryIt()) === gist(tried));
    return call("POST", path, { json: json && { ...json, force: hurts } });
  }

  function remove(path, subject) {
    const asking = { question: `Delete ${subject}?`, words: "Its files are erased for good.", verb: "Delete", waits: false };
    return change("DELETE", path, asking);
  }

  function choose(version) {
    chosen = version;
    tell(byId("shadow-outcome"), "");
    refresh().then(() => byId("comparison").scrollIntoView({ block: "nearest" }));
  }

  function versionRow(model, own) {
    const { version } = own;
    const subject = `version ${version}`;
    const before = model.versions.find((each) => each.version === model.live).labels;
    const added = own.labels.filter((label) => !before.includes(label));
    const state = version === model.live ? pill("good", "Live") : pill("plain", version > model.live ? "Staged" : "Earlier");
    const buttons = version !== model.live && [
      rowButton("Compare", subject, { onclick: () => choose(version) }),
      rowButton("Promote", subject, { onclick: () => act(switchTo("promote", "Promote", { version }), nowLive) }),
      rowButton("Delete", subject, { onclick: () => act(remove(`${modelPath(name)}/versions/${version}`, `${subject} of ${name}`), () => `Version ${version} is deleted.`) }),
    ];
    return [
      el("span", {}, el("b", {}, `Version ${version} `), state, el("small", {}, moment(own.created_at))),
      el("span", {}, plural(own.labels.length, "label"), el("small", {}, added.length ? `New: ${some(added)}` : some(own.labels))),
      el("span", {}, own.backbone, el("small", {}, `${megabytes(own.size)}, ${own.loaded ? "loaded" : "not loaded"}`)),
      count(own.tenants),
      el("span", { class: "row" }, buttons),
    ];
  }

  const eventRow = (event) => [
    moment(event.created_at),
    el("span", {}, `Version ${event.version}: ${event.cause}`, event.hurt.length > 0 && el("small", {}, `It hurt ${some(event.hurt)}.`)),
    event.key ?? "–",
  ];

  byId("model-rollback").addEventListener("click", () => act(switchTo("rollback", "Roll back"), nowLive));
  byId("model-delete").addEventListener("click", () => {
    const deleting = remove(modelPath(name), `every version of ${name}`);
    act(deleting.then((reply) => reply && void (location.hash = "#/models")), () => null);
  });
  for (const [id, quick] of [["improve-quick", true], ["improve-full", false]]) {
    byId(id).addEventListener("click", () => report(outcome, startJob(name, "improve", { quick }), () => null).then(refresh));
  }
  byId("certify").addEventListener("click", () => {
    const starting = startJob(name, "certify", { version: chosen, tenants: [compared.value] });
    report(byId("shadow-outcome"), starting, () => null).then(refresh);
  });
  compared.addEventListener("change", () => {
    wanted = compared.value;
    refresh();
  });
  byId("shadow").addEventListener("click", () => {
    const [tenant, json] = [compared.value, { shadow: chosen }];
    const words = "It sees this tenant's images after they have been answered, and changes no answer.";
    const asking = { json, question: `Let version ${chosen} shadow ${tenant}?`, words, verb: "Shadow", waits: false };
    report(byId("shadow-outcome"), change("PATCH", tenantPath(tenant), asking), () => `Version ${json.shadow} shadows ${tenant}.`).then(refresh);
  });

  byId("model-upload").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (!progress.hidden) return;
    const told = byId("model-upload-outcome");
    Object.assign(progress, { hidden: false, value: 0 });
    const sending = upload(modelPath(byId("model-name").value), byId("model-file").files[0], (share) => {
      progress.value = share;
      if (share === 1) tell(told, "", "Checking it, and loading it…");
    });
    const describe = (reply) => {
      const twin = reply.same_as ? ` Its files are those of version ${reply.same_as}.` : "";
      return `It is version ${reply.version} of ${reply.name}, and ${reply.live === reply.version ? "live" : "staged"}.${twin}`;
    };
    await report(told, sending, describe, "Sending…");
    progress.hidden = true;
    refresh();
  });

  async function loadComparison() {
    const query = new URLSearchParams({ version: chosen, tenant: compared.value });
    return call("GET", `${modelPath(name)}/compare?${query}`, { isSlow: true }).catch((error) => ({ error }));
  }

  return {
    section: byId("models"),

    open(next = "default", version, tenant) {
      [name, chosen, live, wanted, byId("model-name").value] = [next, Number(version), undefined, tenant, next];
      for (const id of ["model-outcome", "model-upload-outcome"]) tell(byId(id), "");
    },

    async load() {
      const [{ models }, model, job] = await Promise.all([call("GET", "models"), call("GET", modelPath(name)), latestJob(name)]);
      if ((live && live !== model.live) || !model.versions.some((own) => own.version === chosen)) chosen = undefined;
      live = model.live;
      if (!chosen) return { models, model, job };
      const { tenants } = await call("GET", `tenants?${new URLSearchParams({ model: name, limit: 500 })}`);
      show(compared, tenants.map((tenant) => el("option", {}, tenant.name)));
      const tested = job?.version === chosen ? job.certificates.map((own) => own.tenant) : [];
      const hasPictures = (own) => own.shadow === chosen || tested.includes(own.name);
      const preferred = tenants.find((own) => own.name === wanted) ?? tenants.find(hasPictures);
      if (preferred) compared.value = preferred.name;
      const tenant = tenants.find((own) => own.name === compared.value);
      return { models, model, job, tenant, comparison: tenant ? await loadComparison() : { error: new Error("No tenant uses this model.") } };
    },

    render({ models, model, job, tenant, comparison }) {
      byId("improving").hidden = isUnderWay(job);
      show(byId("model-job"), jobView(job, refresh));
      const link = (own) => el("a", { href: `#/models/${own.name}`, "aria-current": own.name === name ? "page" : null, "data-key": own.name }, own.name);
      show(byId("model-links"), models.map(link));
      show(byId("model-title"), `Versions of ${name}`);
      show(byId("versions"), table(["Version", "Labels", "Backbone", "Tenants", ""], model.versions.toReversed().map((own) => versionRow(model, own)), "stacked"));
      Object.assign(byId("model-rollback"), { hidden: !model.previous, textContent: `Roll back to version ${model.previous}` });
      byId("model-delete").hidden = name === "default";
      show(byId("model-history"), table(["When", "Change", "Key"], model.history.slice(-20).toReversed().map(eventRow), "stacked"));
      byId("comparison").hidden = !comparison;
      if (!comparison) return;
      show(byId("comparison-title"), `Version ${chosen} beside the one that serves`);
      byId("certify").hidden = tenant?.keep_images !== "review";
      byId("shadow").hidden = !tenant || tenant.shadow === chosen;
      show(byId("comparison-view"), comparison.error ? el("p", { class: "outcome bad" }, comparison.error.message) : comparisonView(comparison));
    },
  };
}
