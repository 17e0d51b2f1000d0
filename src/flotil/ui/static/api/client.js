/** Send requests to the dashboard's server, and turn each failure into an ApiError. */

import { stored } from "../lib/storage.js";
import { setClock } from "../lib/time.js";

/** @import {Problem} from "./types.js" */

export class ApiError extends Error {
  /**
   * @param {number} status Zero if the server did not answer.
   * @param {Problem} problem
   */
  constructor(status, { code, message, remedy }) {
    super(message);
    this.status = status;
    this.code = code;
    this.remedy = remedy;
  }

  /** @param {unknown} error */
  static from(error) {
    if (error instanceof ApiError) return error;
    return new ApiError(0, {
      code: "no-answer",
      message: "The dashboard's server does not answer.",
      remedy: "Check that it is running, and that you are online.",
    });
  }
}

/** @type {(error: ApiError) => void} */
let signedOut = () => {};

/** @param {(error: ApiError) => void} callback */
export function onSignedOut(callback) {
  signedOut = callback;
}

/**
 * @param {string} path
 * @param {RequestInit & {headers?: Record<string, string>}} options
 */
export async function request(path, options = {}) {
  const token = stored("token");
  const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(`/api/${path}`, { ...options, headers });
  setClock(response.headers.get("Date") ?? "");
  if (response.ok || response.status === 304) return response;
  // A proxy in front of the server may answer with a page of its own.
  const body = await response.json().catch(() => null);
  const message = `The server answered with status ${response.status}.`;
  const error = new ApiError(response.status, body?.error ?? { code: "no-answer", message });
  if (response.status === 401 && path !== "session") signedOut(error);
  throw error;
}

/**
 * @template Reply
 * @param {"POST" | "DELETE"} method
 * @param {string} path
 * @param {object} body
 * @returns {Promise<Reply>}
 */
export async function send(method, path, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return (await request(path, { method, headers, body: JSON.stringify(body) })).json();
}
