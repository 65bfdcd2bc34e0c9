// What only the admin does to a tenant: its keys, its rate limit and its deletion.

import { call, caller, tenantPath } from "./api.js";
import { ask, change, once, report } from "./changes.js";
import { byId, el, rowButton, show, table, tell } from "./dom.js";
import { moment } from "./format.js";

export function accessPanel(refresh) {
  const [outcome, limit] = ["access-outcome", "rate-limit"].map(byId);
  let name, shownLimit;

  const act = (request, describe) => report(outcome, request, describe).then(refresh);

  async function revoke(key) {
    const path = `${tenantPath(name)}/keys/${key.id}`;
    if (await ask(`Revoke the key ${key.name ?? key.id}?`, "Whoever uses it is refused at once.", null, "Revoke", "bad")) act(call("DELETE", path), () => "It is revoked.");
  }

  byId("issue").addEventListener("submit", (event) => {
    event.preventDefault();
    const json = { scope: byId("key-scope").value, name: byId("key-name").value.trim() || null };
    act(once("key", () => call("POST", `${tenantPath(name)}/keys`, { json })), (reply) => ["Copy it now, since it is shown only once: ", el("code", { id: "new-key" }, reply.key)]);
  });

  byId("limits").addEventListener("submit", (event) => {
    event.preventDefault();
    const json = { images_per_second: limit.value ? limit.valueAsNumber : null };
    act(call("PUT", `${tenantPath(name)}/limits`, { json }), (reply) => (reply.images_per_second ? `The limit is ${reply.images_per_second} images a second.` : "It has no limit."));
  });

  byId("delete-tenant").addEventListener("click", () => {
    const asking = { question: `Delete ${name}?`, words: "Its keys, labels, history and kept pictures go with it, for good.", verb: "Delete", waits: false };
    act(change("DELETE", tenantPath(name), asking), () => (location.hash = "#/") && null);
  });

  return {
    open(next) {
      [name, shownLimit] = [next, undefined];
      tell(outcome, "");
    },
    async load() {
      if (caller.role !== "admin") return null;
      const [{ keys }, limits] = await Promise.all(["keys", "limits"].map((part) => call("GET", `${tenantPath(name)}/${part}`)));
      return { keys, ...limits };
    },
    render(access) {
      byId("access").hidden = !access;
      if (!access) return;
      const row = (key) => [el("span", {}, key.name ?? key.id, el("small", {}, key.name && key.id)), key.scope, moment(key.created_at), rowButton("Revoke", key.name ?? key.id, { onclick: () => revoke(key) })];
      show(byId("keys"), access.keys.length ? table(["Key", "Scope", "Issued", ""], access.keys.map(row), "stacked") : el("p", { class: "quiet" }, "It has no keys."));
      if (access.images_per_second !== shownLimit) limit.value = (shownLimit = access.images_per_second) ?? "";
      byId("delete-tenant").hidden = name === "default";
    },
  };
}
