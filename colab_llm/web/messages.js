// How one message looks. Each view has its `node`, and `update` brings that up to date.

import { chip } from "./attachments.js";
import { copyButton, el, icon, iconButton, patch } from "./dom.js";
import { markdown } from "./markdown.js";

const ENDINGS = { length: "Reached the length limit", stopped: "Stopped", undefined: "Unfinished" };

const LEFT_OUT = "The chat has outgrown the model's context, so its oldest turns were left out.";
const REFUSED = " This message will not be sent with later ones.";
const edits = new WeakMap(); // by message, an edit that was not sent

/** The arrows between a message's versions. */
function pager({ others = [], place = 0 }, choose) {
  if (!others.length) return null;
  const arrow = (name, label, to) =>
    Object.assign(
      iconButton(name, label, () => choose(to)),
      { disabled: to < 0 || to > others.length },
    );
  return el(
    "span",
    { class: "pager" },
    arrow("back", "Earlier version", place - 1),
    `${place + 1}/${others.length + 1}`,
    arrow("next", "Later version", place + 1),
  );
}

export function questionView(message, resend, choose) {
  const node = el("article", { class: "question", "aria-label": "You" });
  const editButton = iconButton("edit", "Edit", edit);

  function show() {
    const actions = el(
      "div",
      { class: "actions" },
      copyButton("Copy", () => message.content),
      editButton,
      pager(message, choose),
    );
    const attached = el(
      "ul",
      { class: "chips" },
      (message.files ?? []).map((file) => chip(file)),
    );
    const bubble = el("div", { class: "bubble", dir: "auto" }, message.content);
    node.replaceChildren(attached, bubble, actions);
  }

  function edit() {
    const box = el("textarea", { "aria-label": "Edit your message", dir: "auto" });
    box.value = edits.get(message) ?? message.content;
    box.oninput = () => edits.set(message, box.value);
    const cancel = () => {
      show();
      editButton.focus();
    };
    const onsubmit = (event) => {
      event.preventDefault();
      if (box.value.trim() || message.files) resend(box.value);
    };
    const buttons = [
      el("button", { type: "button", onclick: cancel }, "Cancel"),
      el("button", { class: "primary" }, "Send"),
    ];
    const onkeydown = ({ key }) => key === "Escape" && cancel();
    node.replaceChildren(
      el("form", { class: "editor", onsubmit, onkeydown }, box, el("div", {}, buttons)),
    );
    actAsPrompt(box);
    box.focus();
    box.selectionStart = box.value.length;
  }

  show();
  return { node, update() {} };
}

/** Enter sends, unless the keyboard is on a screen, and the box grows with its text, or by the
 * function that this returns. */
export function actAsPrompt(box) {
  const fit = () => {
    box.style.height = "auto";
    if (box.value) box.style.height = `${box.scrollHeight}px`;
  };
  box.addEventListener("input", fit);
  box.addEventListener("keydown", (event) => {
    const composing = event.isComposing || event.keyCode === 229; // Safari tells only by the code
    if (event.key !== "Enter" || event.shiftKey || composing) return;
    if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    box.form.requestSubmit();
  });
  fit();
  return fit;
}

export function answerView(message, retry, choose) {
  const label = el("span");
  const thoughts = el("div", { class: "prose" });
  const thinking = el("details", {}, el("summary", {}, label, icon("next")), thoughts);
  const text = el("div", { class: "prose text" });
  const waiting = el("p", { class: "waiting" });
  const error = el("p", { class: "notice error" });
  const leftOut = el("p", { class: "faint left-out" });
  const figures = el("span", { class: "figures" });
  const buttons = [
    copyButton("Copy answer", () => message.content),
    iconButton("retry", "Retry", retry),
    pager(message, choose),
  ];
  const actions = el("div", { class: "actions" }, buttons, figures);
  const node = el(
    "article",
    { class: "answer", "aria-label": "The model" },
    leftOut,
    thinking,
    text,
    waiting,
    error,
    actions,
  );
  let drawnThoughts = "";

  function update(growing, note = "") {
    const { content, reasoning = "" } = message;
    node.setAttribute("aria-busy", growing);
    thinking.hidden = !reasoning.trim();
    thinking.classList.toggle("active", growing && !content);
    label.textContent = growing && !content ? "Thinking" : "Thoughts";
    if (!growing || reasoning !== drawnThoughts)
      patch(thoughts, markdown(reasoning, growing && !content));
    drawnThoughts = reasoning;
    patch(text, markdown(content, growing));
    waiting.hidden = !growing || Boolean(content || reasoning);
    waiting.textContent = note;
    error.hidden = !message.error;
    error.textContent = (message.error ?? "") + (message.refused ? REFUSED : "");
    leftOut.textContent = message.from ? LEFT_OUT : "";
    figures.textContent = [!growing && ENDINGS[message.finish], ...speed(message)]
      .filter(Boolean)
      .join(" · ");
    figures.title = message.model ?? "";
  }

  return { node, update };
}

function speed({ tokens, wait, time }) {
  if (!tokens) return [];
  // The clock starts at the first token, so that one is not counted.
  const rate = ((tokens - 1) / time) * 1000;
  return [
    time > 20 && `${rate.toFixed(rate < 10 ? 1 : 0)} tokens/s`,
    `${tokens} ${tokens === 1 ? "token" : "tokens"}`,
    wait && `first in ${(wait / 1000).toFixed(2)} s`,
  ];
}
