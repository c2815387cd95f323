// The Connect tab: this server's address and a key, filled in for the usual clients.

import { codeBlock } from "./code.js";
import { $, copyButton, el } from "./dom.js";
import * as models from "./models.js";
import * as server from "./server.js";
import * as status from "./status.js";

const quoted = JSON.stringify; // a string literal in Python, JavaScript and YAML alike
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// By name: the language, what to do with it, and the snippet.
const CLIENTS = {
  curl: [
    "sh",
    "In a terminal",
    (url, key, model) => `curl ${shellQuoted(`${url}/v1/chat/completions`)} \\
  -H ${shellQuoted(`Authorization: Bearer ${key}`)} \\
  -H 'Content-Type: application/json' \\
  -d ${shellQuoted(`{"model": ${quoted(model)}, "messages": [{"role": "user", "content": "Hello!"}]}`)}`,
  ],

  Python: [
    "python",
    "pip install openai",
    (url, key, model) => `from openai import OpenAI

client = OpenAI(
    base_url=${quoted(`${url}/v1`)},
    api_key=${quoted(key)},
)
stream = client.chat.completions.create(
    model=${quoted(model)},
    messages=[{"role": "user", "content": "Hello!"}],
    stream=True,
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)`,
  ],

  JavaScript: [
    "js",
    "npm install openai",
    (url, key, model) => `import OpenAI from "openai";

const client = new OpenAI({
  baseURL: ${quoted(`${url}/v1`)},
  apiKey: ${quoted(key)},
});
const stream = await client.chat.completions.create({
  model: ${quoted(model)},
  messages: [{ role: "user", content: "Hello!" }],
  stream: true,
});
for await (const chunk of stream) {
  process.stdout.write(chunk.choices[0].delta.content ?? "");
}`,
  ],

  Anthropic: [
    "python",
    "pip install anthropic",
    (url, key, model) => `from anthropic import Anthropic

client = Anthropic(
    base_url=${quoted(url)},
    api_key=${quoted(key)},
)
with client.messages.stream(
    model=${quoted(model)},
    messages=[{"role": "user", "content": "Hello!"}],
    max_tokens=512,
) as stream:
    for text in stream.text_stream:
        print(text, end="", flush=True)`,
  ],

  Continue: [
    "yaml",
    "~/.continue/config.yaml",
    (url, key, model, context) => `name: colab_llm
version: 1.0.0
schema: v1
models:
  - name: ${quoted(model)}
    provider: openai
    model: ${quoted(model)}
    apiBase: ${quoted(`${url}/v1`)}
    apiKey: ${quoted(key)}
    roles: [chat, edit, apply]${
      context
        ? `
    defaultCompletionOptions:
      contextLength: ${context}
      maxTokens: ${Math.min(4096, Math.floor(context / 4))}`
        : ""
    }`,
  ],
};

export function start() {
  const choice = (name, index) => {
    const radio = { type: "radio", name: "client", value: name, checked: !index, onchange: show };
    return el("label", {}, el("input", radio), name);
  };
  $("clients").append(...Object.keys(CLIENTS).map(choice));
  for (const type of ["change", "pick"]) status.events.addEventListener(type, show);
}

function show() {
  $("facts").replaceChildren();
  $("snippet").replaceChildren();
  if (!status.me) return;
  const { owner, guest_key, context } = status.me;
  // Snippets get passed around, so the owner's key is never in one.
  const key = owner ? guest_key : server.key;
  const model = models.chosen()?.id ?? "default";
  const facts = { "Base URL": `${server.baseUrl}/v1`, "API key": key, Model: model };
  const row = ([name, value]) => [
    el("dt", {}, name),
    el(
      "dd",
      {},
      el("code", {}, value),
      copyButton(`Copy ${name}`, () => value),
    ),
  ];
  $("facts").append(...Object.entries(facts).flatMap(row));
  $("owner-note").hidden = !owner;
  const [language, title, snippet] = CLIENTS[$("clients").querySelector(":checked").value];
  $("snippet").append(codeBlock(snippet(server.baseUrl, key, model, context), language, title));
}
