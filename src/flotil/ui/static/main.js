/** Start the dashboard, and choose the page that the URL names. */

import { actionDialog } from "./actions/dialog.js";
import { dismiss } from "./actions/flow.js";
import { settle } from "./api/documents.js";
import { follow } from "./api/live.js";
import { session, startSession } from "./api/session.js";
import { emptyState } from "./components/states.js";
import { h, patch } from "./lib/dom.js";
import { links } from "./lib/links.js";
import { onRedraw, redraw, redrawNow } from "./lib/redraw.js";
import { route, startRouter } from "./lib/router.js";
import { startTheme } from "./lib/theme.js";
import { bundlePage } from "./views/bundle/page.js";
import { clusterPage } from "./views/clusters/cluster.js";
import { clustersPage } from "./views/clusters/page.js";
import { fleetPage } from "./views/fleet/page.js";
import { projectPage } from "./views/project.js";
import { shell } from "./views/shell.js";
import { signInPage } from "./views/sign-in.js";
import { targetPage } from "./views/target/page.js";

/** @import {Page} from "./views/shell.js" */

const root = /** @type {HTMLElement} */ (document.getElementById("app"));

/** @returns {Page} */
function currentPage() {
  const { section, id } = route() ?? {};
  if (section === "") return fleetPage();
  if (section === "clusters") return id ? clusterPage(id) : clustersPage();
  if (section === "bundles" && id) return bundlePage(id);
  if (section === "targets" && id) return targetPage(id);
  if (section === "projects" && id) return projectPage(id);
  const back = h("a.button", { href: links.fleet() }, "Go to the fleet");
  return { title: "Not found", content: emptyState("question", "There is no such page", "", back) };
}

function draw() {
  if (session.current?.signedIn) {
    const page = currentPage();
    document.title = `${page.title} · flotil`;
    patch(root, [shell(session.current, page), actionDialog()]);
  } else {
    dismiss();
    document.title = session.current ? "Sign in · flotil" : "flotil";
    patch(root, signInPage());
  }
  settle();
  follow(Boolean(session.current?.signedIn) && !document.hidden);
}

/** @param {KeyboardEvent} event */
function focusSearch(event) {
  const typing = event.target instanceof Element && event.target.closest("input, select, dialog");
  const search = document.querySelector('input[type="search"]');
  if (event.key === "/" && !typing && search instanceof HTMLInputElement) {
    event.preventDefault();
    search.select();
  }
}

onRedraw(draw);
startTheme();
startRouter();
startSession();
addEventListener("keydown", focusSearch);
document.addEventListener("visibilitychange", redrawNow);
// Ages and soaks change with time alone.
setInterval(redraw, 1000);
redraw();
