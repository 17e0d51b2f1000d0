/** Take an action through its steps. Only the digest of the preview on screen is ever confirmed. */

import { ApiError, send } from "../api/client.js";
import { refresh } from "../api/documents.js";
import { announce } from "../components/toast.js";
import { redraw } from "../lib/redraw.js";
import { capitalize } from "../lib/text.js";
import { VERBS } from "./verbs.js";

/** @import {ActionRequest, Outcome, Preview} from "../api/types.js" */

/**
 * @typedef {object} Flow
 * @property {number} id
 * @property {ActionRequest} request
 * @property {string} subject
 * @property {"asking" | "planning" | "previewed" | "confirming" | "failed"} step
 * @property {Preview} [preview]
 * @property {ApiError} [error]
 */

/** @type {Flow | null} */
let current = null;
let begun = 0;

export function currentFlow() {
  return current;
}

/**
 * @param {ActionRequest} request
 * @param {string} subject What the action is on, such as "shop on paris".
 */
export function begin(request, subject) {
  current = { id: ++begun, request: { ...request }, subject, step: "asking" };
  // A suspension's reason is part of its digest, so it is asked for first.
  if (request.action !== "suspend") plan(current);
  redraw();
}

/** @param {Flow | null} flow */
export function dismiss(flow = current) {
  if (flow === current) current = null;
}

/** @param {Flow} flow */
export function plan(flow) {
  flow.preview = undefined;
  return attempt(flow, "planning", async () => {
    flow.preview = await send("POST", "actions/preview", flow.request);
    flow.step = "previewed";
  });
}

/** @param {Flow} flow */
export function confirm(flow) {
  return attempt(flow, "confirming", async () => {
    /** @type {Outcome} */
    const outcome = await send("POST", "actions/confirm", {
      ...flow.request,
      digest: flow.preview?.digest,
    });
    if (current === flow) document.querySelector("dialog")?.close();
    announce("ok", `${titleOf(flow)}: ${outcome.message}`);
    refresh();
  });
}

/** @param {Flow} flow */
export function titleOf({ request, subject }) {
  return `${VERBS[request.action].label} ${subject}`;
}

/**
 * @param {Flow} flow
 * @param {Flow["step"]} step
 * @param {() => Promise<void>} work
 */
async function attempt(flow, step, work) {
  Object.assign(flow, { step, error: undefined });
  redraw();
  try {
    await work();
  } catch (thrown) {
    const error = ApiError.from(thrown);
    if (step === "confirming" && error.code === "no-answer") {
      error.remedy =
        "The action may have been carried out all the same. Check before you repeat it.";
    }
    Object.assign(flow, { step: "failed", preview: undefined, error });
    if (current !== flow && step === "confirming") {
      announce("error", `${titleOf(flow)} failed. ${capitalize(error.message)}`);
    }
  }
  redraw();
}
