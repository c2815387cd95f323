// The conversations, each in an entry of its own, so that two tabs never write over each other.
// docs/page.md describes the format.

import * as files from "./files.js";
import { names, newId, parse, read, write } from "./storage.js";
import { everyMessage } from "./versions.js";

const FORMAT = { format: "colab_llm.chats", version: 1 };
const known = new Map(); // each chat, and its entry as this tab last read or wrote it
const entryOf = (chat) => `chat.${chat.id}`;

export const unsaved = new Set(); // chats that storage had no room for
export const answering = new Map(); // chats that this tab is writing to, and how to stop each

export const all = () => [...known.keys()].sort((a, b) => b.updated - a.updated);
export const blank = () => ({ id: newId(), title: "", updated: 0, messages: [] });

export const fileIds = (messages) =>
  everyMessage(messages).flatMap((message) => (message.files ?? []).map(({ id }) => id));
export const allFileIds = () => all().flatMap((chat) => fileIds(chat.messages));

/** Takes in what other tabs have stored, but for chats that have changes of this tab's. */
export function sync() {
  const entries = new Set(names().filter((name) => name.startsWith("chat.")));
  for (const [chat, seen] of known) {
    entries.delete(entryOf(chat));
    const text = read(entryOf(chat));
    if (text === seen || unsaved.has(chat) || answering.has(chat)) continue;
    const stored = parse(text);
    if (isChat(stored)) known.set(Object.assign(chat, stored), text);
    else known.delete(chat);
  }
  for (const name of entries) {
    const text = read(name);
    const chat = parse(text);
    if (isChat(chat) && entryOf(chat) === name) known.set(chat, text);
  }
}

/** If another tab has changed this chat meanwhile, both versions are kept. */
export function save(chat) {
  const stored = read(entryOf(chat));
  if (stored !== null && stored !== known.get(chat)) {
    Object.assign(chat, { id: newId(), title: `${chat.title} (copy)` });
  }
  const text = JSON.stringify(chat);
  if (write(entryOf(chat), text)) unsaved.delete(chat);
  else unsaved.add(chat);
  known.set(chat, read(entryOf(chat)));
}

export function remove(chat) {
  write(entryOf(chat), null);
  known.delete(chat);
  unsaved.delete(chat);
  for (const other of [...unsaved]) save(other); // there may be room now
}

export const toJson = async () =>
  JSON.stringify({ ...FORMAT, chats: all(), files: await files.getAll(allFileIds()) }, null, 1);

export function toMarkdown({ title, messages }) {
  const speaker = ({ role, model }) => (role === "user" ? "You" : (model ?? "Assistant"));
  const attached = ({ files = [] }) => files.map(({ name }) => `Attached: ${name}\n\n`).join("");
  const turns = messages.map((each) => `## ${speaker(each)}\n\n${attached(each)}${each.content}\n`);
  return [`# ${title}\n`, ...turns].join("\n");
}

/** Adds an export's chats, and returns the new ones. None that is here is replaced. */
export async function fromJson(text) {
  const file = parse(text);
  if (file?.format === FORMAT.format && file.version > FORMAT.version) {
    throw new Error("That file is from a newer colab_llm. Update the server to import it.");
  }
  if (file?.format !== FORMAT.format || !Array.isArray(file.chats) || !file.chats.every(isChat)) {
    throw new Error("That file cannot be read. Choose one that Export all wrote.");
  }
  const here = new Set(all().map((chat) => JSON.stringify(chat.messages)));
  const fresh = file.chats.filter((chat) => !here.has(JSON.stringify(chat.messages)));
  const contents = { ...file.files };
  for (const id of allFileIds()) if (await files.get(id)) delete contents[id];
  await files.putAll(contents);
  const added = fresh.map((chat) => ({ ...chat, id: newId() }));
  added.forEach(save);
  return added;
}

const isListOf = (isItem) => (list) => Array.isArray(list) && list.every(isItem);
const isText = (text) => typeof text === "string";
const isFile = (file) => [file?.id, file?.name].every(isText);
const isVersion = (messages) => isListOf(isMessage)(messages) && messages.length > 0;
const isMessage = (message) =>
  ["user", "assistant"].includes(message?.role) &&
  [message.content, message.reasoning ?? ""].every(isText) &&
  isListOf(isFile)(message.files ?? []) &&
  isListOf(isVersion)(message.others ?? []);

function isChat(chat) {
  return (
    [chat?.id, chat?.title].every(isText) &&
    Number.isFinite(chat.updated) &&
    isListOf(isMessage)(chat.messages)
  );
}
