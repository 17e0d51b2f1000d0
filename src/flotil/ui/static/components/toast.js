/** Tell how an action ended. A failure stays until it is dismissed. */

import { h } from "../lib/dom.js";
import { redraw } from "../lib/redraw.js";
import { icon } from "./icon.js";
import { banner } from "./states.js";
import { prose } from "./text.js";

const SHOWN_FOR = 10_000;

/** @type {{severity: "ok" | "error", text: string} | null} */
let current = null;
let timer = 0;

/**
 * @param {"ok" | "error"} severity
 * @param {string} text
 */
export function announce(severity, text) {
  clearTimeout(timer);
  current = { severity, text };
  if (severity === "ok") timer = setTimeout(clearToast, SHOWN_FOR);
  redraw();
}

function clearToast() {
  current = null;
  redraw();
}

export function toast() {
  const props = { type: "button", "aria-label": "Dismiss", onclick: clearToast };
  const close = h("button.button.quiet", props, icon("cross"));
  const name = current?.severity === "ok" ? "check" : "warning";
  const content = current && banner(current.severity, name, prose(current.text), close);
  return h("div.toast", { role: "status" }, content);
}
