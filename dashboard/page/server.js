// Requests to the server, with the API key if it wants one. Paths are relative, so a proxy may add a prefix.

import { byId } from "./dom.js";
import { recall, remember } from "./remembered.js";

/** Longer than a pause at the server. */
const TIMEOUT_MS = 12_000;

const CUT_OFF = "the answer was cut off, because the connection to the server was lost";

/** @type {Promise<void> | null} Shared by all requests that are waiting for the key. */
let asking = null;

byId("forget-key").onclick = () => {
  remember("key", "");
  location.reload();
};
byId("key-dialog").oncancel = (/** @type {Event} */ event) => event.preventDefault();

/** @param {boolean} refused Whether a key was tried. */
function askForKey(refused) {
  asking ??= new Promise((resolve) => {
    byId("key-error").textContent = refused ? "The server refused that key." : "";
    byId("key-dialog").showModal();
    byId("key-form").onsubmit = (/** @type {Event} */ event) => {
      event.preventDefault();
      remember("key", byId("key").value.trim());
      byId("key").value = "";
      byId("key-dialog").close();
      asking = null;
      resolve();
    };
  });
  return asking;
}

/**
 * Throws in plain words what a browser calls "Failed to fetch", "signal timed out" or "Unexpected token".
 * @param {Error} error
 * @returns {never}
 */
function explain(error) {
  if (error.name === "TimeoutError") throw new Error(`the server has not answered in ${TIMEOUT_MS / 1000} seconds`);
  if (error.name === "SyntaxError") throw new Error("something other than brood has answered at this address");
  throw new Error("the server cannot be reached");
}

/**
 * @param {string} path
 * @param {AbortSignal[]} signals Any of them stops it.
 * @param {string} [post] The body, if it is a POST. An answer to that may take any time.
 * @returns {Promise<Response>} A good one. Any other is thrown, with the server's own words.
 */
async function request(path, signals, post) {
  for (;;) {
    const key = recall("key");
    const headers = {
      ...(key && { authorization: `Bearer ${key}` }),
      ...(post && { "content-type": "application/json" }),
    };
    const signal = AbortSignal.any(post ? signals : [...signals, AbortSignal.timeout(TIMEOUT_MS)]);
    const response = await fetch(path, { method: post ? "POST" : "GET", headers, body: post, signal }).catch(explain);
    byId("forget-key").hidden = !key || response.status === 401;
    if (response.ok) return response;
    if (response.status !== 401) {
      const said = await response
        .json()
        .then((body) => body.error.message)
        .catch(() => null);
      throw new Error(said ?? `the server answered ${response.status} ${response.statusText}`);
    }
    if (key === recall("key")) await askForKey(key !== "");
  }
}

/**
 * @param {string} path
 * @param {AbortSignal} [signal]
 * @returns {Promise<any>}
 */
export const get = async (path, signal) => (await request(path, signal ? [signal] : [])).json().catch(explain);

/** @param {string} json */
function parse(json) {
  try {
    return JSON.parse(json);
  } catch (error) {
    explain(/** @type {Error} */ (error));
  }
}

/**
 * Posts to one of OpenAI's routes, and yields the chunks of its stream. One that is cut short throws.
 * @param {string} path
 * @param {object} body
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<any>}
 */
export async function* stream(path, body, signal) {
  const response = await request(path, [signal], JSON.stringify({ ...body, stream: true }));
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ;) {
    const piece = await reader?.read().catch(() => null);
    if (!piece || piece.done) throw new Error(CUT_OFF);
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
