// Negation for one tenant; upload and rollback for all.

import { call, caller, tenantPath } from "./api.js";
import { byId, el, show, tell } from "./dom.js";
import { plural } from "./format.js";

export function adaptersPanel(refresh) {
  const outcome = byId("adapter-outcome");
  let name;

  async function act(request, describe) {
    const asked = name;
    tell(outcome, "", "Working…");
    const [tone, text] = await request.then((reply) => ["good", describe(reply)], (error) => ["bad", error.message]);
    if (asked === name) tell(outcome, tone, text);
    refresh();
  }

  function negate(adapter, isNegated) {
    const request = call(isNegated ? "DELETE" : "PUT", `${tenantPath(name)}/negate/${adapter.name}`);
    act(request, () => `${adapter.name} is ${isNegated ? "no longer" : "now"} negated.`);
  }

  function rollBack(adapter) {
    if (!confirm(`Roll ${adapter.name} back for every tenant that uses it?`)) return;
    act(call("POST", `adapters/${adapter.name}/rollback`), (reply) => `${reply.name} is back at version ${reply.version}.`);
  }

  byId("upload").addEventListener("submit", (event) => {
    event.preventDefault();
    const request = call("PUT", `adapters/${encodeURIComponent(byId("upload-name").value)}`, { body: new FormData(event.target) });
    act(request, (reply) => `${reply.name} is at version ${reply.version}.${reply.used_by.length ? "" : " Name it in a policy's weights to use it."}`);
  });

  function item(tenant, adapter) {
    const isNegated = tenant.negate.includes(adapter.name);
    const weight = tenant.coefficients_in_use[adapter.name];
    const isAdmin = caller.role === "admin";
    const hasPrevious = adapter.versions.some((each) => each.version === adapter.version && each.previous !== null);
    const button = (text, more) =>
      el("button", { type: "button", "data-key": `${text} ${adapter.name}`, "aria-label": `${text} ${adapter.name}`, ...more }, text);
    const facts = `Version ${adapter.version}, ${weight === undefined ? "not in this mix" : `weight ${weight}`}${isAdmin ? `, ${plural(adapter.used_by.length, "tenant")}` : ""}`;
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
      byId("uploading").hidden = caller.role !== "admin";
      const items = adapters.map((adapter) => item(tenant, adapter));
      show(byId("adapters"), items.length ? items : el("li", { class: "quiet" }, "This model has none, so α changes nothing."));
    },
  };
}
