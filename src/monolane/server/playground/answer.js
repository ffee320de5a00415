// One answer on the page. Chunks only add to strings, and `draw` brings the page up to date once a frame.

import { copyButton, element } from "./dom.js";
import { Prose } from "./prose.js";

export class Answer {
  #reasoning;
  #content;
  #thoughts;
  #folded = false;
  node;
  cutShort = false;

  /** `onChange` is called when a drawing has come from the server, which may change the answer's height. */
  constructor(onChange) {
    [this.#reasoning, this.#content] = [new Prose(onChange), new Prose(onChange)];
    this.#thoughts = element("details", "reasoning", element("summary", "", "Reasoning"), this.#reasoning.node);
    this.node = element("article", "assistant", this.#thoughts, this.#content.node);
    Object.assign(this.#thoughts, { hidden: true, open: true });
    Object.assign(this.node, { ariaLabel: "Answer", ariaBusy: "true" });
  }

  get empty() {
    return !this.#content.text && !this.#reasoning.text;
  }

  get message() {
    return { role: "assistant", content: this.#content.text, reasoning_content: this.#reasoning.text || undefined };
  }

  /** Takes a chunk's delta, or a whole message. */
  add({ content, reasoning_content }) {
    this.#reasoning.text += reasoning_content ?? "";
    this.#content.text += content ?? "";
  }

  read(chunk) {
    const { delta, finish_reason } = chunk.choices?.[0] ?? {};
    this.add(delta ?? {});
    this.cutShort ||= finish_reason === "length";
  }

  draw() {
    this.#reasoning.draw();
    this.#content.draw();
    this.#thoughts.hidden = !this.#reasoning.text;
    if (this.#content.text && !this.#folded) {
      this.#thoughts.open = false; // once only: a reader who opens it again keeps it open
      this.#folded = true;
    }
  }

  end(note) {
    this.draw();
    const footer = element("footer", "", element("span", "", note));
    if (this.#content.text) footer.append(copyButton("Copy answer", () => this.#content.text));
    this.node.append(footer);
    this.finishDrawing();
  }

  /** Also tries again what the server could not draw before. */
  async finishDrawing() {
    await Promise.all([this.#reasoning.finish(), this.#content.finish()]);
    this.node.ariaBusy = "false";
  }
}
