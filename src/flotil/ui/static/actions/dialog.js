/** The dialog that shows what an action will do, and asks. */

import { onValue } from "../components/controls.js";
import { groupList } from "../components/diff.js";
import { icon } from "../components/icon.js";
import { banner, errorBanner, loadingState } from "../components/states.js";
import { prose } from "../components/text.js";
import { h } from "../lib/dom.js";
import { redraw } from "../lib/redraw.js";
import { confirm, currentFlow, dismiss, plan, titleOf } from "./flow.js";
import { VERBS } from "./verbs.js";

/** @import {ApiError} from "../api/client.js" */
/** @import {Preview} from "../api/types.js" */
/** @import {Flow} from "./flow.js" */

const OUTDATED = ["plan-changed", "stale-approval"];

export function actionDialog() {
  const flow = currentFlow();
  if (!flow) return null;
  const next = nextStep(flow);
  const props = {
    key: flow.id,
    class: flow.preview?.groups.length ? "wide" : null,
    "aria-labelledby": "dialog-title",
    mounted: (/** @type {HTMLDialogElement} */ dialog) => dialog.showModal(),
    onclose: () => {
      dismiss(flow);
      redraw();
    },
  };
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    if (flow.step === "asking" || flow.step === "failed") plan(flow);
    else if (flow.step === "previewed" && next) confirm(flow);
  };
  const close = { type: "button", onclick: () => document.querySelector("dialog")?.close() };
  const cancels = flow.step !== "confirming" && (next || flow.step === "planning");
  const form = h(
    "form",
    { onsubmit },
    h("h2", { id: "dialog-title" }, icon(VERBS[flow.request.action].icon), titleOf(flow)),
    h("div.stack", { "aria-live": "polite" }, content(flow)),
    h("footer", null, h("button.button", close, cancels ? "Cancel" : "Close"), next),
  );
  return h("dialog", props, form);
}

/**
 * Each step has a button of its own, so that a second click or Enter cannot confirm unseen.
 *
 * @param {Flow} flow
 */
function nextStep({ step, preview, request }) {
  if (step === "asking") return h("button.button.primary", { key: step }, "Preview");
  if (step === "failed") return h("button.button.primary", { key: step }, "Preview again");
  if (!preview?.effects.length || preview.refusal) return null;
  const busy = step === "confirming";
  const props = {
    class: preview.destructive ? "danger" : "primary",
    "aria-disabled": busy,
    onclick: (/** @type {MouseEvent} */ event) => {
      if (event.detail > 1) event.preventDefault();
    },
  };
  return h("button.button", props, busy ? "Working…" : VERBS[request.action].label);
}

/** @param {Flow} flow */
function content(flow) {
  const { step, preview, error, request } = flow;
  const possible = preview && preview.effects.length > 0 && !preview.refusal;
  return [
    step === "planning" && loadingState("Working out what this would do…"),
    error && failure(error),
    preview && previewView(preview),
    (step === "asking" || (possible && request.action === "rollback")) && messageField(flow),
  ];
}

/** @param {ApiError} error */
function failure(error) {
  if (!OUTDATED.includes(error.code)) return errorBanner(error);
  return errorBanner({
    code: error.code,
    message: "Nothing was done, because the plan has changed meanwhile.",
    remedy: "Preview it again to see what it would do now.",
  });
}

/** @param {Preview} preview */
function previewView({ title, effects, notes, groups, destructive, refusal }) {
  const items = effects.map((effect) => h("li", null, prose(effect)));
  return [
    h("p.muted", null, title),
    refusal && errorBanner(refusal),
    destructive && banner("error", "warning", h("strong", null, "This deletes objects.")),
    effects.length > 0 && h("ul.effects", { "aria-label": "Effects" }, items),
    !effects.length && !refusal && banner("progress", "info", "There is nothing to do."),
    notes.map((note) => h("p.muted", null, prose(note))),
    groupList(groups),
  ];
}

/** @param {Flow} flow */
function messageField({ request }) {
  const input = h("input", {
    name: "message",
    value: request.message ?? "",
    maxlength: 200,
    autocomplete: "off",
    oninput: onValue((message) => {
      request.message = message || undefined;
    }),
  });
  return h("label.field", null, `${VERBS[request.action].field} (optional)`, input);
}
