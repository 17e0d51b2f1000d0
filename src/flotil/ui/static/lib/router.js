/** Keep the view and its filters in the URL's fragment, as in `#/bundles/team/shop?tab=history`. */

import { redrawNow } from "./redraw.js";

/** @typedef {Record<string, string | number | null | undefined>} Query */

function parts() {
  const [path, ...search] = location.hash.replace(/^#\/?/, "").split("?");
  return { path, params: new URLSearchParams(search.join("?")) };
}

/**
 * Give a query string with its question mark. An empty value removes a parameter.
 *
 * @param {Query} query
 */
export function queryString(query, params = new URLSearchParams()) {
  for (const [name, value] of Object.entries(query)) {
    if (value || value === 0) params.set(name, String(value));
    else params.delete(name);
  }
  return params.size ? `?${params}` : "";
}

/**
 * @param {string} section
 * @param {string} id
 * @param {Query} query
 */
export function urlOf(section, id = "", query = {}) {
  const path = id ? `/${id.split("/").map(encodeURIComponent).join("/")}` : "";
  return `#/${section}${path}${queryString(query)}`;
}

/**
 * The current URL with some parameters changed.
 *
 * @param {Query} query
 */
export function withQuery(query) {
  const { path, params } = parts();
  return `#/${path}${queryString(query, params)}`;
}

/** @param {string} name */
export function param(name) {
  return parts().params.get(name) ?? "";
}

/** The first segment of the path, and the rest, which is an ID. Null if it cannot be decoded. */
export function route() {
  try {
    const [section, ...id] = parts().path.split("/").map(decodeURIComponent);
    return { section, id: id.join("/") };
  } catch {
    return null;
  }
}

/** @param {string} url */
export function navigate(url) {
  const from = parts().path;
  if (url !== location.hash) history.pushState(null, "", url);
  redrawNow();
  if (parts().path !== from) {
    scrollTo(0, 0);
    document.querySelector("main")?.focus({ preventScroll: true });
  }
}

/**
 * Change a filter without adding to the browser's history.
 *
 * @param {Query} query
 */
export function setQuery(query) {
  history.replaceState(null, "", withQuery(query));
  redrawNow();
}

export function startRouter() {
  addEventListener("popstate", redrawNow);
  addEventListener("click", (event) => {
    const link = event.target instanceof Element ? event.target.closest('a[href^="#/"]') : null;
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    navigate(link.getAttribute("href") ?? "");
  });
}
