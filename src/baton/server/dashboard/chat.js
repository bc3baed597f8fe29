// A chat with the model, through the route that every client uses.

import { byId, element } from "./dom.js";
import { call } from "./gateway.js";
import { Markdown } from "./markdown.js";

const [log, input, form] = [byId("messages"), byId("message"), byId("send").form];
let messages = [];
let replying = null; // its AbortController

form.onsubmit = async (event) => {
  event.preventDefault();
  const content = input.value.trim();
  if (!content || replying) return;
  input.value = "";
  setReplying(new AbortController());
  const turn = [...messages, { role: "user", content }];
  const [question, thought] = [say("user plain", content), say("faint plain")];
  const reply = new Markdown(say("assistant"), keepAtEnd);
  try {
    for await (const { delta, finish_reason: reason } of generate(turn, replying.signal)) {
      if (delta.reasoning_content) keepAtEnd(() => thought.append(delta.reasoning_content));
      reply.append(delta.content);
      if (reason === "abort") say("warn", "An operator aborted the request.");
      if (reason === "length") say("warn", "The context is full. Clear the chat to go on.");
    }
  } catch (error) {
    if (error.name !== "AbortError") say("bad", error.message);
  }
  if (question.isConnected && reply.text) {
    messages = [...turn, { role: "assistant", content: reply.text }];
  } else if (question.isConnected) {
    input.value ||= content; // to try again
  }
  setReplying(null);
};

input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};

byId("stop").onclick = () => replying?.abort();

byId("clear").onclick = () => {
  replying?.abort();
  messages = [];
  log.replaceChildren();
};

async function* generate(turn, signal) {
  const body = { messages: turn, stream: true };
  const response = await call("POST", "v1/chat/completions", { body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection broke during the reply.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      const data = line.slice("data: ".length);
      if (data === "[DONE]") return;
      const { error, choices } = JSON.parse(data);
      if (error) throw new Error(error.message);
      yield* choices;
    }
  }
}

function say(className, text) {
  const bubble = log.appendChild(element("div", { className }, text));
  log.scrollTop = log.scrollHeight;
  return bubble;
}

// The log follows the reply, unless the user has scrolled up.
function keepAtEnd(change) {
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 20;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

function setReplying(controller) {
  replying = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}
