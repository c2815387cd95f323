// Which of a chat's messages the model is sent. When they outgrow its context, the oldest turns are
// left out, many at a time, so that the server's cached prefix holds for the turns that follow.

import { contentOf } from "./attachments.js";

const CHARACTERS_PER_TOKEN = 3; // on the low side
const CHARACTERS_PER_IMAGE = 3000;
const MOST_IMAGES = 32; // that the server takes in one request

/** Each turn's `index` in the chat, its messages as sent, and their size. Not a refused one. */
export async function turnsOf(history) {
  const turns = [];
  for (const [index, message] of history.entries()) {
    if (message.role === "user" || !turns.length) turns.push({ index, messages: [], size: 0 });
    const content = await contentOf(message);
    if (message.refused) turns.pop();
    else if (content) {
      turns.at(-1).messages.push({ role: message.role, content });
      turns.at(-1).size += sizeOf(content);
    }
  }
  return turns;
}

function sizeOf(content) {
  if (typeof content === "string") return content.length;
  return content.reduce((sum, part) => sum + (part.text?.length ?? CHARACTERS_PER_IMAGE), 0);
}

/** Without the oldest third or so, and at least one turn. The last turn always stays. */
export function shortened(turns) {
  let excess = turns.reduce((sum, { size }) => sum + size, 0) / 3;
  let count = 0;
  while (excess > 0 && count < turns.length - 1) excess -= turns[count++].size;
  return turns.slice(Math.max(count, Math.min(1, turns.length - 1)));
}

/** The turns to try first, going by the `latest` answer: they should leave room for a new one. */
export function likelyToFit(turns, latest, context) {
  const parts = () => turns.flatMap(({ messages }) => messages).flatMap(({ content }) => content);
  while (turns.length > 1 && parts().filter((part) => part.image_url).length > MOST_IMAGES) {
    turns = shortened(turns);
  }
  if (!latest || !context || latest.context < context) return turns; // a roomier model has come
  const from = Math.min(latest.from ?? 0, turns.at(-1).index);
  const kept = turns.filter(({ index }) => index >= from);
  // Templates leave an earlier answer's thinking out.
  const growth = (turns.at(-1).size - (latest.reasoning?.length ?? 0)) / CHARACTERS_PER_TOKEN;
  const isCramped = latest.used + growth > context - Math.min(context / 8, 1024);
  return isCramped ? shortened(kept) : kept;
}
