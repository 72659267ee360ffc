// Builds elements. Text only ever enters the page as text nodes, and the page's policy refuses markup from a string.

/** @typedef {Node | string | null | false} Child */

/**
 * @param {string} id
 * @returns {any} The page's own element, of whatever kind it is there.
 */
export const byId = (id) => document.getElementById(id);

/**
 * @param {string} selector A tag, and its classes after dots.
 * @param {Child[]} children
 * @returns {any}
 */
export function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".").filter(Boolean);
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.filter((child) => child !== null && child !== false));
  return element;
}

/** @type {WeakMap<Element, string>} */
const shown = new WeakMap();

/**
 * Replaces what an element holds only if `facts` have changed, so that a refresh keeps the user's selection and focus.
 * @param {Element} element
 * @param {unknown} facts
 * @param {() => (Node | string)[]} build
 */
export function fill(element, facts, build) {
  const key = JSON.stringify(facts);
  if (shown.get(element) === key) return;
  shown.set(element, key);
  element.replaceChildren(...build());
}

/**
 * @param {string[]} headings One that starts with `>` heads a column of numbers.
 * @param {HTMLElement[][]} rows
 * @returns {HTMLElement}
 */
export function table(headings, rows) {
  const heading = (/** @type {string} */ text) =>
    text[0] === ">" ? make("th.number", text.slice(1)) : make("th", text);
  const body = rows.map((cells) => make("tr", ...cells));
  return make("table", make("thead", make("tr", ...headings.map(heading))), make("tbody", ...body));
}

/**
 * Shows which button of a switch is chosen.
 * @param {Element} group
 * @param {string} value
 */
export function press(group, value) {
  for (const button of group.querySelectorAll("button")) button.ariaPressed = String(button.value === value);
}

/**
 * @param {Element} group
 * @param {(value: any) => void} choose
 */
export function onPress(group, choose) {
  for (const button of group.querySelectorAll("button")) button.onclick = () => choose(button.value);
}

/**
 * A box of a model's text, after the text that it was given.
 * @param {string} label
 * @param {string} given
 * @param {Node | string} text
 * @param {boolean} fromModel
 * @returns {HTMLElement}
 */
export function passage(label, given, text, fromModel) {
  const parts = [make("small", label), make("span.given", given), make("span.text", text)];
  return make(fromModel ? "div.passage.model" : "div.passage", ...parts);
}
