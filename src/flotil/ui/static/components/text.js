/** Small pieces of text that several views show alike. */

import { h } from "../lib/dom.js";
import { links } from "../lib/links.js";
import { ago } from "../lib/time.js";

/** @import {Cluster} from "../api/types.js" */
/** @import {Child} from "../lib/dom.js" */

/** This only marks a Secret as a registration, so it tells no clusters apart. */
const REGISTRATION_LABEL = "argocd.argoproj.io/secret-type";

/**
 * Set what a message has in backticks as code. Nothing else in it has any meaning.
 *
 * @param {string} message
 */
export function prose(message) {
  return message.split(/`([^`]+)`/).map((part, index) => (index % 2 ? code(part) : part));
}

/** @param {string | null | undefined} text */
export function code(text) {
  return text ? h("code", null, text) : null;
}

/** @param {string | null} time */
export function age(time) {
  return time && h("time", { datetime: time, title: new Date(time).toString() }, ago(time));
}

/** @param {[string, Child][]} pairs Those without a value are left out. */
export function facts(pairs) {
  const items = pairs.map(
    ([name, value]) => value && h("div", null, h("dt", null, name), h("dd", null, value)),
  );
  return h("dl.facts", null, items);
}

/** @param {Cluster} cluster */
export function labelsOf({ labels }) {
  return Object.entries(labels ?? {})
    .filter(([key]) => key !== REGISTRATION_LABEL)
    .map(([key, value]) => `${key}=${value}`);
}

/** @param {Cluster} cluster */
export function labelChips(cluster) {
  const chips = labelsOf(cluster).map((label) =>
    h("a.chip", { key: label, href: links.fleet({ label }) }, label),
  );
  return chips.length > 0 && h("span.chips", null, chips);
}

/**
 * Show the first few of a list of chips, and the rest on request.
 *
 * @template Item
 * @param {Item[]} items
 * @param {(item: Item) => Child} chip
 */
export function someChips(items, chip, limit = 6) {
  const shown = items.length > limit + 1 ? limit : items.length;
  const rest = items.slice(shown);
  return h(
    "div.chips",
    null,
    items.slice(0, shown).map(chip),
    rest.length > 0 &&
      h(
        "details.more",
        null,
        h("summary.chip", null, `${rest.length} more`),
        h("div.chips", null, rest.map(chip)),
      ),
  );
}
