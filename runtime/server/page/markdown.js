// Shows text that may still be growing, as the server formats and sanitises it.

import { explain, json } from "./api.js";
import { copyOnClick, element, fromTemplate, setText } from "./dom.js";

const OPEN_BLOCKS = 2; // more text can change no others, so only these are sent again
const pause = (milliseconds) => new Promise((resume) => setTimeout(resume, milliseconds));

export class Markdown {
  #node;
  #text = "";
  #line = 0; // where the open blocks begin
  #open = []; // the `html` and `node` of each
  #stale = false;
  #busy = false;

  constructor(node) {
    this.#node = node;
  }

  show(text) {
    text = text.replace(/\r\n?/g, "\n");
    if (text === this.#text) return;
    if (!text.startsWith(this.#text)) {
      [this.#line, this.#open] = [0, []];
      this.#node.replaceChildren();
    }
    this.#text = text;
    if (text && !this.#open.length) this.#showPlain("");
    this.#format();
  }

  tryAgain() {
    if (this.#open[0]?.node.dataset.why) this.#format();
  }

  get #openText() {
    return this.#text.split("\n").slice(this.#line).join("\n");
  }

  async #format() {
    this.#stale = true;
    if (this.#busy) return;
    this.#busy = true;
    while (this.#stale && this.#text) {
      this.#stale = false;
      const [open, began] = [this.#open, performance.now()];
      try {
        const { blocks } = await json("markdown", { text: this.#openText });
        if (open === this.#open) this.#place(blocks);
      } catch (error) {
        if (open === this.#open) this.#showPlain(`Shown as plain text. ${explain(error)}`);
      }
      // The model needs the same processor, so what is slow to format is formatted less often.
      await pause(Math.min(5000, Math.max(100, 5 * (performance.now() - began))));
    }
    this.#busy = false;
  }

  #place(blocks) {
    const placed = blocks.map(({ html }, at) => {
      const old = this.#open[at];
      const node = old?.html === html ? old.node : build(html, old?.node);
      if (!old) this.#node.append(node);
      else if (node !== old.node) old.node.replaceWith(node);
      return { html, node };
    });
    for (const { node } of this.#open.slice(blocks.length)) node.remove();
    this.#open = placed.slice(-OPEN_BLOCKS);
    if (blocks.length > OPEN_BLOCKS) this.#line += blocks.at(-OPEN_BLOCKS).line;
  }

  /** Until the open blocks are formatted, or because they cannot be. */
  #showPlain(why) {
    const node = element("p", "plain", this.#openText);
    node.dataset.why = why;
    for (const block of this.#open) block.node.remove();
    this.#node.append(node);
    this.#open = [{ html: null, node }];
  }
}

function build(html, old) {
  const block = Object.assign(document.createElement("div"), { innerHTML: html, dir: "auto" });
  for (const link of block.querySelectorAll("a[href]")) link.title = link.href;
  for (const table of block.querySelectorAll("table")) table.tabIndex = 0; // it may scroll
  // Code that is growing keeps its frame, so that its button can be pressed meanwhile.
  const growing = block.firstChild?.nodeName === "PRE" && old?.firstChild?.nodeName === "FIGURE";
  if (growing) {
    fill(old.firstChild, block.querySelector("code"));
    return old;
  }
  for (const code of block.querySelectorAll("pre > code")) {
    const frame = fromTemplate("code");
    fill(frame, code);
    const text = () => frame.querySelector("code").textContent.replace(/\n$/, "");
    copyOnClick(frame.querySelector("button"), text);
    code.parentNode.replaceWith(frame);
  }
  return block;
}

function fill(frame, code) {
  setText(frame.querySelector("span"), code.className.replace("language-", ""));
  setText(frame.querySelector("code"), code.textContent);
}
