/** What is shown in place of content, or above it: loading, empty, failed and stale. */

import { refresh } from "../api/documents.js";
import { live } from "../api/live.js";
import { h } from "../lib/dom.js";
import { capitalize } from "../lib/text.js";
import { duration, secondsSince } from "../lib/time.js";
import { icon } from "./icon.js";
import { prose } from "./text.js";

/** @import {Loaded} from "../api/documents.js" */
/** @import {Problem, Severity} from "../api/types.js" */
/** @import {Child} from "../lib/dom.js" */
/** @import {IconName} from "./icon.js" */

/** A document is fetched every few seconds, so after this many something is wrong. */
const FRESH_FOR = 30;

/** @type {Map<string, [IconName, string]>} */
const FAILURES = new Map([
  ["forbidden", ["gate", "You may not see this"]],
  ["not-found", ["question", "Not found"]],
  ["unreachable", ["offline", "The cluster is unreachable"]],
  ["no-answer", ["offline", "No connection"]],
]);

export function loadingState(label = "Loading…") {
  const bars = [1, 2, 3, 4].map(() => h("span"));
  return h("div.loading", { role: "status" }, h("p", null, label), bars);
}

/**
 * @param {IconName} name
 * @param {string} title
 * @param {Child} [text]
 * @param {Child} [action]
 */
export function emptyState(name, title, text, action) {
  return h("div.empty", null, icon(name), h("h2", null, title), text && h("p", null, text), action);
}

/** @param {Problem} problem */
export function errorState({ code, message, remedy }) {
  const [name, title] = FAILURES.get(code) ?? ["warning", "This could not be read"];
  return h(
    "div.empty",
    { role: "alert" },
    icon(name),
    h("h2", null, title),
    h("p", null, prose(message)),
    remedy && h("p", null, prose(remedy)),
    h("button.button", { type: "button", onclick: refresh }, "Try again"),
  );
}

/**
 * @param {Severity} severity
 * @param {IconName} name
 * @param {Child} text
 * @param {Child} [action]
 */
export function banner(severity, name, text, action) {
  const role = severity === "error" ? "alert" : null;
  return h("div.banner", { class: severity, role }, icon(name), h("div", null, text), action);
}

/** @param {Problem} problem */
export function errorBanner({ message, remedy }) {
  const text = [h("strong", null, prose(message)), remedy && h("span.line", null, prose(remedy))];
  return banner("error", "warning", text);
}

/**
 * @param {string} since
 * @param {string} cause
 */
export function staleBanner(since, cause = "") {
  const old = duration(secondsSince(since));
  const age = h("strong", null, `This may be out of date. It was last updated ${old} ago.`);
  return banner("unknown", "clock", [age, cause && ` ${capitalize(cause)}`]);
}

/**
 * Draw a document, or else say why there is none. One that is out of date says so, and is faded.
 *
 * @template {object} Data
 * @param {Loaded<Data>} loaded
 * @param {(data: Data) => Child} view
 * @returns {Child}
 */
export function whenLoaded({ data, error, fetched }, view) {
  if (!data) return error ? errorState(error) : loadingState();
  const own = "staleSince" in data && typeof data.staleSince === "string" ? data.staleSince : "";
  const behind = fetched && (error || secondsSince(fetched) > FRESH_FOR);
  const since = own || (behind && !live.lostSince ? fetched : "");
  return [
    since && staleBanner(since, error?.message),
    h("div.stack", { class: since && "stale" }, view(data)),
  ];
}
