// The settings' fields. Numbers are read from text, since a browser's own number field turns "0,7" into 7.

import { byId, element } from "./dom.js";
import { keep, recall } from "./storage.js";

function decimal(wanted, allows) {
  const read = (text) => {
    const value = /^[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?$/i.test(text) ? Number(text.replace(",", ".")) : NaN;
    return Number.isFinite(value) && allows(value) ? String(value) : null;
  };
  return { wanted: `a number ${wanted}`, read };
}

function whole(wanted, allows) {
  const read = (text) => (/^\d+$/.test(text) && allows(BigInt(text)) ? String(BigInt(text)) : null);
  return { wanted: `a whole number ${wanted}, in digits only`, read };
}

const PENALTY = decimal("from −2 to 2", (value) => Math.abs(value) <= 2);
const RULES = {
  temperature: decimal("of 0 or more", (value) => value >= 0),
  top_p: decimal("above 0 and up to 1", (value) => value > 0 && value <= 1),
  top_k: whole("below a billion", (value) => value < 1e9),
  min_p: decimal("from 0 to 1", (value) => value >= 0 && value <= 1),
  max_tokens: whole("from 1 to a billion", (value) => value >= 1 && value <= 1e9),
  seed: whole("below 2⁶⁴", (value) => value < 2n ** 64n),
  repetition_penalty: decimal("from 0.00001 to 100000", (value) => value >= 1e-5 && value <= 1e5),
  presence_penalty: PENALTY,
  frequency_penalty: PENALTY,
};

const form = byId("sampling");

/** The field's number as JSON text: "" if it is empty, and null if it is wrong, which the field then says. */
function check(name) {
  const field = form.elements[name];
  const text = field.value.normalize("NFKC").replace("−", "-").trim();
  const literal = text && RULES[name].read(text);
  field.ariaInvalid = String(literal === null);
  byId(`${name}-fault`).textContent = literal === null ? `Enter ${RULES[name].wanted}.` : "";
  return literal;
}

/** The numbers that are set, each as its JSON text. If one is wrong it is shown instead, and the result is null. */
export function readNumbers() {
  const numbers = Object.keys(RULES).map((name) => [name, check(name)]);
  const wrong = numbers.find(([, literal]) => literal === null);
  if (!wrong) return Object.fromEntries(numbers.filter(([, literal]) => literal));
  showSettings(true);
  form.elements[wrong[0]].focus();
  return null;
}

export function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("toggle-settings").ariaExpanded = String(shown);
}

const kept = recall("settings", {});
for (const field of form.elements) field.value = kept[field.name] ?? "";
for (const name of Object.keys(RULES)) {
  const field = form.elements[name];
  field.parentNode.after(Object.assign(element("p", "fault"), { id: `${name}-fault` }));
  field.setAttribute("aria-describedby", `${name}-fault`);
  // A fault shows once the user has left the field, and goes as soon as it is mended.
  field.addEventListener("change", () => check(name));
  field.addEventListener("input", () => field.ariaInvalid === "true" && check(name));
  check(name);
}
form.addEventListener("input", () => keep("settings", Object.fromEntries(new FormData(form))));
byId("toggle-settings").addEventListener("click", () => showSettings(byId("settings").hidden));
