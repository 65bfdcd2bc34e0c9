// Negation for one tenant; upload and rollback for all.

import { caller, lookUp, ownModel, tenantPath } from "./api.js";
import { WAITING, change, report } from "./changes.js";
import { byId, el, rowButton, show, tell } from "./dom.js";
import { plural } from "./format.js";

const isBuiltIn = (adapter) => ["covariate", "semantic"].includes(adapter.name);

export function adaptersPanel(refresh) {
  const outcome = byId("adapter-outcome");
  let name, model, versions;

  const act = (request, describe) => report(outcome, request, describe, WAITING).then(refresh);

  function staysAt(adapter, version) {
    const path = `adapters/${encodeURIComponent(adapter)}?${new URLSearchParams(model)}`;
    return async () => (await lookUp(path))?.version === version;
  }

  function negate(adapter, isNegated) {
    const [method, verb] = isNegated ? ["DELETE", "Restore"] : ["PUT", "Negate"];
    const request = change(method, `${tenantPath(name)}/negate/${adapter.name}`, { question: `${verb} ${adapter.name} for ${name}?`, verb });
    act(request, () => `${adapter.name} is ${isNegated ? "no longer" : "now"} negated.`);
  }

  function rollBack(adapter) {
    const { previous } = adapter.versions.find((own) => own.version === adapter.version);
    const question = `Roll ${adapter.name} back from version ${adapter.version} to ${previous}, for every tenant that uses it?`;
    const asking = { query: model, question, verb: "Roll back", isStillSo: staysAt(adapter.name, adapter.version) };
    act(change("POST", `adapters/${adapter.name}/rollback`, asking), (reply) => `${reply.name} is back at version ${reply.version}.`);
  }

  function weigh(tenant, adapter, input) {
    const { [adapter.name]: _, ...weights } = tenant.weights;
    if (input.value) weights[adapter.name] = input.valueAsNumber;
    const question = input.value ? `Give ${adapter.name} the weight ${input.value} for ${name}?` : `Drop ${name}'s weight of ${adapter.name}?`;
    const request = change("PATCH", tenantPath(name), { json: { weights }, revision: tenant.revision, question, verb: "Apply" });
    act(request.finally(() => (input.value = input.defaultValue)), () => `The weight of ${adapter.name} is set.`);
  }

  function remove(adapter) {
    const asking = { query: model, question: `Delete every version of ${adapter.name}?`, verb: "Delete", isStillSo: staysAt(adapter.name, adapter.version), waits: false };
    act(change("DELETE", `adapters/${adapter.name}`, asking), () => `${adapter.name} is deleted.`);
  }

  byId("upload").addEventListener("submit", (event) => {
    event.preventDefault();
    const [adapter, body] = [byId("upload-name").value, new FormData(event.target)];
    const request = change("PUT", `adapters/${encodeURIComponent(adapter)}`, { body, query: model, question: `Upload ${adapter}${versions[adapter] ? `, in place of its version ${versions[adapter]}` : ""}?`, verb: "Upload", isStillSo: staysAt(adapter, versions[adapter]) });
    act(request, (reply) => `${reply.name} is at version ${reply.version}.${reply.tenants ? "" : " Name it in a policy's weights to use it."}`);
  });

  function item(tenant, adapter) {
    const isNegated = tenant.negate.includes(adapter.name);
    const weight = tenant.coefficients_in_use[adapter.name];
    const isAdmin = caller.role === "admin";
    const hasPrevious = adapter.versions.some((each) => each.version === adapter.version && each.previous !== null);
    const button = (text, more) => rowButton(text, adapter.name, more);
    const facts = `Version ${adapter.version}, ${weight === undefined ? "not in this mix" : `weight ${weight}`}${isAdmin ? `, ${plural(adapter.tenants, "tenant")}` : ""}`;
    return el(
      "li",
      { class: "row split" },
      el("span", {}, el("b", {}, adapter.name), el("small", {}, facts)),
      el(
        "span",
        { class: "row" },
        el("input", {
          type: "number", step: 0.01, min: -10, max: 10, placeholder: "weight", value: tenant.weights[adapter.name] ?? null,
          "aria-label": `Weight of ${adapter.name}`, "data-revision": tenant.revision,
          onchange: (event) => event.target.reportValidity() && weigh(tenant, adapter, event.target),
        }),
        weight !== undefined && button("Negate", { "aria-pressed": isNegated, onclick: () => negate(adapter, isNegated) }),
        isAdmin && hasPrevious && button("Roll back", { onclick: () => rollBack(adapter) }),
        isAdmin && !adapter.tenants && !isBuiltIn(adapter) && button("Delete", { onclick: () => remove(adapter) }),
      ),
    );
  }

  return {
    rollBack,
    open(next) {
      name = next;
      tell(outcome, "");
    },
    render(tenant, adapters) {
      model = ownModel(tenant);
      versions = Object.assign(Object.create(null), ...adapters.map((own) => ({ [own.name]: own.version })));
      byId("uploading").hidden = caller.role !== "admin";
      const items = adapters.map((adapter) => item(tenant, adapter));
      show(byId("adapters"), items.length ? items : el("li", { class: "quiet" }, "This model has none, so α changes nothing."));
    },
  };
}
