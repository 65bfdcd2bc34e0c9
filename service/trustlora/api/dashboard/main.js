// Picks the page from the address, and keeps it fresh.

import { Refusal, call, caller, hasKey, useKey } from "./api.js";
import { ask } from "./changes.js";
import { byId, show } from "./dom.js";
import { plural } from "./format.js";
import { modelsPage } from "./models.js";
import { overviewPage } from "./overview.js";
import { reviewPage } from "./review.js";
import { tenantPage } from "./tenant.js";

const REFRESH_MS = 2000;
const WEAK_KEY = "That key cannot use these pages. Use a reviewer's key, a tenant's full key, or the admin key.";
const review = reviewPage(refresh);
/** Each page, with the addresses that show it. The last takes all others. */
const ROUTES = [
  [/^#\/tenants\/(\w[\w.-]*)$/, tenantPage(refresh)],
  [/^#\/review\/(\w[\w.-]*)$/, review],
  [/^#\/models(?:\/(\w[\w.-]*)(?:\/(\d+)\/(\w[\w.-]*))?)?$/, modelsPage(refresh)],
  [/^/, overviewPage],
];
let page, data, timer, hasMoved;
let latest = 0;

function reveal(section) {
  for (const each of [byId("loading"), byId("sign-in"), ...ROUTES.map(([, own]) => own.section)]) each.hidden = each !== section;
}

function redraw() {
  if (data && !page.section.hidden) page.render(data);
}

async function introduce() {
  if (caller.role) return;
  const who = await call("GET", "whoami").catch((error) => (error.status === 403 ? {} : Promise.reject(error)));
  if (who.role === "review") return void Object.assign(caller, who);
  if (!["admin", "tenant"].includes(who.role)) throw new Refusal(401, WEAK_KEY);
  const model = await call("GET", "model");
  Object.assign(caller, who);
  byId("pages").hidden = who.role !== "admin";
  show(byId("model"), `${model.backbone}, ${plural(model.labels.length, "label")}, on ${model.device.toUpperCase()}`);
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  let loaded, failure;
  try {
    await introduce();
    const queue = `#/review/${caller.tenant}`;
    if (caller.role === "review" && location.hash !== queue) return location.replace(queue);
    loaded = await page.load(byId("span").value);
  } catch (error) {
    failure = error;
  }
  if (turn !== latest) return;
  byId("trouble").hidden = !failure || failure.status === 401;
  byId("sign-out").hidden = !hasKey() || failure?.status === 401;
  if (failure?.status === 401) {
    reveal(byId("sign-in"));
    show(byId("key-outcome"), hasKey() && (failure.message === WEAK_KEY ? WEAK_KEY : "That key is wrong or revoked."));
    return byId("key").focus();
  }
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
  if (failure) {
    if ([403, 404].includes(failure.status)) data = undefined;
    if (!data) reveal(null);
    return show(byId("trouble"), failure.message, data ? " The figures below are out of date." : null);
  }
  data = loaded;
  reveal(page.section);
  redraw();
  if (hasMoved) page.section.querySelector("h1").focus();
  hasMoved = false;
}

function navigate() {
  const [pattern, next] = ROUTES.find(([own]) => own.test(location.hash));
  const [, name, ...more] = location.hash.match(pattern);
  [page, data] = [next, undefined];
  reveal(byId("loading"));
  page.open?.(name, ...more);
  document.title = name ? `${name} · trustlora` : "trustlora";
  refresh();
}

/** A select whose choice outlasts the visit. The address can set it too, as ?span=24h. */
function remember(id, apply) {
  const select = byId(id);
  select.value = new URLSearchParams(location.search).get(id) ?? localStorage.getItem(id);
  if (select.selectedIndex < 0) select.selectedIndex = 0;
  select.addEventListener("change", () => {
    localStorage.setItem(id, select.value);
    apply();
  });
}

function applyTheme() {
  document.documentElement.style.colorScheme = byId("theme").value;
  redraw();
}

remember("span", refresh);
remember("theme", applyTheme);
applyTheme();
byId("filter").addEventListener("input", refresh);
byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  byId("key").value = "";
  hasMoved = true;
  refresh();
});
byId("sign-out").addEventListener("click", async () => {
  const unsaved = review.countUnsaved();
  if (unsaved && !(await ask("Forget the key?", `${plural(unsaved, "decision")} not saved yet would be lost.`, null, "Forget it", "bad"))) return;
  sessionStorage.clear();
  location.reload();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
addEventListener("resize", redraw);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("hashchange", () => {
  hasMoved = true;
  navigate();
});
navigate();
