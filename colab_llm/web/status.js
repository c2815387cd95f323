// Watches the server and the key, and shows the model, its loading, or the form that asks for a key.

import { $ } from "./dom.js";
import * as server from "./server.js";
import { PREFIX } from "./storage.js";

const NO_KEY = "This page needs a key. Open the link that you were sent, or paste it here.";
const BAD_KEY = "That key is wrong, or has been revoked. Ask the server's owner for a new link.";
// Seldom, when all is well: ngrok's free plan counts requests.
const PAUSES = { ready: 30_000, loading: 1000, offline: 5000 };

export const events = new EventTarget(); // "change" of `me`, and "pick" of a model
export let me = null;
export let loaded = null; // `{id, sees}` of the latest model that was ready
let refused = false;
let timer;
let latest = 0;

export function start() {
  $("key-form").onsubmit = (event) => {
    event.preventDefault();
    useKey($("key").value);
    $("key").value = "";
  };
  $("forget").onclick = () => useKey(null);
  addEventListener("storage", ({ key, newValue }) => {
    if (key === PREFIX + "key" && !(newValue && server.key)) useKey(newValue); // in another tab
  });
  const useLink = () => {
    if (!/[#&]key=/.test(location.hash)) return refresh();
    useKey(location.hash);
    history.replaceState(history.state, "", location.pathname);
  };
  addEventListener("hashchange", useLink);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  useLink();
}

function useKey(text) {
  server.setKey(text);
  refused = false;
  refresh();
}

export async function refresh() {
  const turn = ++latest;
  clearTimeout(timer);
  // A refused key is not tried again: the server limits failed tries.
  const calls = [server.health(), server.key && !refused ? server.me() : null];
  const [health, who] = await Promise.allSettled(calls);
  if (turn !== latest) return;
  refused ||= who.reason?.status === 401;
  const state = !health.value ? "offline" : health.value.stage === "ready" ? "ready" : "loading";
  const before = JSON.stringify(me);
  me = refused || !server.key ? null : (who.value ?? me);
  if (me?.model) loaded = { id: me.model, sees: me.sees };
  showServer(state, health);
  showKey();
  if (JSON.stringify(me) !== before) events.dispatchEvent(new Event("change"));
  if (!document.hidden) timer = setTimeout(refresh, who.reason && !refused ? 5000 : PAUSES[state]);
}

function showServer(state, { value, reason }) {
  $("model").dataset.state = state;
  $("model-name").textContent = me?.model?.split("/").findLast(Boolean) ?? "colab_llm";
  $("model").title = me?.model ?? "";
  $("offline").hidden = state !== "offline";
  $("offline").textContent = reason?.message ?? "";
  $("loading").hidden = state !== "loading";
  if (state !== "loading") return;
  const known = typeof value.progress === "number";
  $("stage").textContent = `The model is ${value.stage}`;
  $("percent").textContent = known ? `${Math.floor(value.progress * 100)}%` : "";
  if (known) $("progress").value = value.progress;
  else $("progress").removeAttribute("value");
}

function showKey() {
  const asks = refused || !server.key;
  const changed = $("gate").hidden === asks;
  $("gate").hidden = !asks;
  $("views").hidden = $("account").hidden = asks;
  $("key-reason").textContent = refused ? BAD_KEY : NO_KEY;
  $("key-reason").classList.toggle("error", refused);
  $("name").textContent = me?.name ?? "";
  if (changed) $(asks ? "key" : "prompt").focus();
}
