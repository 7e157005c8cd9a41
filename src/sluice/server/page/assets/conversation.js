// A conversation, as it is stored. Its messages form a tree: editing or regenerating adds a version beside the
// old one and removes nothing. `leaf` is the last message of the branch on show, and `edited` is when the
// title, the model or the settings last changed. A user's message may list `images`, whose files are stored apart.

/** Returns an empty conversation with the model and settings of `like`. */
export function newConversation(like) {
  const { model = "", system = "", options = {} } = like ?? {};
  return { id: newId(), title: "", edited: 0, model, system, options: { ...options }, messages: [], leaf: null };
}

/** Adds a message after the one with the id `parent`, and shows its branch. */
export function addMessage(conversation, parent, fields) {
  const message = { id: newId(), parent, created: Date.now(), revision: 0, ...fields };
  conversation.messages.push(message);
  conversation.leaf = message.id;
  const words = message.content.trim() || (message.images?.[0]?.name ?? "");
  conversation.title ||= [...words.slice(0, 200).replace(/\s+/g, " ")].slice(0, 80).join("");
  return message;
}

/** Returns the messages from the first to `leaf`. */
export function branch(conversation, leaf = conversation.leaf) {
  const byId = new Map(conversation.messages.map((message) => [message.id, message]));
  const messages = [];
  for (let message = byId.get(leaf); message; message = byId.get(message.parent)) messages.push(message);
  return messages.reverse();
}

/** Returns a message and its alternatives, without attempts that gave nothing and led nowhere. */
export function versions({ messages }, message) {
  const matters = (each) => each.content || each.reasoning || messages.some(({ parent }) => parent === each.id);
  return messages.filter((each) => each.parent === message.parent && (each === message || matters(each)));
}

/** Shows the newest branch that goes through the message with this id. */
export function follow(conversation, id) {
  conversation.leaf = id;
  for (let next; (next = conversation.messages.findLast(({ parent }) => parent === conversation.leaf)); ) {
    conversation.leaf = next.id;
  }
}

/** Takes in another tab's copy. Only the tab that made a message changes it, so no text can conflict. */
export function merge(conversation, other) {
  const byId = new Map(conversation.messages.map((message) => [message.id, message]));
  for (const message of other.messages) {
    const mine = byId.get(message.id);
    if (!mine) conversation.messages.push(message);
    else if (message.revision > mine.revision) Object.assign(mine, message);
  }
  if (other.edited > conversation.edited) {
    for (const name of ["title", "edited", "model", "system", "options"]) conversation[name] = other[name];
  }
  follow(conversation, conversation.leaf);
}

export const lastActive = (conversation) => conversation.messages.at(-1).created;

/** `urls` holds the addresses of the images of each message of the branch. */
export function asMarkdown(conversation, urls) {
  const system = conversation.system ? [`## System\n\n${conversation.system}`] : [];
  const turns = branch(conversation).map(({ model = "You", content }, at) => {
    const images = urls[at].filter(Boolean).map((url) => `![Image](${url})`);
    return [`## ${model}`, ...images, content].join("\n\n");
  });
  return `${[`# ${conversation.title}`, ...system, ...turns].join("\n\n")}\n`;
}

/** `crypto.randomUUID` is missing on a page that came over plain HTTP from another machine. */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint32Array(3)), (word) => word.toString(36)).join("");
}
