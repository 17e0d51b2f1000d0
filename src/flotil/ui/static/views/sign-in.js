/** The page for someone who is not signed in. It keeps the URL, so they return to their view. */

import { ApiError } from "../api/client.js";
import { session, signIn } from "../api/session.js";
import { banner, errorBanner } from "../components/states.js";
import { prose } from "../components/text.js";
import { h } from "../lib/dom.js";
import { redraw } from "../lib/redraw.js";
import { queryString } from "../lib/router.js";
import { logo } from "./shell.js";

const ENDINGS = new Map([
  ["session-expired", "Your sign-in has expired."],
  ["oidc-denied", "Your identity provider refused the sign-in."],
  ["oidc-failed", "The sign-in with your identity provider failed. Try again."],
  ["oidc-untrusted", "The hub does not accept your identity provider's tokens. Ask its admin."],
]);

/** @type {{busy?: boolean, error?: ApiError}} */
let attempt = {};

export function signInPage() {
  const { current, error, ended } = session;
  if (!current) return frame(error ? errorBanner(error) : h("p.muted", null, "Connecting…"));
  const { methods } = current;
  const ending = ENDINGS.get(ended);
  const href = `/auth/login${queryString({ next: location.hash })}`;
  const link =
    "Open the link that `flotil ui` printed. It holds a token that is new at each start.";
  return frame([
    h("h1", null, "Sign in to flotil"),
    attempt.error ? errorBanner(attempt.error) : ending && banner("warning", "warning", ending),
    methods.includes("link")
      ? h("p.muted", null, prose(link))
      : h("p.muted", null, "You will see and do what your own rights on the hub allow."),
    methods.includes("oidc") && h("a.button.primary", { href }, "Sign in with single sign-on"),
    methods.includes("token") && tokenForm(!methods.includes("oidc")),
  ]);
}

/** @param {import("../lib/dom.js").Child} content */
function frame(content) {
  return h("main.sign-in", null, h("div.card.stack", null, logo(), content));
}

/** @param {boolean} alone */
function tokenForm(alone) {
  const input = h("input", {
    type: "password",
    name: "token",
    required: true,
    autocomplete: "off",
    mounted: (/** @type {HTMLElement} */ element) => alone && element.focus(),
  });
  return h(
    "form.stack",
    { onsubmit: submit },
    !alone && h("p.divider", null, "or"),
    h("label.field", null, "Kubernetes token", input),
    h("button.button", { class: alone && "primary", "aria-disabled": !!attempt.busy }, "Sign in"),
    h("small", null, prose("For a ServiceAccount, `kubectl create token NAME` prints one.")),
  );
}

/** @param {SubmitEvent & {target: HTMLFormElement}} event */
async function submit(event) {
  event.preventDefault();
  if (attempt.busy) return;
  attempt = { busy: true };
  redraw();
  try {
    await signIn(String(new FormData(event.target).get("token")).trim());
    attempt = {};
  } catch (error) {
    attempt = { error: ApiError.from(error) };
  }
  redraw();
}
