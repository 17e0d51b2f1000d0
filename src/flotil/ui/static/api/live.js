/** Follow the server's stream of events, refresh the view at each, and notice when it is lost. */

import { redraw } from "../lib/redraw.js";
import { serverNow } from "../lib/time.js";
import { request } from "./client.js";
import { refresh } from "./documents.js";

/** The server sends an event at least every 5 s. */
const SILENCE = 15_000;
const RETRY = 2_000;

/** `lostSince` is the time of the last event, if the stream has broken since. */
export const live = { lostSince: "" };

/** @type {AbortController | undefined} */
let following;
let lastEvent = "";

/**
 * A hidden tab should not follow, because browsers allow only six connections to one server.
 *
 * @param {boolean} wanted
 */
export function follow(wanted) {
  if (wanted && !following) {
    following = new AbortController();
    lastEvent ||= serverNow();
    keepListening(following.signal);
  } else if (!wanted) {
    following?.abort();
    following = undefined;
    live.lostSince = "";
  }
}

/** @param {AbortSignal} stopped */
async function keepListening(stopped) {
  while (!stopped.aborted) {
    // However it ends, the next request tells an expired sign-in from a lost server.
    await listen(stopped).catch(() => {});
    if (stopped.aborted) return;
    live.lostSince = lastEvent;
    refresh();
    redraw();
    await new Promise((resolve) => setTimeout(resolve, RETRY));
  }
}

/**
 * This uses fetch because an EventSource cannot send the link's token.
 *
 * @param {AbortSignal} stopped
 */
async function listen(stopped) {
  const silent = new AbortController();
  let timer = setTimeout(() => silent.abort(), SILENCE);
  try {
    const { body } = await request("events", { signal: AbortSignal.any([stopped, silent.signal]) });
    const reader = body?.getReader();
    while (reader && !(await reader.read()).done) {
      clearTimeout(timer);
      timer = setTimeout(() => silent.abort(), SILENCE);
      lastEvent = serverNow();
      live.lostSince = "";
      refresh();
    }
  } finally {
    clearTimeout(timer);
  }
}
