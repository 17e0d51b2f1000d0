/** Know who is signed in, and sign in and out. */

import { redraw } from "../lib/redraw.js";
import { store } from "../lib/storage.js";
import { ApiError, onSignedOut, request, send } from "./client.js";
import { forget } from "./documents.js";

/** @import {Session} from "./types.js" */

const RETRY = 2_000;

/**
 * `error` is why the session could not be read, and `ended` the code of why there is none.
 *
 * @type {{current?: Session, error?: ApiError, ended: string}}
 */
export const session = { ended: "" };

export function startSession() {
  const query = new URLSearchParams(location.search);
  const token = query.get("token");
  if (token) store("token", token);
  session.ended = query.get("error") ?? "";
  // The server gives this page for any path, so /bundles/team/shop names a view too.
  const view = location.hash || (location.pathname === "/" ? "" : `#${location.pathname}`);
  history.replaceState(null, "", `/${view}`);
  onSignedOut(() => {
    if (!session.current?.signedIn) return;
    const nobody = { signedIn: false, user: null, source: null, token: null };
    adopt({ ...session.current, ...nobody }, "session-expired");
  });
  read();
}

async function read() {
  try {
    adopt(await (await request("session")).json(), session.ended);
  } catch (error) {
    session.error = ApiError.from(error);
    setTimeout(read, RETRY);
    redraw();
  }
}

/** @param {string} token */
export async function signIn(token) {
  adopt(await send("POST", "session", { token }), "");
}

export async function signOut() {
  adopt(await send("DELETE", "session"), "");
}

/**
 * @param {Session} current
 * @param {string} ended
 */
function adopt(current, ended) {
  if (current.token) store("token", current.token);
  Object.assign(session, { current, ended, error: undefined });
  forget();
  redraw();
}
