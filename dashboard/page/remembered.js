// What the browser keeps between visits. Where storage is turned off, it lasts as long as the page.

/** @type {Map<string, string>} */
const unstored = new Map();

/**
 * @param {string} name
 * @returns {string} Empty if nothing is kept.
 */
export function recall(name) {
  try {
    return unstored.get(name) ?? localStorage.getItem(`brood.${name}`) ?? "";
  } catch {
    return "";
  }
}

/**
 * @param {string} name
 * @param {string} value Empty to forget.
 */
export function remember(name, value) {
  try {
    if (value) localStorage.setItem(`brood.${name}`, value);
    else localStorage.removeItem(`brood.${name}`);
  } catch {
    unstored.set(name, value);
  }
}
