// The prompt box, a client of the server's OpenAI routes like any other.

import { byId, fill, make, onPress, passage, press } from "./dom.js";
import { counted, grouped, sentence, short } from "./format.js";
import { get, stream } from "./server.js";

/** A fast model sends thousands of tokens a second, and laying the page out for each would freeze it. */
const SHOW_EVERY_MS = 50;

/** @type {Map<string, boolean>} Each model that is served, and whether it can chat. */
let models = new Map();
/** @type {{name: string, canChat: boolean} | null} The model that the user has chosen or asked. It stays the chosen one
 * while it is not served, as when its worker restarts, so that a conversation never goes on with another. */
let kept = null;
/** @type {"chat" | "complete"} What the user prefers, for models that can do both. */
let preferred = "chat";
/** @type {{role: string, content: string}[]} */
let conversation = [];
/** @type {AbortController | null} Stops the answer that is coming in. */
let running = null;

const [form, picker, prompt, answer] = ["ask", "model", "prompt", "answer"].map(byId);
const canChat = () => models.get(picker.value) ?? kept?.canChat ?? false;
const chats = () => preferred === "chat" && canChat();
const keepModel = () => (kept = { name: picker.value, canChat: canChat() });

onPress(byId("mode"), (mode) => {
  if (mode === preferred) return;
  preferred = mode;
  clear();
});
picker.onchange = () => {
  keepModel();
  clear();
};
byId("clear").onclick = clear;
prompt.onkeydown = (/** @type {KeyboardEvent} */ event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey) && !running) form.requestSubmit();
};
form.onsubmit = (/** @type {Event} */ event) => {
  event.preventDefault();
  if (!running && models.has(picker.value)) void ask();
};
byId("send").onclick = (/** @type {MouseEvent} */ event) => {
  // The first click of two turns Send into Stop, or Stop into Send.
  const isRepeated = event.detail > 1;
  if (isRepeated || running) event.preventDefault();
  if (!isRepeated) running?.abort();
};

/** @param {Fleet | null} fleet Without one nothing can be asked, but what was said stays. */
export async function showPrompt(fleet) {
  form.hidden = !fleet && !answer.hasChildNodes() && !prompt.value;
  const names = fleet?.models ?? [];
  if (names.length !== models.size || names.some((name) => !models.has(name))) {
    /** @type {{data: {id: string, chat?: boolean}[]}} */
    const { data } = fleet ? await get("v1/models") : { data: [] };
    models = new Map(data.map((model) => [model.id, model.chat === true]));
  }
  showControls();
}

function showControls() {
  const chosen = kept?.name ?? picker.value;
  const names = [...new Set([...models.keys(), ...(kept ? [kept.name] : [])])];
  const labels = names.map((name) => (models.has(name) ? name : `${name} (not served now)`));
  fill(picker, labels, () => names.map((name, at) => new Option(labels[at], name, false, name === chosen)));
  picker.hidden = names.length === 0;
  picker.title = picker.value;
  byId("mode").hidden = !canChat();
  press(byId("mode"), preferred);
  form.classList.toggle("chatting", chats());
  prompt.placeholder = picker.hidden ? "No model is served" : chats() ? "A message" : "Text for the model to continue";
  byId("send").textContent = running ? "Stop" : chats() ? "Send" : "Generate";
  byId("send").disabled = !running && !models.has(picker.value);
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
  const reply = passage(model, chat ? "" : said, text, true);
  const mark = (/** @type {string} */ ending) => reply.append(make("small.ending", ending));
  keepModel();
  if (chat) answer.append(passage("You", "", said, false), reply);
  else answer.replaceChildren(reply);
  if (chat) prompt.value = "";
  const controller = (running = new AbortController());
  showControls();
  try {
    const request = chat ? { model, messages: [...earlier, message] } : { model, prompt: said };
    const finishReason = await generate(request, text, controller.signal);
    if (finishReason === "length") mark("Cut at the limit of tokens");
  } catch (error) {
    if (controller.signal.aborted) mark("Stopped");
    else reply.after(make("p.error", sentence(/** @type {Error} */ (error).message)));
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
 * @returns {Promise<string | null>} Why the answer ended.
 */
async function generate(request, text, signal) {
  const path = "messages" in request ? "v1/chat/completions" : "v1/completions";
  const sampling = { max_tokens: byId("max-tokens").valueAsNumber, temperature: byId("temperature").valueAsNumber };
  const body = { ...request, ...sampling, stream_options: { include_usage: true } };
  const began = performance.now();
  let [unshown, facts, step] = ["", "", /** @type {number | null} */ (null)];
  let finishReason = null;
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
      finishReason = choices[0]?.finish_reason ?? finishReason;
      if (usage) facts = pace(usage.completion_tokens, (performance.now() - began) / 1000);
    }
  } finally {
    clearInterval(showing);
    show();
  }
  return finishReason;
}

/**
 * @param {number} tokens
 * @param {number} seconds
 */
const pace = (tokens, seconds) => `${counted(tokens, "token")}, ${short(tokens / seconds)} a second`;
