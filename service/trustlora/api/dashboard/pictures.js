// Kept pictures as <img> elements. They need the key, so they are fetched, a few at a time.

import { call } from "./api.js";

const AT_ONCE = 3;
const MOST_CACHED = 300;
const cache = new Map();
const lanes = Array(AT_ONCE).fill(Promise.resolve());
let turn = 0;

async function fetchPicture(id, size) {
  const blob = await call("GET", `review/${encodeURIComponent(id)}/image?size=${size}`, { asFile: true });
  return URL.createObjectURL(blob);
}

/** Resolves to a local address of the picture. A failure is not remembered. */
export function pictureAddress(id, size) {
  const key = `${size} ${id}`;
  if (!cache.has(key)) {
    const lane = turn++ % AT_ONCE;
    const fetching = lanes[lane].then(() => fetchPicture(id, size));
    lanes[lane] = fetching.catch(() => cache.delete(key));
    cache.set(key, fetching);
    if (cache.size > MOST_CACHED) {
      const [[oldest, address]] = cache;
      cache.delete(oldest);
      address.then(URL.revokeObjectURL, () => {});
    }
  }
  return cache.get(key);
}

export function thumbnail(id) {
  const image = Object.assign(new Image(), { alt: "" });
  pictureAddress(id, 200).then((address) => (image.src = address), () => (image.alt = "Gone"));
  return image;
}
