/** Show a bundle's state on its clusters, with those that are alike together. */

import { h } from "../lib/dom.js";
import { links } from "../lib/links.js";
import { badge, meter, remarks, versionOf } from "./status.js";
import { code, prose, someChips } from "./text.js";

/** @import {Bundle, Cell, Cluster} from "../api/types.js" */

/** @param {Cluster[]} clusters */
export function namesOf(clusters) {
  const names = new Map(clusters.map(({ id, name }) => [id, name]));
  return (/** @type {string} */ id) => names.get(id) ?? id;
}

/**
 * @param {Bundle} bundle
 * @param {string[]} clusters
 * @param {(id: string) => string} nameOf
 * @param {number} [limit]
 */
export function targetChips(bundle, clusters, nameOf, limit) {
  const chip = (/** @type {string} */ id) =>
    h("a.chip", { key: id, href: links.target(bundle.id, id) }, nameOf(id));
  return someChips(clusters, chip, limit);
}

/**
 * @param {Bundle} bundle
 * @param {(id: string) => string} nameOf
 */
export function cellList(bundle, nameOf) {
  const items = bundle.cells.map((cell) =>
    h(
      "li",
      { key: cell.clusters[0] },
      h("div", null, badge(cell)),
      h("div", null, code(versionOf(cell)), remarkLine(cell)),
      h(
        "div",
        null,
        targetChips(bundle, cell.clusters, nameOf),
        cell.message && cell.severity !== "ok" && h("p.message", null, prose(cell.message)),
      ),
    ),
  );
  return h("ul.cells", null, items);
}

/** @param {Cell} cell */
export function remarkLine(cell) {
  const text = remarks(cell).join(", ");
  return text && h("small.line", null, text);
}

/**
 * A cluster that is ready at an earlier revision has yet to do its part of the rollout.
 *
 * @param {Cell} cell
 * @returns {import("./status.js").Shown}
 */
export function progressOf(cell) {
  return cell.pending && cell.severity === "ok" ? { state: "Pending", severity: "idle" } : cell;
}

/** @param {Bundle} bundle */
export function readiness({ cells, ready, selected }) {
  const parts = cells.map((cell) => ({
    severity: progressOf(cell).severity,
    count: cell.clusters.length,
  }));
  parts.sort((a, b) => Number(a.severity === "idle") - Number(b.severity === "idle"));
  return h("span.readiness", null, meter(parts), `${ready} of ${selected} up to date`);
}
