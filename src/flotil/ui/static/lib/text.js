/** Word counts and states, and match a search. */

/**
 * @param {number} count
 * @param {string} noun
 */
export function pluralize(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {string} text */
export function capitalize(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/**
 * Give a reason such as "AwaitingApproval" as "Awaiting approval".
 *
 * @param {string} reason
 */
export function spaced(reason) {
  return capitalize(reason.replace(/(?<=[a-z])[A-Z]/g, (letter) => ` ${letter.toLowerCase()}`));
}

/** @param {string} query */
export function searchTerms(query) {
  return query.toLowerCase().split(/\s+/).filter(Boolean);
}

/**
 * @param {string[]} terms
 * @param {(string | null | undefined)[]} texts
 */
export function matches(terms, texts) {
  if (!terms.length) return true;
  const text = texts.join(" ").toLowerCase();
  return terms.every((term) => text.includes(term));
}

/** Compares names so that edge-9 comes before edge-10. */
export const compareNames = new Intl.Collator("en", { numeric: true }).compare;
