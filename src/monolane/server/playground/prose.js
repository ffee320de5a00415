// Streamed Markdown. The server turns it into a tree of elements; text that it has not answered for yet is shown as it
// is, so the page keeps up with the stream however slow the server's drawing may be, or if it fails.

import { drawMarkdown } from "./api.js";
import { copyButton, element, sleep } from "./dom.js";

const MIN_PAUSE_MS = 40;
const PAUSE_PER_WAIT = 2; // long code is coloured anew each time, and the pauses keep that to a third of a core
const LATE_MS = 250; // until then prose waits for its drawing, so that its marks do not flicker by
const CONTAINERS = ["UL", "OL", "LI", "BLOCKQUOTE", "P", "FIGURE", "PRE", "CODE"];

let queue = Promise.resolve(); // a restored chat has many answers, and the server takes few texts at once

export class Prose {
  node = element("div", "prose");
  text = "";
  #onChange;
  #blocks = []; // the trees of what is on the page
  #settled = { blocks: 0, chars: 0 }; // what no further text can change, and so is not sent again
  #drawnChars = 0;
  #undrawn = element("span", "undrawn");
  #waitingSinceMs = 0; // when the oldest of the undrawn text came
  #pauseUntilMs = 0;
  #drawing = null;
  #failed = false;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  /** Brings the page up to date with `text`. */
  draw() {
    if (this.#behind) this.#drawing ??= this.#catchUp().finally(() => (this.#drawing = null));
    this.#showUndrawn();
  }

  /** Resolves once all the text is drawn, or the server has failed to draw it. */
  async finish() {
    await this.#drawing;
    this.#failed = false;
    this.draw();
    await this.#drawing;
  }

  get #behind() {
    return this.#drawnChars < this.text.length && !this.#failed;
  }

  async #catchUp() {
    this.#waitingSinceMs = performance.now();
    const timer = setInterval(() => this.#showUndrawn(), LATE_MS);
    while (this.#behind) {
      if (performance.now() < this.#pauseUntilMs) await sleep(this.#pauseUntilMs - performance.now());
      let startMs;
      await (queue = queue.then(() => {
        startMs = performance.now();
        return this.#drawOnce().catch(() => (this.#failed = true));
      }));
      this.#waitingSinceMs = startMs;
      this.#pauseUntilMs = performance.now() + Math.max(MIN_PAUSE_MS, PAUSE_PER_WAIT * (performance.now() - startMs));
      this.#showUndrawn();
      this.#onChange();
    }
    clearInterval(timer);
  }

  async #drawOnce() {
    const { blocks: firstBlock, chars: start } = this.#settled;
    const source = this.text.slice(start);
    const { blocks, settled_blocks, settled_lines } = await drawMarkdown(source);
    const all = [...this.#blocks.slice(0, firstBlock), ...blocks];
    this.#undrawn.remove();
    patch(this.node, this.#blocks, all);
    this.#blocks = all;
    this.#drawnChars = start + source.length;
    const lines = source.match(/[^\r\n]*(\r\n?|\n)|[^\r\n]+/g).slice(0, settled_lines);
    this.#settled = { blocks: firstBlock + settled_blocks, chars: start + lines.join("").length };
  }

  #showUndrawn() {
    let parent = this.node;
    const last = () => (parent.lastChild === this.#undrawn ? this.#undrawn.previousSibling : parent.lastChild);
    while (CONTAINERS.includes(last()?.nodeName)) parent = last();
    const fenceClosed = /(```|~~~)\s*$/.test(this.text.slice(Math.max(0, this.#drawnChars - 80), this.#drawnChars));
    const inCode = parent.closest("pre") && !fenceClosed;
    if (parent.closest("code") && !inCode) parent = this.node;

    let text = this.text.slice(this.#drawnChars);
    const late = this.#failed || performance.now() - this.#waitingSinceMs >= LATE_MS;
    if (!late) text = inCode ? text.split(/```|~~~/)[0] : "";
    this.#undrawn.textContent = text;
    if (!text) this.#undrawn.remove();
    else if (this.#undrawn.parentNode !== parent) parent.append(this.#undrawn);
  }
}

/** Changes only the nodes that differ, so that a selection, a scrolled block or a focused button stays as it is. */
function patch(parent, before, after) {
  const nodes = [...parent.childNodes];
  after.forEach((tree, at) => {
    const old = before[at];
    if (tree === old) return;
    if (old === undefined) parent.append(build(tree));
    else if (sameElement(old, tree)) patch(nodes[at], old.slice(2), tree.slice(2));
    else nodes[at].replaceWith(build(tree));
  });
  for (const node of nodes.slice(after.length, before.length)) node.remove();
}

function sameElement(one, other) {
  if (typeof one === "string" || typeof other === "string" || one[0] !== other[0]) return false;
  return JSON.stringify(one[1]) === JSON.stringify(other[1]);
}

function build(tree) {
  if (typeof tree === "string") return tree;
  const [tag, attributes, ...children] = tree;
  const node = element(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children) node.append(build(child));
  if (tag === "figcaption") node.append(copyButton("Copy", () => node.nextSibling.textContent.replace(/\n$/, "")));
  return node;
}
