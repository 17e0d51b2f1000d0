/** The words and the icon of each action. */

/** @import {ActionName} from "../api/types.js" */
/** @import {IconName} from "../components/icon.js" */

/**
 * `field` labels the message that the action takes.
 *
 * @type {Record<ActionName, {label: string, icon: IconName, field?: string}>}
 */
export const VERBS = {
  approve: { label: "Approve", icon: "check" },
  resume: { label: "Resume", icon: "play" },
  reconcile: { label: "Reconcile", icon: "sync" },
  suspend: { label: "Suspend", icon: "pause", field: "Reason" },
  rollback: { label: "Roll back", icon: "undo", field: "Message for the history" },
};
