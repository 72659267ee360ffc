// Requests to the server, with the API key if it wants one. Paths are relative, so a proxy may add a prefix.

import { byId } from "./dom.js";
import { recall, remember } from "./remembered.js";

const TIMEOUT_MS = 30_000;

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
 * @param {string} path
 * @param {{body: string, signal: AbortSignal}} [post]
 * @returns {Promise<Response>} A good one. Any other is thrown, with the server's own words.
 */
async function request(path, post) {
  for (;;) {
    const key = recall("key");
    const headers = {
      ...(key && { authorization: `Bearer ${key}` }),
      ...(post && { "content-type": "application/json" }),
    };
    const how = post ? { method: "POST", ...post } : { signal: AbortSignal.timeout(TIMEOUT_MS) };
    const response = await fetch(path, { headers, ...how });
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
 * @returns {Promise<any>}
 */
export const get = async (path) => (await request(path)).json();

/**
 * Posts to one of OpenAI's routes, and yields the chunks of its stream. One that is cut short throws.
 * @param {string} path
 * @param {object} body
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<any>}
 */
export async function* stream(path, body, signal) {
  const response = await request(path, { body: JSON.stringify({ ...body, stream: true }), signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ;) {
    const piece = await reader?.read();
    if (!piece || piece.done) throw new Error("the answer was cut off");
    const lines = (pending + piece.value).split("\n");
    pending = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
