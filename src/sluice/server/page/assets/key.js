// Asks for the server's API key, and keeps it for this tab or, if the user says so, for the browser.

import { $, ask } from "./dom.js";

const ITEM = "sluice.v1.key";
const dialog = $("#key");
const fields = dialog.querySelector("form").elements;
let asking = null;

export let key = withStorage(() => sessionStorage.getItem(ITEM) ?? localStorage.getItem(ITEM));

/** Resolves to whether a key was given. Requests that are refused together share one question. */
export function askForKey() {
  return (asking ??= prompt().finally(() => (asking = null)));
}

async function prompt() {
  $("#key-hint").textContent = key
    ? "The server refused that key. Check it and try again."
    : "Enter the key that the server was started with.";
  if (!(await ask(dialog))) return false;
  key = fields.key.value.trim();
  fields.key.value = "";
  withStorage(() => {
    sessionStorage.setItem(ITEM, key);
    localStorage.removeItem(ITEM);
    if (fields.remember.checked) localStorage.setItem(ITEM, key);
  });
  return true;
}

/** Where the browser blocks storage, the key lasts until the page is closed. */
function withStorage(use) {
  try {
    return use();
  } catch {
    return null;
  }
}
