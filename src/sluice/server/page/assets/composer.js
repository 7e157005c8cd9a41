// The box in which a message is written, with its buttons to send and to stop.

import { hasImages, imagesHoldBack, initAttach, showAttach, takeImages } from "./attach.js";
import { $ } from "./dom.js";
import { seesImages } from "./models.js";
import { fit, isComposing, offerFocus, sendOnEnter } from "./textbox.js";

const [form, box, sendButton, stopButton] = ["#composer", "#prompt", "#send", "#stop"].map($);
let canSend = false;

export const focusComposer = () => offerFocus(box);

export function initComposer({ send, stop, editLast }) {
  sendOnEnter(box);
  initAttach(enable);
  box.oninput = enable;
  box.onkeydown = (event) => {
    if (event.key !== "ArrowUp" || box.value || isComposing(event)) return;
    event.preventDefault();
    editLast();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    if (sendButton.disabled) return;
    const text = box.value;
    box.value = "";
    fit(box);
    send(text, takeImages());
    focusComposer();
  };
  stopButton.onclick = () => {
    stop();
    focusComposer();
  };
}

export function showComposer(conversation, busy) {
  canSend = Boolean(conversation.model) && !busy;
  sendButton.hidden = busy;
  stopButton.hidden = !busy;
  showAttach(conversation.model, seesImages(conversation.model));
  enable();
}

function enable() {
  sendButton.disabled = !canSend || imagesHoldBack() || !(box.value.trim() || hasImages());
}
