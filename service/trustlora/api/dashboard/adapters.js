// Negation for one tenant; upload and rollback for all.

import { caller, ownModel, tenantPath } from "./api.js";
import { WAITING, change, report } from "./changes.js";
import { byId, el, rowButton, show, tell } from "./dom.js";
import { plural } from "./format.js";

export function adaptersPanel(refresh) {
  const outcome = byId("adapter-outcome");
  let name, model;

  const act = (request, describe) => report(outcome, request, describe, WAITING).then(refresh);

  function negate(adapter, isNegated) {
    const [method, verb] = isNegated ? ["DELETE", "Restore"] : ["PUT", "Negate"];
    const request = change(method, `${tenantPath(name)}/negate/${adapter.name}`, { question: `${verb} ${adapter.name} for ${name}?`, verb });
    act(request, () => `${adapter.name} is ${isNegated ? "no longer" : "now"} negated.`);
  }

  function rollBack(adapter) {
    const question = `Roll ${adapter.name} back for every tenant that uses it?`;
    act(change("POST", `adapters/${adapter.name}/rollback`, { query: model, question, verb: "Roll back" }), (reply) => `${reply.name} is back at version ${reply.version}.`);
  }

  byId("upload").addEventListener("submit", (event) => {
    event.preventDefault();
    const [adapter, body] = [byId("upload-name").value, new FormData(event.target)];
    const request = change("PUT", `adapters/${encodeURIComponent(adapter)}`, { body, query: model, question: `Upload ${adapter}?`, verb: "Upload" });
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
        weight !== undefined && button("Negate", { "aria-pressed": isNegated, onclick: () => negate(adapter, isNegated) }),
        isAdmin && hasPrevious && button("Roll back", { onclick: () => rollBack(adapter) }),
      ),
    );
  }

  return {
    open(next) {
      name = next;
      tell(outcome, "");
    },
    render(tenant, adapters) {
      model = ownModel(tenant);
      byId("uploading").hidden = caller.role !== "admin";
      const items = adapters.map((adapter) => item(tenant, adapter));
      show(byId("adapters"), items.length ? items : el("li", { class: "quiet" }, "This model has none, so α changes nothing."));
    },
  };
}
