// The key, and every call to the server. The key travels in a header and nowhere else.

import { parse, read, write } from "./storage.js";

const UNREACHABLE = "The server cannot be reached. It may have stopped, or its link has changed.";
const NOT_LET_IN = "The key was not accepted.";
const CUT_OFF = "The connection broke before the answer ended.";

export const baseUrl = new URL(".", location.href).href.replace(/\/$/, "");
export let key = read("key");
let isNew = false; // given in this tab, and not yet stored. Another tab may forget a stored one

/** Takes a key or a whole link, as pasted. null forgets the key. */
export function setKey(text) {
  const inLink = /[#&]key=([^&\s]*)/.exec(text)?.[1];
  const decode = (_, hex) => String.fromCharCode(parseInt(hex, 16));
  key = (inLink?.replace(/%([0-9a-f]{2})/gi, decode) ?? text?.trim()) || null;
  isNew = Boolean(key);
  if (!key) write("key", null);
}

/** `status` is 0 if the server gave no answer of its own. */
class Failure extends Error {
  constructor(message, status = 0, code = null) {
    super(message);
    this.status = status;
    this.isTooLong = status === 413 || code === "context_length_exceeded";
  }
}

async function call(path, options = {}) {
  if (!/^[!-~]+$/.test(key ?? "")) throw new Failure(NOT_LET_IN, 401);
  const response = await send(path, options, { Authorization: `Bearer ${key}` });
  if (response.ok) return response;
  const { message, code } = (await response.json().catch(() => null))?.error ?? {};
  // After many wrong keys, the server answers another with a 429.
  if (response.status === 401 || (response.status === 429 && message?.includes("key is wrong"))) {
    throw new Failure(NOT_LET_IN, 401);
  }
  throw message ? new Failure(message, response.status, code) : new Failure(UNREACHABLE);
}

function send(path, options, headers = {}) {
  const usual = { "Content-Type": "application/json", "ngrok-skip-browser-warning": "1" };
  const signal = AbortSignal.timeout(15_000);
  return fetch(`${baseUrl}/${path}`, {
    signal,
    ...options,
    headers: { ...usual, ...headers },
  }).catch(() => Promise.reject(new Failure(UNREACHABLE)));
}

/** `{stage, progress}`. */
export async function health() {
  const status = await (await send("health")).json().catch(() => null);
  if (!status?.stage) throw new Failure(UNREACHABLE); // a tunnel's own error page
  return status;
}

/** `{name, owner, model, context, sees, queue_place}`. A key is stored once it is let in. */
export async function me() {
  const tried = key;
  const answer = await (await call("me")).json();
  if (isNew && tried === key) isNew = !write("key", key);
  return answer;
}

export const models = async () => (await (await call("v1/models")).json()).data;

export async function mathml(formulas) {
  const body = JSON.stringify({ formulas: formulas.map((latex) => latex.toWellFormed()) });
  return (await call("page/maths", { method: "POST", body })).json();
}

export async function pdfText(file) {
  const options = { method: "POST", body: file, signal: AbortSignal.timeout(120_000) };
  return (await (await call("page/pdf", options)).json()).text;
}

/** The chunks of a chat completion. It is a POST, as a quick tunnel holds back a GET's stream. */
export async function* complete(request, signal) {
  const fields = { ...request, stream: true, stream_options: { include_usage: true } };
  const whole = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
  const body = JSON.stringify(fields, whole);
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let unfinished = ""; ;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure(CUT_OFF);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = parse(line.slice(6));
      if (!chunk || chunk.error) throw new Failure(chunk?.error.message ?? CUT_OFF, 500);
      yield chunk;
    }
  }
}
