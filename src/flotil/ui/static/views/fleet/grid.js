/** Bundles by clusters. With many clusters, a cell shrinks to its icon. */

import { icon } from "../../components/icon.js";
import {
  badge,
  describeCell,
  mark,
  remarks,
  stateWord,
  statusIcon,
  versionOf,
} from "../../components/status.js";
import { h } from "../../lib/dom.js";
import { links } from "../../lib/links.js";
import { redraw } from "../../lib/redraw.js";
import { spaced } from "../../lib/text.js";
import { ago } from "../../lib/time.js";
import { moveFocus } from "./grid-keys.js";
import { tooltip, tooltipHandlers } from "./tooltip.js";

/** @import {Bundle, Cell, Cluster} from "../../api/types.js" */
/** @import {View} from "../../lib/dom.js" */
/** @import {Selection} from "./filters.js" */

/** The most clusters for which a cell has words. */
const ROOMY = 8;
/** A large grid grows by this many cells in each frame, so that its worst rows show at once. */
const CELLS_PER_FRAME = 3000;

/**
 * The rows last drawn, by all that they show. A live update then costs only the rows it changes.
 *
 * @type {Map<string, View>}
 */
let drawn = new Map();

/** @param {Selection} selection */
export function grid(selection) {
  const { bundles, clusters } = selection;
  const dense = clusters.length > ROOMY;
  const columns = clusters.map(({ id }) => id).join();
  const before = drawn;
  drawn = new Map();
  const count = before.size + Math.ceil(CELLS_PER_FRAME / clusters.length);
  if (count < bundles.length) redraw();
  const rows = bundles.slice(0, count).map((bundle, index) => {
    const content = JSON.stringify([bundle, bundle.cells.map(remarks), !index]) + columns;
    const view = before.get(content) ?? row(bundle, clusters, dense, !index);
    drawn.set(content, view);
    return view;
  });
  const props = {
    role: "grid",
    "aria-label": "Bundles by clusters",
    class: dense ? "dense" : "roomy",
    vars: { columns: clusters.length },
    onkeydown: moveFocus,
    ...tooltipHandlers,
  };
  const corner = h("div.corner", { role: "columnheader" }, "Bundle");
  const head = h(
    "div.head",
    { role: "row" },
    corner,
    clusters.map((each) => columnHeader(each, dense)),
  );
  return [
    h("div.grid-frame", { tabindex: -1 }, h("div.grid", props, head, rows)),
    dense && legend(bundles),
    tooltip(selection),
  ];
}

/**
 * @param {Cluster} cluster
 * @param {boolean} dense
 */
function columnHeader(cluster, dense) {
  const { id, name, state, version, lastSeen, paused } = cluster;
  const reachable = state === "Reachable";
  const usual = paused ? "Paused" : version;
  const detail = reachable ? usual : spaced(state) + (lastSeen ? `, seen ${ago(lastSeen)}` : "");
  const link = h(
    "a",
    { href: links.cluster(id), tabindex: -1, title: `${name}: ${detail ?? state}` },
    h("span.name", null, !reachable && mark(cluster), h("span", null, name)),
    !dense && h("small", null, detail),
  );
  return h("div", { key: id, role: "columnheader" }, link);
}

/**
 * @param {Bundle} bundle
 * @param {Cluster[]} clusters
 * @param {boolean} dense
 * @param {boolean} first The first row's header is the grid's one tab stop.
 */
function row(bundle, clusters, dense, first) {
  const byCluster = new Map(
    bundle.cells.flatMap((cell) => {
      const shared = { cell, text: describeCell(cell), content: cellContent(cell, dense) };
      return cell.clusters.map((id) => [id, shared]);
    }),
  );
  const cells = clusters.map(({ id, name }) => {
    const found = byCluster.get(id);
    if (!found) return h("div.none", { key: id, role: "gridcell", "aria-label": "Not selected" });
    const props = {
      href: links.target(bundle.id, id),
      class: found.cell.severity,
      tabindex: -1,
      "data-cluster": id,
      "aria-label": `${bundle.name} on ${name}: ${found.text} ${versionOf(found.cell)}`.trim(),
    };
    return h("div", { key: id, role: "gridcell" }, h("a.cell", props, found.content));
  });
  const ready = `${bundle.ready}/${bundle.selected}`;
  const header = h(
    "a",
    {
      href: links.bundle(bundle.id),
      tabindex: first ? 0 : -1,
      title: `${bundle.id}: up to date on ${bundle.ready} of ${bundle.selected} clusters`,
    },
    mark(bundle),
    h("span.name", null, bundle.name),
    h("small", null, dense ? ready : `${stateWord(bundle)} · ${ready}`),
  );
  const props = { key: bundle.id, role: "row", "data-bundle": bundle.id };
  return h("div", props, h("div", { role: "rowheader" }, header), cells);
}

/**
 * @param {Cell} cell
 * @param {boolean} dense
 */
function cellContent(cell, dense) {
  if (dense) {
    if (cell.state !== "Ready" || cell.severity !== "ok") return statusIcon(cell);
    return cell.pending && icon("up");
  }
  return [
    statusIcon(cell),
    h("code", null, versionOf(cell) || "–"),
    h("small", null, describeCell(cell)),
  ];
}

/** @param {Bundle[]} bundles */
function legend(bundles) {
  const cells = bundles.flatMap((bundle) => bundle.cells);
  const plain = cells.filter(({ state, severity }) => state === "Ready" && severity === "ok");
  const others = new Map(
    cells.filter((cell) => !plain.includes(cell)).map((cell) => [cell.state, cell]),
  );
  return h(
    "footer.legend.dense",
    null,
    [...others.values()].map((cell) => badge(cell)),
    plain.some((cell) => cell.pending) &&
      h("span.badge.ok", null, icon("up"), "Ready, update pending"),
    h("span.key", null, h("span.cell.ok"), "Ready"),
    h("span.end", null, "The worst clusters come first. Filter to 8 or fewer to see versions."),
  );
}
