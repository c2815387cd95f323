// The notice under the header, with Undo where something was taken away.

import { $ } from "./dom.js";

let passing = null; // the latest notice, for a while
let timer;
const deletions = []; // each waits for its Undo until the notice is closed, the latest on top

export function start() {
  $("undo").onclick = () => {
    const { undo } = passing ?? deletions.pop();
    toast(null);
    undo();
  };
  $("close-toast").onclick = () => {
    if (!passing) deletions.length = 0;
    toast(null);
  };
}

/** null takes the message down. */
export function toast(text, undo) {
  clearTimeout(timer);
  passing = text && { text, undo };
  if (text) timer = setTimeout(toast, 10_000, null);
  const shown = passing ?? deletions.at(-1);
  const more = !passing && deletions.length > 1 ? `, and ${deletions.length - 1} more` : "";
  $("toast").hidden = !shown;
  $("toast-text").textContent = shown ? shown.text + more : "";
  $("undo").hidden = !shown?.undo;
}

/** For what only `undo` can bring back. No later notice takes its place. */
export function deleted(text, undo) {
  deletions.push({ text, undo });
  toast(null);
}
