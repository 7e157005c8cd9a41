// Streams the model's answer into a message, and stores it as it grows.

import { streamChat } from "./api.js";
import { addMessage, branch } from "./conversation.js";
import { sleep } from "./dom.js";
import { imageUrls } from "./images.js";
import { describeWait } from "./status.js";
import { isDeleted, save } from "./store.js";

const NOT_STORED = { type: "text", text: "[An image was here, but it is no longer stored.]" };
const SAVE_MS = 2000;
const WAIT_POLL_MS = 600;
const SHORTEST_TIMED_MS = 50; // Tokens that came closer together than this say nothing of the model's speed.

/** The answers under way, by conversation: each has its `message`, a `stop` function and a `wait` to show. */
export const running = new Map();

/**
 * Answers the message with the id `parent`, and resolves to the answer. With `start`, an answer that was cut
 * short, it goes on from there. The answer's `ending` becomes stop, length, stopped or failed; it stays
 * unfinished if the tab is closed first.
 */
export async function answer(conversation, parent, onProgress, start) {
  const { content = "", reasoning = "", reasoningMs } = start ?? {};
  const { model, system, options } = conversation;
  const fields = { role: "assistant", model, content, reasoning, reasoningMs, ending: "unfinished" };
  const message = addMessage(conversation, parent, fields);
  const said = branch(conversation).filter((each) => each.content || each.images?.length);

  const stopper = new AbortController();
  const run = { message, stop: () => stopper.abort(), wait: "", begun: false };
  const keep = () => {
    if (isDeleted(conversation)) run.stop();
    message.revision++;
    save(conversation);
  };
  const saver = setInterval(keep, SAVE_MS);
  running.set(conversation, run);
  keep();
  explainWait(run, onProgress);
  try {
    const turns = await Promise.all(said.map((each) => asTurn(conversation, each)));
    const messages = system.trim() ? [{ role: "system", content: system }, ...turns] : turns;
    const body = { ...options, model, messages, ...(start && { continue_final_message: true }) };
    await receive(streamChat(body, stopper.signal), run, onProgress);
  } catch (error) {
    Object.assign(message, stopper.signal.aborted ? { ending: "stopped" } : { ending: "failed", error: error.message });
  }
  run.begun = true;
  clearInterval(saver);
  running.delete(conversation);
  keep();
  return message;
}

async function asTurn(conversation, message) {
  const { role, content: text, reasoning } = message;
  const urls = await imageUrls(conversation, message);
  const images = urls.map((url) => (url ? { type: "image_url", image_url: { url } } : NOT_STORED));
  const content = images.length ? [...images, ...(text.trim() ? [{ type: "text", text }] : [])] : text;
  return { role, content, ...(reasoning && { reasoning_content: reasoning }) };
}

async function receive(chunks, run, onProgress) {
  const { message } = run;
  const asked = performance.now();
  let first, last;
  for await (const { choices: [choice], usage, model } of chunks) {
    message.model = model;
    const { content = "", reasoning_content: reasoning = "" } = choice?.delta ?? {};
    if (content || reasoning) {
      last = performance.now();
      first ??= last;
      run.begun = true;
      if (reasoning) message.reasoningMs = last - first;
      message.content += content;
      message.reasoning += reasoning;
      onProgress(message);
    }
    if (choice?.finish_reason) message.ending = choice.finish_reason;
    if (usage) {
      const tokens = usage.completion_tokens;
      const perSecond = last - first >= SHORTEST_TIMED_MS ? (1000 * (tokens - 1)) / (last - first) : null;
      message.speed = { tokens, perSecond, firstMs: (first ?? performance.now()) - asked };
    }
  }
}

async function explainWait(run, onProgress) {
  for (await sleep(WAIT_POLL_MS); !run.begun; await sleep(WAIT_POLL_MS)) {
    run.wait = await describeWait(run.message.model);
    onProgress(run.message);
  }
}
