// The list of conversations, with rename, delete, export and import.

import * as chats from "./chats.js";
import * as composer from "./composer.js";
import { $, download, el, iconButton } from "./dom.js";
import * as files from "./files.js";
import { parse, write } from "./storage.js";
import * as thread from "./thread.js";
import { deleted, toast } from "./toast.js";

let drawn;
const hasUnsaved = () => chats.unsaved.size + files.unsaved.size > 0;

export function start() {
  $("new-chat").onclick = () => open(chats.blank());
  $("menu").onclick = () => unfold(true);
  $("scrim").onclick = () => unfold(false);
  addEventListener("keydown", closeOnEscape, { capture: true });
  $("export").onclick = $("rescue").onclick = async () =>
    download("colab_llm-chats.json", "application/json", await chats.toJson());
  $("delete-all").onclick = () => remove(chats.all(), "Deleted all chats");
  $("forget").addEventListener("click", () => unfold(false));
  $("import").onclick = () => $("file").click();
  $("file").onchange = importFile;
  thread.events.addEventListener("change", draw);
  addEventListener("storage", sync);
  addEventListener("beforeunload", (event) => hasUnsaved() && event.preventDefault());
  chats.sync();
  // The history entry names the open chat, so each tab gets its own back on a reload.
  thread.open(chats.all().find(({ id }) => id === history.state) ?? chats.blank());
}

function sync() {
  chats.sync();
  thread.draw();
}

/** On a narrow screen the list is a drawer over the page. */
function unfold(unfolded) {
  const was = document.body.classList.contains("unfolded");
  document.body.classList.toggle("unfolded", unfolded);
  if (unfolded !== was) $(unfolded ? "new-chat" : "menu").focus();
}

/** Escape does one thing at a time, so this one does not also stop the answer. */
function closeOnEscape(event) {
  if (event.key !== "Escape" || !$("scrim").checkVisibility() || event.target.matches("input"))
    return;
  event.stopPropagation();
  unfold(false);
}

function open(chat) {
  thread.open(chat);
  unfold(false);
  $("show-chat").click();
  if (matchMedia("(pointer: fine)").matches) $("prompt").focus();
}

function draw() {
  if (history.state !== thread.chat.id) history.replaceState(thread.chat.id, "");
  document.title = thread.chat.title || "colab_llm";
  $("full").hidden = !hasUnsaved();
  const all = chats.all();
  $("export").disabled = $("chats-stay").hidden = !all.length;
  // Drawing the same list again would take the keyboard's focus out of it.
  const look = JSON.stringify([thread.chat.id, all.map(({ id, title }) => [id, title])]);
  if (look !== drawn) $("chats").replaceChildren(...all.map(item));
  drawn = look;
}

function item(chat) {
  const save = () => {
    const name = chat.title.replace(/[^\p{L}\p{N}]+/gu, " ").trim() || "chat";
    download(`${name}.md`, "text/markdown", chats.toMarkdown(chat));
  };
  return el(
    "li",
    { "aria-current": chat === thread.chat && "true" },
    el("button", { class: "title", dir: "auto", onclick: () => open(chat) }, chat.title),
    iconButton("edit", `Rename: ${chat.title}`, (event) =>
      rename(chat, event.target.closest("li")),
    ),
    iconButton("download", `Export as Markdown: ${chat.title}`, save),
    iconButton("delete", `Delete: ${chat.title}`, () => remove([chat], `Deleted “${chat.title}”`)),
  );
}

function rename(chat, row) {
  const field = el("input", {
    value: chat.title,
    maxlength: 60,
    dir: "auto",
    "aria-label": "Title",
  });
  field.onkeydown = ({ key, isComposing }) => {
    if (key === "Escape") field.value = "";
    if (["Enter", "Escape"].includes(key) && !isComposing) field.blur();
  };
  field.onblur = () => {
    field.onblur = null;
    if (field.value.trim()) chats.save(Object.assign(chat, { title: field.value.trim() }));
    row.replaceWith(item(chat));
    draw();
  };
  row.replaceChildren(field);
  field.select();
}

/** They leave the browser's storage at once, with their drafts and files. Undo holds a copy. */
function remove(doomed, notice) {
  const drafts = doomed.map(composer.take);
  for (const chat of doomed) {
    thread.stop(chat);
    chats.remove(chat);
  }
  const inUse = new Set(chats.allFileIds());
  const messages = [...doomed.flatMap((chat) => chat.messages), ...drafts.map(parse)];
  const taken = files.take(chats.fileIds(messages.filter(Boolean)).filter((id) => !inUse.has(id)));
  thread.open(doomed.includes(thread.chat) ? chats.blank() : thread.chat);
  deleted(notice, async () => {
    doomed.forEach((chat, index) => {
      chats.save(chat);
      write(composer.entryOf(chat), drafts[index]);
    });
    await files.putAll(await taken);
    open(doomed[0]);
  });
  $("undo").focus();
}

async function importFile() {
  const [file] = $("file").files;
  try {
    const added = await chats.fromJson(await file.text());
    const count = `${added.length} ${added.length === 1 ? "chat" : "chats"}`;
    if (!added.length) toast("Those chats are all here");
    else if (!hasUnsaved()) toast(`Imported ${count}`);
    else
      toast(`Storage is full: opened ${count} in this tab, but not all is stored. Keep the file.`);
  } catch (error) {
    toast(error.message);
  }
  $("file").value = "";
  draw();
}
