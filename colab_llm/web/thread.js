// The open conversation: sending, stopping, retrying and editing.

import { fill } from "./answer.js";
import * as chats from "./chats.js";
import * as composer from "./composer.js";
import { $ } from "./dom.js";
import { answerView, questionView } from "./messages.js";
import * as status from "./status.js";
import { toast } from "./toast.js";
import * as versions from "./versions.js";

const SAVE_EVERY_MS = 2000;

export const events = new EventTarget(); // "change", when the list of chats may look different
export let chat = chats.blank();
let views = new Map(); // of the open chat's messages
let follows = true; // whether the view stays at the end as it grows
let replaced = null; // `{target, index, place}` of the version that Undo goes back to

export function start() {
  composer.start((question) => {
    if (chats.answering.has(chat)) return false;
    ask(chat.messages.length, question);
    return true;
  });
  for (const idea of $("ideas").children)
    idea.onclick = () => ask(0, { role: "user", content: idea.textContent });
  $("stop").onclick = () => stop(chat);
  addEventListener("keydown", ({ key, target, isComposing }) => {
    if (key === "Escape" && !isComposing && !target.closest("dialog, .editor, input")) stop(chat);
  });
  addEventListener("pagehide", () => chats.answering.forEach((_, each) => chats.save(each)));
  status.events.addEventListener("change", showContext);
  followTheEnd();
}

export function open(other) {
  chat = other;
  follows = true;
  draw();
}

/** Ends the chat's answer, if one is under way, and stores it as it stands. */
export function stop(target) {
  chats.answering.get(target)?.abort();
  if (chats.answering.delete(target)) change(target, target.messages);
}

/** Starts a new version at `index`, with a `question`, if there is one, and a new answer. */
async function ask(index, question) {
  const target = chat;
  stop(target);
  const before = target.messages;
  const answer = { role: "assistant", content: "", reasoning: "" };
  const messages = versions.branch(before, index, question ? [question, answer] : [answer]);
  offerUndo(target, index, before, messages[index]);

  const control = new AbortController();
  chats.answering.set(target, control);
  follows = true;
  change(target, messages);
  if (matchMedia("(pointer: fine)").matches) $("prompt").focus();

  const saving = setInterval(() => chats.save(target), SAVE_EVERY_MS);
  control.signal.addEventListener("abort", () => clearInterval(saving));
  await fill(
    answer,
    messages.slice(0, -1),
    before.slice(0, index + 1).findLast((message) => message.used),
    control.signal,
    throttled((note) => grow(answer, note)),
  );
  if (control.signal.aborted) return;
  stop(target);
  $("announcer").textContent = answer.error ?? answer.content;
}

/** After several tries at one message, Undo goes back to before the first. */
function offerUndo(target, index, before, { others, role }) {
  if (!others) return forgetUndo();
  if (replaced?.target !== target || replaced.index !== index) {
    replaced = { target, index, place: Math.min(before[index].place ?? 0, others.length - 1) };
  }
  const { place } = replaced;
  const later = others[place].slice(1).filter((message) => message.role === "user").length;
  const turns = later ? `, with ${later} later ${later === 1 ? "turn" : "turns"}` : "";
  const notice = `${role === "user" ? "Message" : "Answer"} replaced${turns}`;
  toast(`${notice}. The arrows under it lead back.`, () => showVersion(target, index, place));
}

function forgetUndo() {
  replaced = null;
  toast(null);
}

function showVersion(target, index, place) {
  forgetUndo();
  stop(target);
  if (!target.messages[index]?.others?.length) return; // another tab has changed the chat
  change(target, versions.choose(target.messages, index, place));
}

function titleOf([first]) {
  const text = first?.content.trim() || (first?.files?.[0]?.name ?? "");
  return [...text.slice(0, 200).split("\n")[0]].slice(0, 60).join("");
}

function change(target, messages) {
  // The title follows the first question, unless the user has given another.
  if (target.title === titleOf(target.messages)) target.title = titleOf(messages);
  chats.save(Object.assign(target, { messages, updated: Date.now() }));
  chats.sync();
  draw();
}

function grow(answer, note) {
  if (!answer.finish) views.get(answer)?.update(true, note);
}

/** Calls `draw` with the latest note, seldom enough that a long answer leaves the page responsive. */
function throttled(draw) {
  let latest;
  let timer = null;
  let cost = 0;
  return (note) => {
    latest = note;
    timer ??= setTimeout(
      () => {
        const began = performance.now();
        timer = null;
        draw(latest);
        cost = performance.now() - began;
      },
      30 + 5 * cost,
    );
  };
}

/** Views that are still good are left in place, with their folds, selections and open editors. */
export function draw() {
  const busy = chats.answering.has(chat);
  const old = views;
  views = new Map(
    chat.messages.map((message, index) => [message, old.get(message) ?? viewOf(message, index)]),
  );
  for (const [message, view] of old) if (!views.has(message)) view.node.remove();
  for (const [message, view] of views) {
    const isNew = !view.node.isConnected;
    if (isNew) $("messages").append(view.node);
    if (isNew || view.node.ariaBusy === "true")
      view.update(busy && message === chat.messages.at(-1));
  }
  if (!busy && document.activeElement === $("stop")) $("prompt").focus();
  $("welcome").hidden = chat.messages.length > 0;
  $("send").hidden = busy;
  $("stop").hidden = !busy;
  composer.show(chat);
  showContext();
  events.dispatchEvent(new Event("change"));
}

function viewOf(message, index) {
  const choose = (place) => showVersion(chat, index, place);
  if (message.role !== "user") return answerView(message, () => ask(index), choose);
  const resend = (content) => ask(index, { role: "user", content, files: message.files });
  return questionView(message, resend, choose);
}

function showContext() {
  const used = chat.messages.findLast((message) => message.used)?.used;
  const room = status.me?.context;
  $("context").textContent =
    used && room ? `${used.toLocaleString()} of ${room.toLocaleString()} tokens` : "";
}

function followTheEnd() {
  const scroller = $("scroller");
  const toEnd = () => (scroller.scrollTop = scroller.scrollHeight);
  let top = 0;
  scroller.onscroll = () => {
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 8;
    if (atEnd || scroller.scrollTop < top) follows = atEnd;
    top = scroller.scrollTop;
    $("to-end").hidden = follows;
  };
  // Unfolding or editing something further up must not pull it out of sight.
  scroller.onclick = ({ target }) => {
    if (target.closest("summary, .question button") && !chats.answering.has(chat)) follows = false;
  };
  $("to-end").onclick = toEnd;
  const observer = new ResizeObserver(() => follows && toEnd());
  for (const each of [scroller, $("messages")]) observer.observe(each);
}
