/** One cluster, and the state of each bundle on it. */

import { load } from "../../api/documents.js";
import { remarkLine } from "../../components/cells.js";
import { card, pageHeader, table } from "../../components/layout.js";
import { banner, emptyState, errorState, whenLoaded } from "../../components/states.js";
import { badge, rank, versionOf } from "../../components/status.js";
import { age, code, facts, labelChips, prose } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { links } from "../../lib/links.js";

/** @import {Bundle, Cluster} from "../../api/types.js" */

/** @param {string} id */
export function clusterPage(id) {
  const loaded = load("overview");
  const cluster = loaded.data?.clusters.find((each) => each.id === id);
  const message = `There is no cluster ${id}, or you may not see it.`;
  const content = whenLoaded(loaded, ({ bundles }) =>
    cluster ? clusterView(cluster, bundles) : errorState({ code: "not-found", message }),
  );
  return { title: cluster?.name ?? id, content };
}

/**
 * @param {Cluster} cluster
 * @param {Bundle[]} bundles
 */
function clusterView(cluster, bundles) {
  const { id, message, paused, pauseReason } = cluster;
  const rows = bundles
    .flatMap((bundle) =>
      bundle.cells.filter((cell) => cell.clusters.includes(id)).map((cell) => ({ bundle, cell })),
    )
    .sort((a, b) => rank(a.cell) - rank(b.cell))
    .map(({ bundle, cell }) => ({
      key: bundle.id,
      cells: [
        h("a.name", { href: links.target(bundle.id, id) }, bundle.name),
        [badge(cell), remarkLine(cell)],
        code(versionOf(cell)),
        cell.message && h("p.message", null, prose(cell.message)),
      ],
    }));
  const none = emptyState(
    "bundle",
    "No bundles",
    "No bundle that you may see selects this cluster.",
  );
  return [
    pageHeader({
      trail: [["Clusters", links.clusters()]],
      title: cluster.name,
      status: badge(cluster),
    }),
    facts([
      ["Kubernetes", code(cluster.version)],
      ["Last seen", age(cluster.lastSeen)],
      ["Registration", code(id)],
      ["Labels", labelChips(cluster)],
    ]),
    message && banner(cluster.severity, "warning", prose(message)),
    paused &&
      banner("warning", "pause", `Nothing is written to it while it is paused. ${pauseReason}`),
    card("Bundles", rows.length ? table(["Bundle", "State", "Version", "Detail"], rows) : none),
  ];
}
