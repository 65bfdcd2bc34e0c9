// A reviewer's decisions on their way to the service, in order. They outlast a reload and an outage.

import { call } from "./api.js";

const RETRY_MS = 2000;

/** `onChange` gets a refusal, if there was one: its `message`, and the `ids` that it is about. */
export function outbox(storageKey, onChange) {
  const waiting = JSON.parse(sessionStorage.getItem(storageKey) ?? "[]");
  const save = () => sessionStorage.setItem(storageKey, JSON.stringify(waiting));
  let isSending = false;
  let isStuck = false;

  async function send() {
    if (isSending) return;
    isSending = true;
    while (waiting.length) {
      const { path, json } = waiting[0];
      const ids = json.ids ?? json.items.map((item) => item.id);
      let refusal;
      try {
        const reply = await call("POST", path, { json });
        const errors = reply.results?.map((result) => result.error) ?? [];
        if (errors.some(Boolean)) refusal = { message: errors.find(Boolean).message, ids: ids.filter((_, place) => errors[place]) };
      } catch (error) {
        isStuck = [0, 401, 429].includes(error.status) || error.status >= 500;
        if (isStuck) {
          onChange();
          await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
          continue;
        }
        refusal = { message: error.message, ids };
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
