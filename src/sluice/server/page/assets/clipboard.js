// Copies text, and shows on the button that it did.

import { announce, element, sleep } from "./dom.js";

const SHOWN_MS = 1500;
const faces = new WeakMap();

export async function copy(text, button, doneFace) {
  if (!faces.has(button)) faces.set(button, [...button.childNodes]);
  const copied = await write(text);
  button.focus();
  announce(copied ? "Copied" : "The browser did not allow copying");
  button.replaceChildren(copied ? doneFace : "✕");
  await sleep(SHOWN_MS);
  button.replaceChildren(...faces.get(button));
}

async function write(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  // A page that came over plain HTTP from another machine, as on a phone, has only the older way.
  const holder = element("textarea", { value: text, readOnly: true, className: "unseen" });
  document.body.append(holder);
  holder.select();
  const copied = document.execCommand("copy");
  holder.remove();
  return copied;
}
