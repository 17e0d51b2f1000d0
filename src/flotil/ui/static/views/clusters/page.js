/** The clusters, with their labels, version and reachability. */

import { load } from "../../api/documents.js";
import { searchBox } from "../../components/controls.js";
import { pageHeader, table } from "../../components/layout.js";
import { emptyState, errorBanner, whenLoaded } from "../../components/states.js";
import { badge } from "../../components/status.js";
import { age, code, labelChips, labelsOf, prose } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { links } from "../../lib/links.js";
import { param } from "../../lib/router.js";
import { matches, pluralize, searchTerms } from "../../lib/text.js";
import { definitionList, operationList } from "./lifecycle.js";

/** @import {Clusters} from "../../api/types.js" */

export function clustersPage() {
  return { title: "Clusters", content: whenLoaded(load("clusters"), clustersView) };
}

/** @param {Clusters} document */
function clustersView({ clusters, errors, definitions, operations }) {
  const terms = searchTerms(param("q"));
  const found = clusters.filter((each) =>
    matches(terms, [each.name, each.state, each.version, ...labelsOf(each)]),
  );
  const reachable = clusters.filter(({ state }) => state === "Reachable").length;
  const none = clusters.length
    ? emptyState("search", "No cluster matches")
    : emptyState("cluster", "No clusters", "None is registered, or none that you may see.");
  const headings = ["Cluster", "Reachability", "Version", "Labels", "Bundles"];
  return [
    pageHeader({
      title: "Clusters",
      status: h("span.muted", null, `${reachable} of ${clusters.length} reachable`),
    }),
    errors.map(errorBanner),
    operations.length > 0 && operationList(operations),
    definitions.length > 0 && definitionList(definitions),
    h(
      "section.card",
      { "aria-label": "Clusters" },
      h("div.toolbar", null, searchBox("Search names, labels and versions")),
      found.length ? table(headings, found.map(row)) : none,
    ),
  ];
}

/** @param {Clusters["clusters"][number]} cluster */
function row(cluster) {
  const { id, name, message, lastSeen, paused, bundles, unhealthy } = cluster;
  const cells = [
    h("a.name", { href: links.cluster(id) }, name),
    [
      h(
        "div.chips",
        null,
        badge(cluster),
        paused && badge({ state: "Paused", severity: "warning" }),
        lastSeen && h("small", null, "last seen ", age(lastSeen)),
      ),
      message && h("p.message", null, prose(message)),
    ],
    code(cluster.version),
    labelChips(cluster),
    [
      pluralize(bundles, "bundle"),
      unhealthy > 0 && h("strong.line", null, `${unhealthy} not healthy`),
    ],
  ];
  return { key: id, cells };
}
