// Asks the model for one answer, and fills a message with it.

import { likelyToFit, shortened, turnsOf } from "./history.js";
import * as models from "./models.js";
import * as server from "./server.js";
import * as settings from "./settings.js";
import * as status from "./status.js";

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/**
 * Calls `changed(note)` as `answer` grows. The note says what it waits for. Never throws.
 * `latest` is the last answer whose use of the context is known.
 */
export async function fill(answer, history, latest, signal, changed) {
  signal.addEventListener("abort", () => (answer.finish ??= "stopped"));
  const all = await turnsOf(history);
  let turns = likelyToFit(all, latest, status.me?.context);
  while (!answer.finish) {
    const request = settings.request(turns.flatMap(({ messages }) => messages));
    answer.from = turns.length < all.length ? turns[0].index : undefined;
    try {
      await stream(answer, { ...request, model: models.chosen()?.id }, signal, changed);
      answer.context = status.me?.context;
    } catch (failure) {
      if (signal.aborted) return;
      if (failure.isTooLong && turns.length > 1) {
        turns = shortened(turns);
        continue;
      }
      status.refresh();
      if (failure.status === 503) {
        changed("Waiting for the model");
        await pause(2000);
      } else {
        const refused = [400, 413].includes(failure.status) || undefined;
        Object.assign(answer, {
          finish: "error",
          error: failure.message,
          refused,
          from: undefined,
        });
      }
    }
  }
}

async function stream(answer, request, signal, changed) {
  const asked = performance.now();
  let first = null;
  let waits = true;
  let pieces = 0;
  watchQueue(() => waits, changed);
  try {
    let finish = "stop";
    for await (const { model, choices, usage } of server.complete(request, signal)) {
      const { delta = {}, finish_reason } = choices[0] ?? {};
      const now = performance.now();
      waits = false;
      finish = finish_reason ?? finish;
      answer.model = model;
      if (delta.content || delta.reasoning_content) {
        first ??= now;
        answer.content += delta.content ?? "";
        answer.reasoning += delta.reasoning_content ?? "";
        // Pieces stand in for tokens until the server's count comes.
        Object.assign(answer, { tokens: ++pieces, wait: first - asked, time: now - first });
      }
      if (usage)
        Object.assign(answer, { tokens: usage.completion_tokens, used: usage.total_tokens });
      changed("");
    }
    answer.finish = finish;
  } finally {
    waits = false;
  }
}

async function watchQueue(waits, changed) {
  for (await pause(700); waits(); await pause(1000)) {
    const place = (await server.me().catch(() => null))?.queue_place;
    if (waits())
      changed(!place ? "" : place === 1 ? "Next in the queue" : `Number ${place} in the queue`);
  }
}
