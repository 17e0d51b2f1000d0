/** Show a state as a shape, a word and a colour together. */

import { h } from "../lib/dom.js";
import { spaced } from "../lib/text.js";
import { duration, secondsSince } from "../lib/time.js";
import { icon } from "./icon.js";

/** @import {Cell, Severity, Status, Versioned} from "../api/types.js" */
/** @import {IconName} from "./icon.js" */

/** @typedef {{state: string, severity: Severity | "idle"}} Shown */

/** @type {Severity[]} */
const WORST_FIRST = ["error", "unknown", "warning", "progress", "ok"];

/** @type {Record<Shown["severity"], IconName>} */
const BY_SEVERITY = {
  error: "cross",
  unknown: "question",
  warning: "warning",
  progress: "sync",
  ok: "check",
  idle: "clock",
};

/** @type {Map<string, IconName>} */
const BY_STATE = new Map([
  ["Unreachable", "offline"],
  ["Drifted", "drift"],
  ["AwaitingApproval", "gate"],
  ["Suspended", "pause"],
  ["Paused", "pause"],
  ["RolledBack", "undo"],
  ["Soaking", "clock"],
  ["Pending", "clock"],
  ["Waiting", "clock"],
  ["Absent", "absent"],
  ["Deselected", "absent"],
  ["Removed", "absent"],
  ["Skipped", "absent"],
]);

/** @param {Status} status The lower, the worse. */
export function rank({ severity }) {
  return WORST_FIRST.indexOf(severity);
}

/** @param {Shown} status */
export function stateWord({ state, severity }) {
  return state === "Ready" && severity === "unknown" ? "Was ready" : spaced(state);
}

/** @param {Shown} status */
export function statusIcon({ state, severity }) {
  return icon(BY_STATE.get(state) ?? BY_SEVERITY[severity]);
}

/** @param {Shown} status */
export function badge(status, label = stateWord(status)) {
  return h("span.badge", { class: status.severity }, statusIcon(status), label);
}

/** @param {Shown} status */
export function mark(status) {
  const label = stateWord(status);
  const props = { class: status.severity, role: "img", "aria-label": label, title: label };
  return h("span.mark", props, statusIcon(status));
}

/** @param {Versioned} subject */
export function versionOf({ version, commit, revision }) {
  return version || commit?.slice(0, 7) || revision || "";
}

/**
 * Say what a cell's state leaves out.
 *
 * @param {Cell} cell
 */
export function remarks(cell) {
  if (cell.staleSince) return [`${duration(secondsSince(cell.staleSince))} old`];
  return [
    cell.drift === "Drifted" && cell.state !== "Drifted" ? "drifted" : "",
    cell.pending && cell.state !== "Pending" ? "update pending" : "",
  ].filter(Boolean);
}

/** @param {Cell} cell */
export function describeCell(cell) {
  return [stateWord(cell), ...remarks(cell)].join(", ");
}

/**
 * A bar with a part for each state. The text beside it must give the same numbers.
 *
 * @param {{severity: Shown["severity"], count: number}[]} parts
 */
export function meter(parts) {
  const drawn = parts
    .filter(({ count }) => count > 0)
    .map(({ severity, count }) => h("span", { class: severity, vars: { count } }));
  return h("span.meter", { "aria-hidden": true }, drawn);
}
