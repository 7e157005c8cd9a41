// The views of a user's message and of an answer. Each has a `node`, and an `update` that is cheap to repeat.

import { copy } from "./clipboard.js";
import { element, icon, iconButton, setText } from "./dom.js";
import { MarkdownView } from "./markdown.js";
import { fit, isComposing, sendOnEnter } from "./textbox.js";
import { thumbnail } from "./thumbnails.js";

const ENDINGS = {
  length: "The answer was cut short: it reached the token limit, or filled the model’s context.",
  stopped: "You stopped this answer.",
  unfinished: "This answer is unfinished: its tab was closed, or is still writing it.",
};

export function userTurn(message, actions) {
  const { images = [] } = message;
  const gallery = imageList("thumbnails");
  const bubble = element("div", { className: "bubble", dir: "auto", hidden: !message.content.trim() }, message.content);
  const editButton = iconButton("edit", "Edit", edit);
  const switcher = versionSwitcher(actions);
  const row = element("div", { className: "actions" }, copyButton(message), editButton, switcher.node);
  const node = element("article", { className: "user", ariaLabel: "You" }, gallery, bubble, row);

  function imageList(className, onRemove) {
    const shown = images.map((image) => thumbnail(image, () => actions.loadImage(image), onRemove?.bind(null, image)));
    return element("ul", { className, ariaLabel: "Images" }, ...shown);
  }

  function edit() {
    const kept = new Set(images);
    const attached = imageList("thumbnails small", (image) => kept.delete(image));
    const box = element("textarea", { value: message.content, dir: "auto", ariaLabel: "Edit your message" });
    const cancel = element("button", { type: "button", className: "plain", onclick: close }, "Cancel");
    const buttons = element("div", { className: "buttons" }, cancel, element("button", { className: "primary" }, "Send"));
    const form = element("form", { className: "editor" }, attached, box, buttons);
    form.onsubmit = (event) => {
      event.preventDefault();
      if ((box.value.trim() || kept.size) && !editButton.disabled) actions.edit(message, box.value, [...kept]);
    };
    form.onkeydown = (event) => {
      if (event.key !== "Escape" || isComposing(event)) return;
      event.stopPropagation();
      close();
    };
    node.replaceChildren(form);
    sendOnEnter(box);
    fit(box);
    box.focus();
  }

  function close() {
    node.replaceChildren(gallery, bubble, row);
    editButton.focus();
  }

  function update({ versions, run }) {
    editButton.disabled = Boolean(run);
    switcher.update(message, versions, run);
  }

  return { node, update, edit: () => editButton.isConnected && editButton.click() };
}

export function answerTurn(message, actions) {
  const [thoughts, body] = [new MarkdownView(), new MarkdownView()];
  const label = element("span");
  const summary = element("summary", {}, label, icon("right"));
  const reasoning = element("details", { className: "reasoning", ontoggle: () => update(shown) }, summary, thoughts.node);
  const waiting = element("p", { className: "waiting", role: "status" });
  const reason = element("span");
  const remedy = element("button", { className: "plain" });
  const ending = element("p", { className: "ending" }, reason, remedy);
  const again = iconButton("again", "Regenerate", () => actions.regenerate(message));
  const switcher = versionSwitcher(actions);
  const facts = element("span", { className: "facts" });
  const copier = copyButton(message);
  const row = element("div", { className: "actions" }, switcher.node, copier, again, facts);
  const node = element("article", { className: "assistant", ariaLabel: "Answer" }, reasoning, body.node, waiting, ending, row);
  let shown;

  remedy.onclick = () => (message.content ? actions.resume(message) : actions.regenerate(message));

  function update(state) {
    const { versions, run } = (shown = state);
    const live = run?.message === message;
    const thinking = live && !message.content;
    reasoning.hidden = !message.reasoning;
    reasoning.classList.toggle("live", thinking);
    setText(label, thinking ? "Thinking…" : `Thought for ${message.reasoningMs >= 1000 ? seconds(message.reasoningMs) : "a moment"}`);
    if (reasoning.open) thoughts.show(message.reasoning, thinking);
    body.show(message.content, live);
    waiting.hidden = !live || run.begun;
    setText(waiting, live ? run.wait : "");
    setText(reason, describeEnding(message));
    setText(remedy, message.content ? "Continue" : "Try again");
    ending.hidden = live || !reason.textContent;
    ending.classList.toggle("failed", message.ending === "failed");
    row.hidden = live;
    copier.hidden = !message.content;
    again.disabled = remedy.disabled = Boolean(run);
    switcher.update(message, versions, run);
    setText(facts, describeSpeed(message));
  }

  return { node, update };
}

/** Says why an answer is not whole, or returns nothing if it is. */
export function describeEnding({ ending, error, content }) {
  return error ?? ENDINGS[ending] ?? (content ? "" : "The model gave no answer.");
}

function describeSpeed({ model, speed }) {
  if (!speed) return model;
  const { tokens, perSecond, firstMs } = speed;
  const rate = perSecond && `${perSecond.toFixed(1)} tok/s`;
  const count = `${tokens.toLocaleString("en")} ${tokens === 1 ? "token" : "tokens"}`;
  return [model, rate, count, `first in ${seconds(firstMs)}`].filter(Boolean).join(" · ");
}

const seconds = (milliseconds) => `${(milliseconds / 1000).toFixed(milliseconds < 1000 ? 2 : 1)}\u00a0s`;

function copyButton(message) {
  const button = iconButton("copy", "Copy", () => copy(message.content, button, icon("check")));
  return button;
}

function versionSwitcher(actions) {
  const [previous, next] = [iconButton("left", "Previous version"), iconButton("right", "Next version")];
  const place = element("span");
  const node = element("span", { className: "versions" }, previous, place, next);

  function update(message, versions, run) {
    const at = versions.indexOf(message);
    node.hidden = versions.length < 2;
    setText(place, `${at + 1} / ${versions.length}`);
    for (const [button, other] of [[previous, versions[at - 1]], [next, versions[at + 1]]]) {
      button.disabled = !other || Boolean(run);
      button.onclick = () => actions.showVersion(other);
    }
  }

  return { node, update };
}
