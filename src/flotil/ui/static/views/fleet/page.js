/** The fleet: a count of each state, what needs attention, and bundles by clusters. */

import { load } from "../../api/documents.js";
import { menu, searchBox } from "../../components/controls.js";
import { icon } from "../../components/icon.js";
import { card, pageHeader } from "../../components/layout.js";
import { banner, emptyState, loadingState, whenLoaded } from "../../components/states.js";
import { statusIcon } from "../../components/status.js";
import { labelsOf, prose } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { links } from "../../lib/links.js";
import { memoize, redraw } from "../../lib/redraw.js";
import { param, setQuery, withQuery } from "../../lib/router.js";
import { capitalize, compareNames, pluralize } from "../../lib/text.js";
import { attention } from "./attention.js";
import { FACETS, narrow, search } from "./filters.js";
import { grid } from "./grid.js";
import { bundleList } from "./list.js";

/** @import {Overview} from "../../api/types.js" */
/** @import {Selection} from "./filters.js" */

const phone = matchMedia("(max-width: 700px)");
phone.addEventListener("change", redraw);

const searched = memoize(search);
const narrowed = memoize(narrow);
const counted = memoize((/** @type {Selection} */ found) => FACETS.map((f) => narrow(found, f)));

export function fleetPage() {
  return { title: "Fleet", content: whenLoaded(load("overview"), fleet) };
}

/** @param {Overview} overview */
function fleet(overview) {
  const { bundles, clusters, notices, loading } = overview;
  const found = searched(overview, param("q"), param("label"), param("project"));
  const facet = FACETS.find(({ name }) => name === param("state"));
  const shown = narrowed(found, facet);
  const size = `${pluralize(bundles.length, "bundle")} on ${pluralize(clusters.length, "cluster")}`;
  const box = searchBox("Search bundles, clusters and versions");
  const filters = bundles.length > 0 && h("div.filters", { role: "search" }, box, menus(overview));
  return [
    pageHeader({ title: "Fleet", status: h("span.muted", null, size), actions: filters }),
    notices.map(({ severity, message }) => banner(severity, "warning", prose(message))),
    loading && banner("progress", "sync", "Some clusters have yet to answer."),
    bundles.length > 0 && tiles(found),
    attention(overview, shown),
    bundles.length ? matrix(shown) : h("div.card", null, nothing(loading)),
  ];
}

/** @param {boolean} loading */
function nothing(loading) {
  if (loading) return loadingState("Looking for bundles…");
  const text =
    "Nothing is deployed here, or nothing that you may see. A bundle appears once it is applied.";
  return emptyState("bundle", "No bundles", text);
}

/** @param {Selection} found */
function tiles(found) {
  const all = counted(found).map(({ bundles, clusters }, index) => {
    const { name, label, status } = FACETS[index];
    const chosen = param("state") === name;
    const byCluster = name === "unknown";
    const count = (byCluster ? clusters : bundles).length;
    const unit = (byCluster ? "cluster" : "bundle") + (count === 1 ? "" : "s");
    const props = {
      href: withQuery({ state: chosen ? "" : name }),
      class: count ? status.severity : "idle",
      "aria-current": chosen ? "true" : null,
    };
    return h(
      "a.tile",
      props,
      h("span.label", null, statusIcon(status), label),
      h("span.count", null, h("strong", null, count), ` ${unit}`),
    );
  });
  return h("nav.tiles", { "aria-label": "Filter by state" }, all);
}

/** @param {Selection} shown */
function matrix(shown) {
  const usual = phone.matches ? "list" : "grid";
  const layout = param("layout") || usual;
  const filtered = ["q", "state", "label", "project"].some(param);
  const clear = h("a", { href: links.fleet({ layout: param("layout") }) }, "Clear filters");
  const layouts = /** @type {const} */ (["grid", "list"]).map((name) => {
    const href = withQuery({ layout: name === usual ? "" : name });
    const props = { href, "aria-current": name === layout ? "true" : null };
    return h("a", props, icon(name), capitalize(name));
  });
  const view = layout === "list" ? bundleList : grid;
  return card(
    "Bundles",
    shown.bundles.length ? view(shown) : emptyState("search", "Nothing matches these filters"),
    [filtered && clear, h("nav.segments.end", { "aria-label": "Layout" }, layouts)],
  );
}

/** @param {Overview} overview */
function menus({ clusters, projects }) {
  const labels = [...new Set(clusters.flatMap(labelsOf))].sort(compareNames);
  /**
   * @param {string} name
   * @param {string} title
   * @param {string} all
   * @param {[string, string][]} choices
   */
  const filter = (name, title, all, choices) =>
    (choices.length > 0 || param(name)) &&
    menu(title, [["", all], ...choices], param(name), (value) => setQuery({ [name]: value }));
  return [
    filter(
      "label",
      "Cluster label",
      "All clusters",
      labels.map((label) => [label, label]),
    ),
    filter(
      "project",
      "Project",
      "All projects",
      projects.map(({ id, name }) => [id, name]),
    ),
  ];
}
