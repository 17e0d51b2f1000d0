/** Fetch the documents that the views ask for while they are drawn, and keep those up to date. */

import { redraw } from "../lib/redraw.js";
import { queryString } from "../lib/router.js";
import { serverNow } from "../lib/time.js";
import { ApiError, request } from "./client.js";

/** @import {Query} from "../lib/router.js" */
/** @import * as api from "./types.js" */

/**
 * With both `data` and `error`, the data is what was true at `fetched`.
 *
 * @template Data
 * @typedef {{data?: Data, error?: ApiError, fetched?: string}} Loaded
 */
/** @typedef {Loaded<unknown> & {etag?: string, busy?: boolean, outdated?: boolean}} Entry */
/**
 * @typedef {object} Documents
 * @property {api.Overview} overview
 * @property {api.BundleDetail} bundle
 * @property {api.Pending} pending
 * @property {api.History} history
 * @property {api.Diff} diff
 * @property {api.Target} target
 * @property {api.ObjectDetail} object
 * @property {api.Clusters} clusters
 */

const TIMEOUT = 120_000;
/** For this many milliseconds, a view that the user returns to is drawn before it is fetched. */
const KEPT_FOR = 30_000;

/** @type {Map<string, Entry>} */
const entries = new Map();
/** @type {Set<string>} */
let shown = new Set();
/** @type {Set<string>} */
let asked = new Set();

/**
 * @template {keyof Documents} Name
 * @param {Name} name
 * @param {Query} query
 * @returns {Loaded<Documents[Name]>}
 */
export function load(name, query = {}) {
  const path = name + queryString(query);
  const entry = entries.get(path) ?? {};
  if (!entries.has(path) || !(shown.has(path) || asked.has(path))) fetchInto(entry, path);
  entries.set(path, entry);
  asked.add(path);
  return /** @type {Loaded<Documents[Name]>} */ (entry);
}

/** Call this after each drawing. Only what that drawing asked for is kept up to date. */
export function settle() {
  [shown, asked] = [asked, new Set()];
  const oldest = Date.parse(serverNow()) - KEPT_FOR;
  for (const [path, { fetched }] of entries) {
    if (!shown.has(path) && !(fetched && Date.parse(fetched) > oldest)) entries.delete(path);
  }
}

export function refresh() {
  for (const [path, entry] of entries) {
    if (shown.has(path)) fetchInto(entry, path);
  }
}

/** Forget everything, so that the next user sees none of it. */
export function forget() {
  entries.clear();
}

/**
 * @param {Entry} entry
 * @param {string} path
 */
async function fetchInto(entry, path) {
  entry.outdated = entry.busy;
  if (entry.busy) return;
  entry.busy = true;
  try {
    /** @type {Record<string, string>} */
    const headers = entry.etag ? { "If-None-Match": entry.etag } : {};
    const response = await request(path, { headers, signal: AbortSignal.timeout(TIMEOUT) });
    if (response.status !== 304) {
      entry.data = await response.json();
      entry.etag = response.headers.get("ETag") ?? undefined;
    }
    entry.error = undefined;
    entry.fetched = serverNow();
  } catch (thrown) {
    const error = ApiError.from(thrown);
    entry.error = error.code === "loading" && !entry.data ? undefined : error;
    // What is gone, or no longer the user's to see, is not shown as merely old.
    if (error.status >= 400 && error.status < 500) entry.data = entry.etag = undefined;
  }
  entry.busy = false;
  redraw();
  if (entry.outdated && shown.has(path)) fetchInto(entry, path);
}
