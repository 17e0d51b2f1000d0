/** The buttons that begin actions. */

import { icon } from "../components/icon.js";
import { prose } from "../components/text.js";
import { h } from "../lib/dom.js";
import { begin } from "./flow.js";
import { VERBS } from "./verbs.js";

/** @import {Action, ActionRequest} from "../api/types.js" */

/**
 * One that is not allowed can still take the focus, so that its reason is read out.
 *
 * @param {Action} offer
 * @param {Omit<ActionRequest, "action">} request
 * @param {string} subject
 */
export function actionButton(offer, request, subject, label = VERBS[offer.action].label) {
  const { action, allowed, reason } = offer;
  const props = {
    key: action,
    type: "button",
    class: action === "approve" && allowed && "primary",
    "aria-haspopup": "dialog",
    "aria-disabled": !allowed,
    title: allowed ? null : reason,
    onclick: allowed ? () => begin({ action, ...request }, subject) : null,
  };
  return h("button.button", props, icon(VERBS[action].icon), label);
}

/**
 * @param {Action[]} offers
 * @param {Omit<ActionRequest, "action">} request
 * @param {string} subject
 */
export function actionBar(offers, request, subject) {
  const reasons = new Set(offers.flatMap(({ allowed, reason }) => (allowed ? [] : (reason ?? []))));
  const buttons = offers.map((offer) => actionButton(offer, request, subject));
  return h(
    "div.actions",
    null,
    h("div.buttons", { role: "group", "aria-label": "Actions" }, buttons),
    [...reasons].map((reason) => h("small", null, prose(reason))),
  );
}
