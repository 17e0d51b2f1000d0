/** A bundle's objects as a tree, down to Pods, with why each is not ready. */

import { searchBox } from "../../components/controls.js";
import { icon } from "../../components/icon.js";
import { emptyState } from "../../components/states.js";
import { badge, mark } from "../../components/status.js";
import { h } from "../../lib/dom.js";
import { redraw } from "../../lib/redraw.js";
import { param, withQuery } from "../../lib/router.js";
import { matches, searchTerms } from "../../lib/text.js";

/** @import {ObjectNode, Status} from "../../api/types.js" */
/** @import {View} from "../../lib/dom.js" */

/** With more objects than this, those in order begin folded. */
const UNFOLDED = 12;

/**
 * The nodes that the user has folded or unfolded.
 *
 * @type {Map<string, boolean>}
 */
const chosen = new Map();

/**
 * @param {ObjectNode} node
 * @returns {Status}
 */
export function nodeStatus({ health, severity, drift }) {
  if (health !== "Current") return { state: health, severity };
  return { state: drift === "Drifted" ? drift : "Ready", severity };
}

/** @param {ObjectNode} node */
export function driftBadge({ drift }) {
  if (!drift || drift === "InSync" || drift === "Unknown") return null;
  return badge({ state: drift, severity: drift === "Pending" ? "progress" : "warning" });
}

/** @param {ObjectNode[]} objects */
export function objectTree(objects) {
  const terms = searchTerms(param("q"));
  const found = filter(objects, terms);
  const unfold = terms.length > 0 || objects.length <= UNFOLDED;
  const none = objects.length
    ? emptyState("search", "No object matches")
    : emptyState("bundle", "No objects", "The bundle has nothing on this cluster.");
  return h(
    "section.card",
    { "aria-label": "Objects" },
    h("div.toolbar", null, h("h2", null, "Objects"), searchBox("Search objects")),
    found.length
      ? h(
          "ul.tree",
          null,
          found.map((node) => item(node, unfold)),
        )
      : none,
  );
}

/**
 * Keep the nodes that match, with all that is above and below them.
 *
 * @param {ObjectNode[]} nodes
 * @param {string[]} terms
 * @returns {ObjectNode[]}
 */
function filter(nodes, terms) {
  return nodes.flatMap((node) => {
    const { kind, namespace, name } = node.object;
    if (matches(terms, [kind, namespace, name, node.health, node.drift, node.message]))
      return [node];
    const children = filter(node.children, terms);
    return children.length ? [{ ...node, children }] : [];
  });
}

/**
 * @param {ObjectNode} node
 * @param {boolean} unfold
 * @returns {View}
 */
function item(node, unfold) {
  const { id, object, children, message, health } = node;
  const open = chosen.get(id) ?? (unfold || node.severity !== "ok");
  const toggle = {
    type: "button",
    "aria-expanded": open,
    "aria-label": `What belongs to ${object.kind} ${object.name}`,
    onclick: () => {
      chosen.set(id, !open);
      redraw();
    },
  };
  const link = h(
    "a",
    { href: withQuery({ object: id }), "aria-current": id === param("object") ? "true" : null },
    mark(nodeStatus(node)),
    h(
      "span.title",
      null,
      h("span.muted", null, object.kind),
      " ",
      h("span.name", null, object.name),
    ),
    driftBadge(node),
    message && health !== "Current" && h("span.message", null, message),
  );
  return h(
    "li",
    { key: id },
    h("div.node", null, children.length > 0 && h("button.fold", toggle, icon("right")), link),
    open &&
      children.length > 0 &&
      h(
        "ul",
        null,
        children.map((child) => item(child, unfold)),
      ),
  );
}
