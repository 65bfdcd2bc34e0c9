// A reviewer's decisions on their way to the service, in order. They outlast a reload and an outage.

import { call } from "./api.js";

const RETRY_MS = 2000;

/** `onChange` gets a refusal's message, if there was one. */
export function outbox(storageKey, onChange) {
  const waiting = JSON.parse(sessionStorage.getItem(storageKey) ?? "[]");
  const save = () => sessionStorage.setItem(storageKey, JSON.stringify(waiting));
  let isSending = false;
  let isStuck = false;

  async function send() {
    if (isSending) return;
    isSending = true;
    while (waiting.length) {
      let refusal;
      try {
        const reply = await call("POST", waiting[0].path, { json: waiting[0].json });
        refusal = reply.results?.find((result) => result.error)?.error.message;
      } catch (error) {
        isStuck = [0, 401, 429].includes(error.status) || error.status >= 500;
        if (isStuck) {
          onChange();
          await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
          continue;
        }
        refusal = error.message;
      }
      isStuck = false;
      waiting.shift();
      save();
      onChange(refusal);
    }
    isSending = false;
  }

  send();
  return {
    post(path, json) {
      waiting.push({ path, json });
      save();
      send();
    },
    get length() {
      return waiting.length;
    },
    get isStuck() {
      return isStuck;
    },
  };
}
