/** How a rollout's stages and the steps of a move or pivot are marked. */

/** @import {Shown} from "./status.js" */

/** @type {Map<string, Shown["severity"]>} */
const SEVERITIES = new Map([
  ["Done", "ok"],
  ["Running", "progress"],
  ["Soaking", "progress"],
  ["AwaitingApproval", "warning"],
  ["Blocked", "error"],
]);

/**
 * @param {{state: string}} step
 * @returns {Shown}
 */
export function stepStatus({ state }) {
  return { state, severity: SEVERITIES.get(state) ?? "idle" };
}
