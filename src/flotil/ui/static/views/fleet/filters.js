/** Narrow the overview to the bundles and clusters that the filters match. */

import { rank } from "../../components/status.js";
import { labelsOf } from "../../components/text.js";
import { compareNames, matches, searchTerms } from "../../lib/text.js";

/** @import {Bundle, Cell, Cluster, Overview} from "../../api/types.js" */
/** @import {Shown} from "../../components/status.js" */

/** @typedef {{bundles: Bundle[], clusters: Cluster[]}} Selection */
/**
 * A facet covers some cells, or all the cells of some bundles.
 *
 * @typedef {object} Facet
 * @property {string} name
 * @property {string} label
 * @property {Shown} status
 * @property {(cluster: Cluster) => boolean} [cluster] These count even with no bundle on them.
 * @property {(cell: Cell) => boolean} [cell]
 * @property {(bundle: Bundle) => boolean} [bundle]
 */

/** @type {Facet[]} */
export const FACETS = [
  {
    name: "failing",
    label: "Failing",
    status: { state: "Failed", severity: "error" },
    cell: (cell) => cell.severity === "error",
    bundle: (bundle) => bundle.severity === "error",
  },
  {
    name: "unknown",
    label: "Unreachable",
    status: { state: "Unreachable", severity: "unknown" },
    cluster: (cluster) => cluster.state === "Unreachable",
    cell: (cell) => cell.state === "Unreachable" || cell.state === "Unreadable",
  },
  {
    name: "drifted",
    label: "Drifted",
    status: { state: "Drifted", severity: "warning" },
    cell: (cell) => cell.drift === "Drifted",
  },
  {
    name: "approval",
    label: "Awaiting approval",
    status: { state: "AwaitingApproval", severity: "warning" },
    bundle: (bundle) => bundle.awaiting > 0,
  },
  {
    name: "held",
    label: "On hold",
    status: { state: "Suspended", severity: "warning" },
    cell: (cell) => cell.state === "Paused",
    bundle: (bundle) => Boolean(bundle.suspended || bundle.held),
  },
  {
    name: "progressing",
    label: "In progress",
    status: { state: "Progressing", severity: "progress" },
    cell: (cell) => cell.severity === "progress",
    bundle: (bundle) => bundle.severity === "progress",
  },
  {
    name: "healthy",
    label: "Healthy",
    status: { state: "Ready", severity: "ok" },
    bundle: (bundle) => bundle.severity === "ok",
  },
];

/**
 * Each word of the query must match the bundle, the cluster, or the bundle's state there.
 *
 * @param {Overview} overview
 * @param {string} query
 * @param {string} label
 * @param {string} project
 * @returns {Selection}
 */
export function search(overview, query, label, project) {
  const terms = searchTerms(query);
  const clusters = overview.clusters.filter((each) => !label || labelsOf(each).includes(label));
  const texts = new Map(
    clusters.map((each) => [each.id, [each.name, ...labelsOf(each)].join(" ")]),
  );
  const bundles = overview.bundles.flatMap((bundle) => {
    if (project && bundle.project !== project) return [];
    const namesakes = overview.bundles.filter(({ name }) => name === bundle.name);
    const name = namesakes.length > 1 ? `${bundle.namespace}/${bundle.name}` : bundle.name;
    const own = [name, bundle.namespace, bundle.project];
    const cells = bundle.cells.flatMap((cell) => {
      const state = [...own, cell.state, cell.version, cell.revision, cell.commit, cell.message];
      const rest = terms.filter((term) => !matches([term], state));
      const found = cell.clusters.filter((id) => texts.has(id) && matches(rest, [texts.get(id)]));
      return found.length ? [{ ...cell, clusters: found }] : [];
    });
    return cells.length || (!label && matches(terms, own)) ? [{ ...bundle, name, cells }] : [];
  });
  return arrange(bundles, clusters, ({ id }) => !project && matches(terms, [texts.get(id)]));
}

/**
 * @param {Selection} selection
 * @param {Facet | undefined} facet
 * @returns {Selection}
 */
export function narrow(selection, facet) {
  if (!facet) return selection;
  const bundles = selection.bundles.flatMap((bundle) => {
    const cells = facet.cell ? bundle.cells.filter(facet.cell) : [];
    if (cells.length) return [{ ...bundle, cells }];
    return facet.bundle?.(bundle) ? [bundle] : [];
  });
  return arrange(bundles, selection.clusters, facet.cluster);
}

/**
 * Order the clusters by the worst that is on each, and drop those with nothing.
 *
 * @param {Bundle[]} bundles
 * @param {Cluster[]} clusters
 * @param {(cluster: Cluster) => boolean} [keepEmpty]
 */
function arrange(bundles, clusters, keepEmpty) {
  /** @type {Map<string, number>} */
  const worst = new Map();
  for (const cell of bundles.flatMap((bundle) => bundle.cells)) {
    for (const id of cell.clusters) worst.set(id, Math.min(rank(cell), worst.get(id) ?? Infinity));
  }
  const order = (/** @type {Cluster} */ each) =>
    Math.min(rank(each), worst.get(each.id) ?? Infinity);
  const kept = clusters.filter((each) => worst.has(each.id) || keepEmpty?.(each));
  return {
    bundles,
    clusters: kept.sort((a, b) => order(a) - order(b) || compareNames(a.name, b.name)),
  };
}
