/** Keep values in the browser's storage or, where that is blocked, until the page is closed. */

/** @type {Map<string, string>} */
const fallback = new Map();

/** @param {string} name */
export function stored(name) {
  try {
    return fallback.get(name) ?? localStorage.getItem(`flotil-${name}`) ?? "";
  } catch {
    return "";
  }
}

/**
 * @param {string} name
 * @param {string} value
 */
export function store(name, value) {
  try {
    localStorage.setItem(`flotil-${name}`, value);
  } catch {
    fallback.set(name, value);
  }
}
