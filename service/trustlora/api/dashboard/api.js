// Calls to the service. Paths are relative, so the page also works behind a proxy's prefix.

const PATIENCE_MS = 10_000;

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

/** The query that names the version which serves a tenant. */
export const ownModel = ({ model, serving_version: version }) => (version ? { model, version } : {});
export const modelPath = (name) => `models/${encodeURIComponent(name)}`;

const NO_ANSWER = "The service does not answer. Is it still running?";

function authorization() {
  // A header holds bytes, and the service compares the key's UTF-8.
  const key = hasKey() && String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem("key")));
  return key ? { Authorization: `Bearer ${key}` } : {};
}

/** With `asFile`, a successful reply is a Blob. Only a GET that is not `isSlow` has a time limit. */
export async function call(method, path, { json, body, revision, asFile = false, isSlow = asFile } = {}) {
  const headers = authorization();
  if (revision) headers["If-Match"] = `"${revision}"`;
  let response, reply;
  try {
    const signal = method === "GET" && !isSlow ? AbortSignal.timeout(PATIENCE_MS) : null;
    response = await fetch(`v1/${path}`, { method, headers, signal, body: json ? JSON.stringify(json) : body });
    reply = response.status === 204 ? {} : await (asFile && response.ok ? response.blob() : response.json());
  } catch {
    throw new Refusal(response?.status ?? 0, NO_ANSWER);
  }
  if (!response.ok) throw new Refusal(response.status, reply.error?.message ?? response.statusText, reply.impact);
  return reply;
}

/** Resolves to undefined where there is no such thing. */
export const lookUp = (path) => call("GET", path).catch((error) => (error.status === 404 ? undefined : Promise.reject(error)));

/** A PUT that reports the share sent so far, which `fetch` cannot. */
export function upload(path, file, onProgress) {
  return new Promise((resolve, reject) => {
    const request = Object.assign(new XMLHttpRequest(), { responseType: "json" });
    request.open("PUT", `v1/${path}`);
    for (const header of Object.entries(authorization())) request.setRequestHeader(...header);
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    request.onloadend = () => {
      if (request.status === 201) resolve(request.response);
      else reject(new Refusal(request.status, request.response?.error?.message ?? NO_ANSWER));
    };
    request.send(file);
  });
}
