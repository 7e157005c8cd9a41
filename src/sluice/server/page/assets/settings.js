// Edits a conversation's title, system prompt and sampling. An option's field has its name in a request.

import { asMarkdown, branch } from "./conversation.js";
import { $, closeFromBackdrop, element } from "./dom.js";
import { imageUrls } from "./images.js";

const dialog = $("#settings");
const form = dialog.querySelector("form");
const { title, system } = form.elements;
const optionFields = [...$("#options").elements];

export function openSettings(conversation, onChange) {
  title.value = conversation.title;
  system.value = conversation.system;
  for (const field of optionFields) field.value = conversation.options[field.name] ?? "";
  $("#download").hidden = title.parentNode.hidden = !conversation.messages.length;

  form.oninput = () => {
    Object.assign(conversation, { title: title.value.trim(), system: system.value });
    for (const { name, type, value, validity } of optionFields) {
      if (!validity.valid) continue;
      if (value === "") delete conversation.options[name];
      else conversation.options[name] = type === "number" ? Number(value) : value;
    }
    onChange();
  };
  $("#reset-options").onclick = () => {
    for (const field of optionFields) field.value = "";
    form.oninput();
  };
  $("#download").onclick = () => download(conversation);
  dialog.showModal();
}

/** Marks the button while the conversation departs from the model's defaults. */
export function markSettings({ system, options }) {
  $("#open-settings").classList.toggle("changed", Boolean(system.trim() || Object.keys(options).length));
}

async function download(conversation) {
  const urls = await Promise.all(branch(conversation).map((message) => imageUrls(conversation, message)));
  const href = URL.createObjectURL(new Blob([asMarkdown(conversation, urls)], { type: "text/markdown" }));
  element("a", { href, download: `${conversation.title || "Untitled"}.md` }).click();
  URL.revokeObjectURL(href);
}

closeFromBackdrop(dialog);
dialog.oncancel = (event) => form.reportValidity() || event.preventDefault();
