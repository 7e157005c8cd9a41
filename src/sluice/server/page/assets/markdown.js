// Shows Markdown that may still be growing. The server renders it, and this is the only place that parses HTML.

import { fetchJson } from "./api.js";
import { copy } from "./clipboard.js";
import { element, sleep } from "./dom.js";

// Only the blocks that can still change are sent. If those are long they are sent less often, which bounds
// the work that a stream causes each second.
const PAUSE_MS = 60;
const CHARACTERS_PER_MS = 30;

const rules = { createHTML: (html) => html };
const policy = globalThis.trustedTypes?.createPolicy("markdown", rules) ?? rules;

export class MarkdownView {
  node = element("div", { className: "markdown", onclick: copyCode });
  #wanted = { text: "", growing: false };
  #drawn = this.#wanted;
  #blocks = []; // the HTML of each child of `node`
  #settled = { blocks: 0, characters: 0 };
  #codeTail = null; // a text node that ends the code block being written
  #failure = "";
  #busy = false;

  show(text, growing) {
    if (text === this.#wanted.text && growing === this.#wanted.growing) return;
    this.#wanted = { text, growing };
    if (this.#failure && growing) return this.#drawUnformatted();
    this.#extendCode();
    if (!this.#busy) this.#catchUp();
  }

  async #catchUp() {
    this.#busy = true;
    try {
      while (this.#drawn !== this.#wanted) {
        const sent = await this.#render(this.#wanted);
        if (this.#wanted.growing) await sleep(PAUSE_MS + sent / CHARACTERS_PER_MS);
      }
    } catch (error) {
      this.#failure = error.message;
      this.#drawUnformatted();
    }
    this.#busy = false;
  }

  /** Returns the number of characters sent. A finished text goes whole, since a link may be defined last. */
  async #render(wanted) {
    const from = wanted.growing ? this.#settled : { blocks: 0, characters: 0 };
    const text = wanted.text.replace(/\r\n?/g, "\n").slice(from.characters);
    const reply = text ? await fetchJson("page/markdown", { text }) : { blocks: [], settled_blocks: 0, settled_lines: 0 };
    const characters = text.split("\n", reply.settled_lines).reduce((sum, line) => sum + line.length + 1, 0);
    this.#settled = { blocks: from.blocks + reply.settled_blocks, characters: from.characters + characters };
    this.#drawn = wanted;
    this.#draw(from.blocks, reply.blocks);
    this.#codeTail?.remove();
    this.#codeTail = reply.in_code ? new Text() : null;
    if (reply.in_code) [...this.node.lastChild.querySelectorAll("pre code")].at(-1).append(this.#codeTail);
    this.#extendCode();
    return text.length;
  }

  /** Replaces only the blocks that differ, so that a selection in the others survives. */
  #draw(first, blocks) {
    if (this.#failure) this.node.replaceChildren();
    this.node.classList.remove("unformatted");
    this.#failure = "";
    blocks.forEach((html, index) => {
      const at = first + index;
      if (html === this.#blocks[at]) return;
      const block = element("template", { innerHTML: policy.createHTML(html) }).content.firstElementChild;
      if (at < this.#blocks.length) this.node.children[at].replaceWith(block);
      else this.node.append(block);
      this.#blocks[at] = html;
    });
    for (; this.#blocks.length > first + blocks.length; this.#blocks.pop()) this.node.lastChild.remove();
  }

  /** Code needs no parsing, so it shows at once, up to what may be its closing fence. Its colours follow. */
  #extendCode() {
    if (this.#codeTail) this.#codeTail.data = this.#wanted.text.slice(this.#drawn.text.length).split(/[`~]/, 1)[0];
  }

  #drawUnformatted() {
    this.#blocks = [];
    this.node.classList.add("unformatted");
    const note = element("p", { className: "hint" }, `Shown without formatting. ${this.#failure}`);
    this.node.replaceChildren(note, this.#wanted.text);
  }
}

function copyCode({ target }) {
  const button = target.closest(".code-head button");
  if (button) copy(button.closest(".code").querySelector("code").textContent.replace(/\n$/, ""), button, "Copied");
}
