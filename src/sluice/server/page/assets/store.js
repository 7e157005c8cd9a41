// Keeps conversations in the browser's IndexedDB, and in step between tabs.

import { lastActive, merge } from "./conversation.js";

const NAME = "sluice";
const VERSION = 2; // of the format in conversation.js; `onupgradeneeded` converts the earlier ones
const TABLE = "conversations";
const IMAGES = "images"; // files, by the ids of the conversation and the image; the second version added it
const REASONS = {
  QuotaExceededError: "The browser’s storage is full. Delete older conversations to make room",
  VersionError: "A newer Sluice has stored conversations in this browser. Reload the page, or upgrade this server",
};

const conversations = new Map();
const unsaved = new Set();
const unsavedImages = new Map(); // by conversation: files, by id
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

/** Takes an image's file, which the next `save` stores. Returns the rest, for the message. */
export function addImage(conversation, { file, ...image }) {
  unsavedImages.set(conversation.id, (unsavedImages.get(conversation.id) ?? new Map()).set(image.id, file));
  return image;
}

/** Resolves to an image's file, or to nothing if its tab was closed before there was room for it. */
export async function findImage(conversation, { id }) {
  let file = unsavedImages.get(conversation.id)?.get(id);
  if (file) return file;
  await transact("readonly", (_, images) => {
    images.get([conversation.id, id]).onsuccess = ({ target }) => (file = target.result);
  });
  return file;
}

/** Stores a conversation, merged with what other tabs have stored. One that cannot be stored stays in memory. */
export async function save(conversation) {
  if (!conversation.messages.length || isDeleted(conversation)) return;
  conversations.set(conversation.id, conversation);
  // The text goes first and by itself, so that it is kept even if there is no room for an image.
  const text = transact("readwrite", (table) => {
    table.get(conversation.id).onsuccess = ({ target: { result } }) => {
      if (result) merge(conversation, result);
      table.put(conversation);
    };
  });
  const [textDone, imagesDone] = await Promise.all([text, saveImages(conversation)]);
  if (textDone) tabs.postMessage({ id: conversation.id });
  if ((textDone && imagesDone) || isDeleted(conversation)) unsaved.delete(conversation);
  else unsaved.add(conversation);
  if (!unsaved.size) problem = "";
  onChange();
}

async function saveImages(conversation) {
  const waiting = unsavedImages.get(conversation.id);
  const batch = [...(waiting ?? [])];
  if (!batch.length) return true;
  const done = await transact("readwrite", (_, images) => {
    for (const [id, file] of batch) images.put(file, [conversation.id, id]);
  });
  if (done) for (const [id] of batch) waiting.delete(id);
  return done;
}

export async function remove(conversation) {
  deleted.add(conversation.id); // From here on, an answer that is still running cannot store it again.
  const done = await transact("readwrite", (table, images) => {
    table.delete(conversation.id);
    images.delete(IDBKeyRange.bound([conversation.id], [conversation.id, []])); // An array sorts after any string.
  });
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
  unsavedImages.delete(id);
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
    const transaction = (await (database ??= open())).transaction([TABLE, IMAGES], mode);
    work(transaction.objectStore(TABLE), transaction.objectStore(IMAGES));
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
    opening.onupgradeneeded = ({ oldVersion }) => {
      if (oldVersion < 1) opening.result.createObjectStore(TABLE, { keyPath: "id" });
      if (oldVersion < 2) opening.result.createObjectStore(IMAGES);
    };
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
