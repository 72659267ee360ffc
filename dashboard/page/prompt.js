// The prompt box, a client of the server's OpenAI routes like any other.

import { byId, make, onPress, passage, press } from "./dom.js";
import { counted, grouped, short } from "./format.js";
import { get, stream } from "./server.js";

/** A fast model sends thousands of tokens a second, and laying the page out for each would freeze it. */
const SHOW_EVERY_MS = 50;

/** @type {Map<string, boolean>} Each model, and whether it can chat. */
let models = new Map();
/** @type {"chat" | "complete"} What the user prefers, for models that can do both. */
let preferred = "chat";
/** @type {{role: string, content: string}[]} */
let conversation = [];
/** @type {AbortController | null} Stops the answer that is coming in. */
let running = null;

const [form, picker, prompt, answer] = ["ask", "model", "prompt", "answer"].map(byId);
const chats = () => preferred === "chat" && models.get(picker.value) === true;

onPress(byId("mode"), (mode) => {
  preferred = mode;
  clear();
});
picker.onchange = byId("clear").onclick = clear;
prompt.onkeydown = (/** @type {KeyboardEvent} */ event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !running) form.requestSubmit();
};
form.onsubmit = (/** @type {Event} */ event) => {
  event.preventDefault();
  void ask();
};
byId("send").onclick = (/** @type {Event} */ event) => {
  if (!running) return;
  event.preventDefault();
  running.abort();
};

/** @param {Fleet | null} fleet */
export async function showPrompt(fleet) {
  form.hidden = !fleet;
  const names = fleet?.models ?? [];
  if (names.length !== models.size || names.some((name) => !models.has(name))) {
    /** @type {{data: {id: string, chat?: boolean}[]}} */
    const { data } = await get("v1/models");
    const chosen = picker.value;
    models = new Map(data.map((model) => [model.id, model.chat === true]));
    picker.replaceChildren(...data.map((model) => new Option(model.id, model.id, false, model.id === chosen)));
  }
  showControls();
}

function showControls() {
  picker.hidden = models.size === 0;
  byId("mode").hidden = !models.get(picker.value);
  press(byId("mode"), preferred);
  prompt.placeholder =
    models.size === 0 ? "No model is served yet" : chats() ? "A message" : "Text for the model to continue";
  byId("send").textContent = running ? "Stop" : chats() ? "Send" : "Generate";
  byId("send").disabled = !running && models.size === 0;
}

function clear() {
  running?.abort();
  conversation = [];
  answer.replaceChildren();
  byId("ask-facts").textContent = "";
  showControls();
}

async function ask() {
  const [chat, model, said, text] = [chats(), picker.value, prompt.value, new Text()];
  const [earlier, message] = [conversation, { role: "user", content: said }];
  if (chat) answer.append(passage("You", "", said, false), passage(model, "", text, true));
  else answer.replaceChildren(passage(model, said, text, true));
  if (chat) prompt.value = "";
  const controller = (running = new AbortController());
  showControls();
  try {
    await generate(
      chat ? { model, messages: [...earlier, message] } : { model, prompt: said },
      text,
      controller.signal,
    );
  } catch (error) {
    if (!controller.signal.aborted) answer.append(make("p.error", /** @type {Error} */ (error).message));
    prompt.value ||= text.data ? "" : said;
  }
  if (chat && text.data) earlier.push(message, { role: "assistant", content: text.data });
  answer.scrollTop = answer.scrollHeight;
  running = null;
  showControls();
}

/**
 * @param {object} request
 * @param {Text} text Grows as the answer comes.
 * @param {AbortSignal} signal
 */
async function generate(request, text, signal) {
  const path = "messages" in request ? "v1/chat/completions" : "v1/completions";
  const sampling = { max_tokens: byId("max-tokens").valueAsNumber, temperature: byId("temperature").valueAsNumber };
  const body = { ...request, ...sampling, stream_options: { include_usage: true } };
  const began = performance.now();
  let [unshown, facts, step] = ["", "", /** @type {number | null} */ (null)];
  const show = () => {
    const following = !text.data || answer.scrollHeight - answer.scrollTop - answer.clientHeight < 40;
    text.appendData(unshown);
    unshown = "";
    if (following) answer.scrollTop = answer.scrollHeight;
    if (!signal.aborted)
      byId("ask-facts").textContent = [step !== null && `at step ${grouped(step)}`, facts].filter(Boolean).join("; ");
  };
  const showing = setInterval(show, SHOW_EVERY_MS);
  try {
    for await (const { choices, usage, ...chunk } of stream(path, body, signal)) {
      unshown += choices[0]?.text ?? choices[0]?.delta?.content ?? "";
      step = chunk.step ?? step;
      if (usage) facts = pace(usage.completion_tokens, (performance.now() - began) / 1000);
    }
  } finally {
    clearInterval(showing);
    show();
  }
}

/**
 * @param {number} tokens
 * @param {number} seconds
 */
const pace = (tokens, seconds) => `${counted(tokens, "token")}, ${short(tokens / seconds)} a second`;
