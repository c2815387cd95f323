// The box to write in. Each chat has a draft of its own, with its attachments, which is stored.

import { attach, chip } from "./attachments.js";
import { $, el } from "./dom.js";
import * as files from "./files.js";
import { actAsPrompt } from "./messages.js";
import { parse, read, write } from "./storage.js";

const MOST_FILES = 8;
const drafts = new Map(); // by entry
let draft;
let fit;

/** `send(message)` says whether it took the message. */
export function start(send) {
  fit = actAsPrompt($("prompt"));
  $("composer").onsubmit = (event) => {
    event.preventDefault();
    const { content, files } = draft;
    if ($("send").disabled) return;
    const sent = draft;
    if (!send({ role: "user", content, ...(files.length && { files }) })) return;
    change(sent, { content: "", files: [], faults: [] });
  };
  $("prompt").oninput = () => {
    store(Object.assign(draft, { content: $("prompt").value }));
    drawButton();
  };
  $("attach").onclick = () => $("attachment").click();
  $("attachment").onchange = ({ target }) => {
    add([...target.files]);
    target.value = "";
  };
  addEventListener("paste", (event) => {
    // Office programs copy a picture of the text along with it.
    const { types, files } = event.clipboardData;
    if (!files.length || ["text/plain", "text/html"].every((type) => types.includes(type))) return;
    event.preventDefault();
    add([...files]);
  });
  for (const type of ["dragover", "drop"]) {
    addEventListener(type, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // or the browser would leave the page for the file
      if (type === "drop") add([...event.dataTransfer.files]);
    });
  }
}

export const entryOf = (chat) => `draft.${chat.messages.length ? chat.id : "new"}`;

export function show(chat) {
  const entry = entryOf(chat);
  if (draft?.entry === entry) return;
  const empty = { content: "", files: [], reading: [], faults: [] };
  if (!drafts.has(entry)) drafts.set(entry, { ...empty, ...parse(read(entry)), entry });
  draft = drafts.get(entry);
  draw();
}

/** Removes the stored draft of a chat, and returns it. */
export function take(chat) {
  const stored = read(entryOf(chat));
  write(entryOf(chat), null);
  return stored;
}

async function add(picked) {
  const target = draft; // the user may open another chat meanwhile
  $("show-chat").click();
  change(target, { faults: [], reading: [...target.reading, ...picked] });
  for (const file of picked) {
    try {
      if (target.files.length >= MOST_FILES)
        throw new Error(`A message takes ${MOST_FILES} files.`);
      const attached = await attach(file);
      target.files = [...target.files, attached];
    } catch (error) {
      target.faults.push(`${file.name} was not attached. ${error.message}`);
    }
    change(target, { reading: target.reading.filter((each) => each !== file) });
  }
}

function remove(file) {
  change(draft, { files: draft.files.filter((each) => each !== file) });
  files.take([file.id]);
}

function change(target, fields) {
  store(Object.assign(target, fields));
  if (target === draft) draw();
}

function store({ entry, content, files }) {
  write(entry, content || files.length ? JSON.stringify({ content, files }) : null);
}

function draw() {
  if ($("prompt").value !== draft.content) $("prompt").value = draft.content;
  fit();
  $("attached").replaceChildren(
    ...draft.files.map((file) => chip(file, () => remove(file))),
    ...draft.reading.map(({ name }) => el("li", { class: "chip waiting" }, `Reading ${name}`)),
  );
  $("not-attached").hidden = !draft.faults.length;
  $("not-attached").textContent = draft.faults.join("\n");
  drawButton();
}

function drawButton() {
  $("send").disabled = draft.reading.length > 0 || !(draft.content.trim() || draft.files.length);
}
