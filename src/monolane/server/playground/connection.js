// Which model the server has, whether it still answers, and its key.

import { fetchModel, useKey } from "./api.js";
import { byId, showText, sleep } from "./dom.js";
import { keep, recall } from "./storage.js";

const CHECK_EVERY_MS = 5000;

let model = null;
let locked = false; // checks stop while the key is wrong, since the server logs each refusal
let checks = 0;

/** Asks the server, and shows the result. It gives the model's card, or null. */
export async function connect() {
  const check = ++checks;
  const [card, error] = await fetchModel().then((card) => [card, null], (error) => [null, error]);
  if (check === checks) show(card, error); // an older check may end later
  return card;
}

/** The card from the last check, unless that failed. */
export async function currentModel() {
  return model ?? connect();
}

function show(card, error) {
  const [regained, wasLocked] = [card && !model, locked];
  model = card;
  locked = error?.status === 401 || (locked && !card);
  showText(byId("outage"), error?.message);
  byId("unlock").hidden = !locked;
  if (error?.status === 401) byId("key").focus();
  else if (wasLocked && card) byId("prompt").focus();

  showText(byId("model"), card ? card.id.split("/").findLast(Boolean) + facts(card) : "Not connected");
  byId("model").title = card ? card.id + facts(card) : "";
  if (regained) document.dispatchEvent(new Event("connected"));
}

function facts({ monolane, max_model_len }) {
  return ` · ${monolane.backend} on ${monolane.device} · ${max_model_len.toLocaleString("en")}-token context`;
}

async function checkIfSeen() {
  if (!locked && !document.hidden) await connect();
}

byId("unlock").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = byId("key").value;
  useKey(key);
  if (await connect()) keep("key", key);
});
document.addEventListener("visibilitychange", checkIfSeen);

useKey(recall("key", ""));
(async () => {
  await connect();
  for (;;) {
    await sleep(CHECK_EVERY_MS);
    await checkIfSeen();
  }
})();
