// Shows a growing text as Markdown. The gateway parses it, and this module builds the elements.

import { element, update } from "./dom.js";
import { ask } from "./gateway.js";

const TAGS = /^(p|br|hr|h[1-6]|em|strong|s|code|pre|blockquote|ul|ol|li|table|thead|tbody|t[rhd])$/;
const LEAST_REST_MS = 100;
const REST_FACTOR = 9; // A reply keeps the gateway's parser busy for a tenth of the time at most.

export class Markdown {
  text = "";
  #bubble;
  #onChange;
  #isFormatting = false;
  #isPlain = false;

  // `onChange` gets each change to the bubble as a function, which it must call.
  constructor(bubble, onChange) {
    this.#bubble = bubble;
    this.#onChange = onChange;
  }

  append(text) {
    if (!text) return;
    this.text += text;
    if (this.#isPlain) this.#show([this.text]);
    else if (!this.#isFormatting) this.#catchUp();
  }

  async #catchUp() {
    this.#isFormatting = true;
    for (let text; text !== this.text && this.#bubble.isConnected; ) {
      text = this.text;
      const startMs = performance.now();
      try {
        const { nodes } = await ask("POST", "dashboard/markdown", { body: { text } });
        this.#show(nodes.map(build));
      } catch {
        this.#isPlain = true;
        this.#bubble.classList.add("plain");
        return this.#show([this.text]);
      }
      const restMs = Math.max(LEAST_REST_MS, REST_FACTOR * (performance.now() - startMs));
      await new Promise((resolve) => setTimeout(resolve, restMs));
    }
    this.#isFormatting = false;
  }

  #show(children) {
    this.#onChange(() => update(this.#bubble, children));
  }
}

function build(node) {
  if (typeof node === "string") return node;
  const { tag, href, start, style } = node;
  const children = node.children.map(build);
  if (tag === "a" && /^https?:\/\//i.test(href)) {
    return element("a", { href, title: href, target: "_blank", rel: "noreferrer" }, ...children);
  }
  const built = element(TAGS.test(tag) ? tag : "span", {}, ...children);
  if (start != null) built.start = start;
  if (style) built.style.textAlign = style.replace("text-align:", "");
  return built;
}
