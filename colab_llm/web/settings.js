// The system prompt and sampling. What is left blank is not sent, so the model's defaults apply.

import { $, el } from "./dom.js";
import * as status from "./status.js";
import { read, write } from "./storage.js";

// The request's field, its label, its limits, and a slider's end and step.
const NUMBERS = [
  ["temperature", "Temperature", { min: 0, max: 100 }, { max: 2, step: 0.05 }],
  ["top_p", "Top p", { min: 0, max: 1 }, { max: 1, step: 0.01 }],
  ["top_k", "Top k", { min: 0, max: 1e6, step: 1 }, { max: 100, step: 1 }],
  ["min_p", "Min p", { min: 0, max: 1 }, { max: 0.5, step: 0.01 }],
  [
    "repetition_penalty",
    "Repetition penalty",
    { min: 0.01, max: 100 },
    { min: 1, max: 2, step: 0.01 },
  ],
  ["max_tokens", "Longest answer, in tokens", { min: 1, max: 1e9, step: 1 }],
  ["seed", "Seed", { min: 0, max: Number.MAX_SAFE_INTEGER, step: 1 }],
];
const form = $("settings-form");
const fields = () => form.querySelectorAll("[name]");
let beforeReset = null;

export function start() {
  $("numbers").append(...NUMBERS.map(row));
  form.oninput = ({ target }) => {
    offerUndo(null);
    if (target.name) keep(target);
  };
  $("defaults").onclick = reset;
  $("open-settings").onclick = () => $("settings").showModal();
  $("settings").onmousedown = ({ target }) => {
    if (target === $("settings")) form.requestSubmit(); // on the backdrop
  };
  // Escape closes it even with a bad value, which then goes back to the last good one.
  $("settings").onclose = () => load((field) => !field.validity.valid);
  addEventListener("storage", ({ key }) => load((field) => key?.endsWith(`setting.${field.name}`)));
  status.events.addEventListener("change", showDefaults);
  load(() => true);
}

/** The button then offers the old values back, until a field is changed. */
function reset() {
  const values = beforeReset ?? [];
  offerUndo(beforeReset ? null : [...fields()].map((field) => field.value));
  fields().forEach((field, index) => keep(Object.assign(field, { value: values[index] ?? "" })));
}

function offerUndo(values) {
  beforeReset = values;
  $("defaults").textContent = values ? "Undo reset" : "Reset";
}

function row([name, label, limits, slider]) {
  const field = el("input", { id: name, name, type: "number", step: "any", ...limits });
  const oninput = ({ target }) => keep(Object.assign(field, { value: target.value }));
  const range = { id: `${name}-slider`, type: "range", "aria-label": `${label} slider`, oninput };
  return el(
    "div",
    { class: "setting" },
    el("label", { for: name }, label),
    field,
    slider && el("input", { min: 0, ...range, ...slider }),
  );
}

function keep(field) {
  if (field.validity.valid) write(`setting.${field.name}`, field.value || null);
  showDefaults();
}

function load(wanted) {
  for (const field of fields())
    if (wanted(field)) field.value = read(`setting.${field.name}`) ?? "";
  showDefaults();
}

function showDefaults() {
  for (const [name, , , slider] of NUMBERS) {
    const usual = status.me?.sampling?.[name];
    $(name).placeholder = usual ?? "auto";
    if (!slider) continue;
    $(`${name}-slider`).value = $(name).value || (usual ?? 0);
    $(`${name}-slider`).classList.toggle("unset", !$(name).value);
  }
  $("open-settings").classList.toggle(
    "changed",
    [...fields()].some((field) => field.value),
  );
}

/** The body of a chat completion that follows `history`. */
export function request(history) {
  const { system, thinking } = form.elements;
  const instructions = system.value.trim()
    ? [{ role: "system", content: system.value.trim() }]
    : [];
  const body = { messages: [...instructions, ...history] };
  for (const [name] of NUMBERS) if ($(name).value) body[name] = $(name).valueAsNumber;
  if (thinking.value) body.chat_template_kwargs = { enable_thinking: thinking.value === "on" };
  return body;
}
