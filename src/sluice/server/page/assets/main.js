// Holds the conversation on show, and joins the parts of the page to what the user does.

import { answer, running } from "./answer.js";
import { focusComposer, initComposer, showComposer } from "./composer.js";
import { addMessage, follow, newConversation } from "./conversation.js";
import { $, announce, setText } from "./dom.js";
import { loadModels, showModels } from "./models.js";
import { markSettings, openSettings } from "./settings.js";
import { closeDrawer, showSidebar } from "./sidebar.js";
import { openStatus } from "./status.js";
import * as store from "./store.js";
import { isComposing } from "./textbox.js";
import { editLast, focusVersions, scrollToEnd, showProgress, showThread } from "./thread.js";
import { describeEnding } from "./turns.js";

let current = null;

const turnActions = {
  loadImage: (image) => store.findImage(current, image),
  edit: (message, text, images) => ask(message.parent, text, images),
  regenerate: (message) => reply(message.parent),
  resume: (message) => reply(message.parent, message),
  showVersion(message) {
    follow(current, message.id);
    store.save(current);
    show();
    focusVersions(message);
  },
};

function show() {
  for (const [conversation, run] of running) if (store.isDeleted(conversation)) run.stop();
  if (store.isDeleted(current)) return open();
  const hash = current.messages.length ? `#${current.id}` : "";
  if (hash !== location.hash) history.replaceState(null, "", location.pathname + hash);
  document.title = current.title ? `${current.title} – Sluice` : "Sluice";
  showModels(current);
  showSidebar(current);
  showThread(current, running.get(current), turnActions);
  showComposer(current, running.has(current));
  markSettings(current);
  setText($("#storage-problem"), store.problem);
  $("#storage-problem").hidden = !store.problem;
}

/** Shows the conversation with this id, or else a new one with the settings last used. */
function open(id) {
  current = store.find(id) ?? newConversation(current ?? store.newestFirst()[0]);
  show();
  scrollToEnd();
}

function edited() {
  current.edited = Date.now();
  store.save(current);
  show();
}

function send(content, attached) {
  ask(current.leaf, content, attached.map((image) => store.addImage(current, image)));
}

function ask(parent, content, images) {
  reply(addMessage(current, parent, { role: "user", content, images }).id);
}

async function reply(parent, start) {
  const answered = answer(current, parent, showProgress, start);
  show();
  scrollToEnd();
  focusComposer();
  const message = await answered;
  show();
  announce(describeEnding(message) || "The answer is complete.");
  if (message.ending !== "failed") loadModels(show);
}

function stop() {
  running.get(current)?.stop();
}

function newChat() {
  if (current.messages.length) history.pushState(null, "", location.pathname);
  open();
  closeDrawer();
  focusComposer();
}

await store.load(show);
initComposer({ send, stop, editLast });
open(location.hash.slice(1));
loadModels(show);

$("#new-chat").onclick = newChat;
$("#open-settings").onclick = () => openSettings(current, edited);
$("#open-status").onclick = openStatus;
$("#server-problem button").onclick = () => loadModels(show);
$("#model").onchange = ({ target }) => {
  current.model = target.value;
  edited();
};
window.onhashchange = ({ newURL }) => {
  open(new URL(newURL).hash.slice(1));
  focusComposer();
};
window.onbeforeunload = (event) => {
  if (store.hasUnsaved() || running.size) event.preventDefault();
};
window.onkeydown = (event) => {
  if (isComposing(event) || $("dialog[open]")) return;
  if (event.key === "Escape") {
    if ($("main").inert) closeDrawer();
    else stop();
  } else if ((event.ctrlKey || event.metaKey) && event.shiftKey && event.key.toLowerCase() === "o") {
    event.preventDefault();
    newChat();
  }
};
