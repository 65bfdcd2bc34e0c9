// Calls to the service. Paths are relative, so the page also works behind a proxy's prefix.

export class Refusal extends Error {
  /** `impact` comes with a write that was refused for want of a certificate. */
  constructor(status, message, impact) {
    super(message);
    Object.assign(this, { status, impact });
  }
}

export const hasKey = () => sessionStorage.getItem("key") !== null;
/** What the service says of the key: its `role` and `tenant`. */
export const caller = {};

export function useKey(key) {
  if (key === null) sessionStorage.removeItem("key");
  else sessionStorage.setItem("key", key);
  delete caller.role;
}

export const tenantPath = (name) => `tenants/${encodeURIComponent(name)}`;

export async function call(method, path, { json, body, revision } = {}) {
  const headers = {};
  // A header holds bytes, and the service compares the key's UTF-8.
  const key = hasKey() && String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem("key")));
  if (key) headers.Authorization = `Bearer ${key}`;
  if (revision) headers["If-Match"] = `"${revision}"`;
  let response, reply;
  try {
    const signal = method === "GET" ? AbortSignal.timeout(30_000) : null;
    response = await fetch(`v1/${path}`, { method, headers, signal, body: json ? JSON.stringify(json) : body });
    reply = await response.json();
  } catch {
    throw new Refusal(response?.status ?? 0, "The service does not answer. Is it still running?");
  }
  if (!response.ok) throw new Refusal(response.status, reply.error?.message ?? response.statusText, reply.impact);
  return reply;
}
