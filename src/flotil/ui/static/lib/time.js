/** Tell ages by the server's clock, since the browser's may be wrong. */

let offset = 0;

/** @param {string} serverTime The `Date` header of a response. */
export function setClock(serverTime) {
  const found = Date.parse(serverTime) - Date.now();
  // The header counts whole seconds, so a small difference means nothing.
  if (Math.abs(found - offset) > 2000) offset = found;
}

export function serverNow() {
  return new Date(Date.now() + offset).toISOString();
}

/**
 * @param {string} time
 * @returns {number} Negative for a time to come.
 */
export function secondsSince(time) {
  return (Date.now() + offset - Date.parse(time)) / 1000;
}

/** @param {number} seconds */
export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 60) return `${whole} s`;
  if (whole < 2 * 3600) return `${Math.floor(whole / 60)} min`;
  if (whole < 2 * 86400) return `${Math.floor(whole / 3600)} h`;
  return `${Math.floor(whole / 86400)} days`;
}

/** @param {string} time */
export function ago(time) {
  const seconds = secondsSince(time);
  return seconds < 5 ? "just now" : `${duration(seconds)} ago`;
}
