// Which model answers. With adapters beside their base, the header has a picker.

import { $, el } from "./dom.js";
import * as server from "./server.js";
import * as status from "./status.js";
import { read, write } from "./storage.js";

let listed = [];

/** `{id, sees}`, once a model has been ready. */
export const chosen = () => listed.find(({ id }) => id === $("picker").value) ?? status.loaded;

export function start() {
  status.events.addEventListener("change", list);
  $("picker").onchange = () => {
    write("model", $("picker").value);
    status.events.dispatchEvent(new Event("pick"));
  };
}

async function list() {
  if (!status.me?.model) return;
  const cards = await server.models().catch(() => listed);
  const wanted = $("picker").value || read("model");
  listed = cards.filter((card) => card.max_model_len); // an embedding model has no context
  const option = ({ id }) =>
    el("option", { value: id, selected: id === wanted }, id.split("/").findLast(Boolean));
  $("picker").replaceChildren(...listed.map(option));
  $("picker").hidden = listed.length < 2;
  status.events.dispatchEvent(new Event("pick"));
}
