// Shows the branch of a conversation, and follows its end unless the reader has scrolled away.

import { branch, versions } from "./conversation.js";
import { $ } from "./dom.js";
import { answerTurn, userTurn } from "./turns.js";

const NEAR_END_PX = 32;
const [scroller, thread, toEnd] = ["#scroller", "#thread", "#to-end"].map($);
const turns = new Map(); // by message: its view, and the state that it last showed
let following = true;
let lastTop = 0;

export function showThread(conversation, run, actions) {
  const messages = new Set(branch(conversation));
  for (const [message, { view }] of turns) {
    if (messages.has(message)) continue;
    view.node.remove();
    turns.delete(message);
  }
  // Two branches share only their start, so the turns that are left are in place and new ones go last.
  for (const message of messages) {
    const view = turns.get(message)?.view ?? (message.role === "user" ? userTurn : answerTurn)(message, actions);
    turns.set(message, { view, state: { versions: versions(conversation, message), run } });
    showProgress(message);
    if (!view.node.isConnected) thread.append(view.node);
  }
  $("#welcome").hidden = messages.size > 0;
}

/** Updates one turn, if it is on show. */
export function showProgress(message) {
  const turn = turns.get(message);
  turn?.view.update(turn.state);
}

export function editLast() {
  [...turns.values()].findLast(({ view }) => view.edit)?.view.edit();
}

/** Keeps the keyboard's place when another version takes the place of a turn. */
export function focusVersions(message) {
  following = false;
  turns.get(message).view.node.querySelector(".versions :enabled")?.focus();
}

export function scrollToEnd() {
  following = true;
  toEnd.hidden = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
}

function noteScroll() {
  const nearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  following = nearEnd || (following && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
  toEnd.hidden = following;
}

const resizes = new ResizeObserver(() => (following ? scrollToEnd() : noteScroll()));
resizes.observe(thread);
resizes.observe(scroller);
scroller.onscroll = noteScroll;
toEnd.onclick = scrollToEnd;
thread.addEventListener("click", ({ target }) => {
  if (target.closest("summary")) following = false; // Unfolded reasoning is read from its start.
});
