// Keeps conversations in the browser's IndexedDB, and in step between tabs.

import { lastActive, merge } from "./conversation.js";

const NAME = "sluice";
const VERSION = 1; // of the format in conversation.js; a later one converts the records in `onupgradeneeded`
const TABLE = "conversations";
const REASONS = {
  QuotaExceededError: "The browser’s storage is full. Delete older conversations to make room",
  VersionError: "A newer Sluice has stored conversations in this browser. Reload the page, or upgrade this server",
};

const conversations = new Map();
const unsaved = new Set();
const deleted = new Set();
const tabs = new BroadcastChannel(NAME);
let database = null;
let onChange = () => {};

/** Says why something is not stored, or is empty. */
export let problem = "";

export const find = (id) => conversations.get(id);
export const newestFirst = () => [...conversations.values()].sort((a, b) => lastActive(b) - lastActive(a));
export const isDeleted = ({ id }) => deleted.has(id);
export const hasUnsaved = () => unsaved.size > 0;

/** Reads all that is stored. `listener` is called after every change, whichever tab made it. */
export async function load(listener) {
  await read();
  onChange = listener;
}

/** Stores a conversation, merged with what other tabs have stored. One that cannot be stored stays in memory. */
export async function save(conversation) {
  if (!conversation.messages.length || isDeleted(conversation)) return;
  conversations.set(conversation.id, conversation);
  const done = await transact("readwrite", (table) => {
    table.get(conversation.id).onsuccess = ({ target: { result } }) => {
      if (result) merge(conversation, result);
      table.put(conversation);
    };
  });
  if (done) tabs.postMessage({ id: conversation.id });
  if (done || isDeleted(conversation)) unsaved.delete(conversation);
  else unsaved.add(conversation);
  if (!unsaved.size) problem = "";
  onChange();
}

export async function remove(conversation) {
  deleted.add(conversation.id); // From here on, an answer that is still running cannot store it again.
  const done = await transact("readwrite", (table) => table.delete(conversation.id));
  if (done) tabs.postMessage({ id: conversation.id, gone: true });
  if (done || unsaved.has(conversation)) forget(conversation.id);
  else deleted.delete(conversation.id);
  onChange();
}

tabs.onmessage = async ({ data: { id, gone } }) => {
  if (gone) forget(id);
  else await read(id);
  onChange();
};

/** Drops a deleted conversation, and tries to store those that had no room. */
function forget(id) {
  deleted.add(id);
  unsaved.delete(find(id));
  conversations.delete(id);
  problem = "";
  unsaved.forEach(save);
}

/** Reads the conversation with this id, or all of them. */
function read(id) {
  return transact("readonly", (table) => {
    table.getAll(id).onsuccess = ({ target: { result } }) => {
      for (const stored of result.filter((each) => !isDeleted(each))) {
        if (find(stored.id)) merge(find(stored.id), stored);
        else conversations.set(stored.id, stored);
      }
    };
  });
}

/** Resolves to whether the work was committed, and sets `problem` if not. */
async function transact(mode, work) {
  try {
    const transaction = (await (database ??= open())).transaction(TABLE, mode);
    work(transaction.objectStore(TABLE));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return true;
  } catch (error) {
    const reason = REASONS[error?.name] ?? `The browser’s storage failed (${error?.name})`;
    problem = `${reason}. Until then, new messages last only while this tab is open; Chat settings can download them.`;
    return false;
  }
}

function open() {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open(NAME, VERSION);
    opening.onupgradeneeded = () => opening.result.createObjectStore(TABLE, { keyPath: "id" });
    opening.onerror = () => reject(opening.error);
    opening.onsuccess = () => {
      opening.result.onversionchange = opening.result.onclose = () => {
        opening.result.close();
        database = null;
      };
      resolve(opening.result);
    };
  });
}
