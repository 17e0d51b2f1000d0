/** The frame around every page: navigation, the state of the connection, and the user. */

import { ApiError } from "../api/client.js";
import { live } from "../api/live.js";
import { signOut } from "../api/session.js";
import { icon } from "../components/icon.js";
import { staleBanner } from "../components/states.js";
import { announce, toast } from "../components/toast.js";
import { h } from "../lib/dom.js";
import { links } from "../lib/links.js";
import { route } from "../lib/router.js";
import { capitalize } from "../lib/text.js";
import { isDark, toggleTheme } from "../lib/theme.js";

/** @import {Session} from "../api/types.js" */
/** @import {Child} from "../lib/dom.js" */

/** @typedef {{title: string, content: Child}} Page */

export function logo() {
  return h("img.logo", { src: "/static/logo.svg", alt: "", width: 26, height: 26 });
}

/**
 * @param {Session} session
 * @param {Page} page
 */
export function shell(session, page) {
  const { section, id } = route() ?? {};
  const skip = { type: "button", onclick: () => document.querySelector("main")?.focus() };
  const lost = "The dashboard's server does not answer. Reconnecting…";
  return [
    h("button.button.skip", skip, "Skip to the content"),
    topBar(session, section === "clusters"),
    h(
      "main",
      { tabindex: -1 },
      live.lostSince && staleBanner(live.lostSince, lost),
      h("div.stack", { key: `${section}/${id}`, class: live.lostSince && "stale" }, page.content),
    ),
    toast(),
  ];
}

/**
 * @param {Session} session
 * @param {boolean} inClusters
 */
function topBar({ source, user, methods, version }, inClusters) {
  const current = (/** @type {boolean} */ is) => (is ? "page" : null);
  const theme = isDark() ? "Use the light theme" : "Use the dark theme";
  const leave = () => signOut().catch((error) => announce("error", ApiError.from(error).message));
  return h(
    "header.top-bar",
    null,
    h(
      "a.brand",
      { href: links.fleet(), title: `flotil ${version}` },
      logo(),
      h("span", null, "flotil"),
    ),
    h(
      "nav.tabs",
      { "aria-label": "Main" },
      h("a", { href: links.fleet(), "aria-current": current(!inClusters) }, "Fleet"),
      h("a", { href: links.clusters(), "aria-current": current(inClusters) }, "Clusters"),
    ),
    source &&
      h("span.source", null, `${capitalize(source.mode)} `, h("strong", null, source.title)),
    live.lostSince
      ? h("span.badge.unknown", null, icon("offline"), "Offline")
      : h("span.live", null, "Live"),
    user && h("span.user", null, user),
    iconButton(isDark() ? "sun" : "moon", theme, toggleTheme),
    !methods.includes("link") && iconButton("leave", "Sign out", leave),
  );
}

/**
 * @param {import("../components/icon.js").IconName} name
 * @param {string} label
 * @param {() => void} onclick
 */
function iconButton(name, label, onclick) {
  const props = { type: "button", "aria-label": label, title: label, onclick };
  return h("button.button.quiet", props, icon(name));
}
