/** A bundle on a cluster: its objects, beside its events or the object that is chosen. */

import { actionBar } from "../../actions/buttons.js";
import { load } from "../../api/documents.js";
import { card, pageHeader } from "../../components/layout.js";
import { banner, errorBanner, errorState, whenLoaded } from "../../components/states.js";
import { badge } from "../../components/status.js";
import { age, code, facts, prose } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { links } from "../../lib/links.js";
import { param } from "../../lib/router.js";
import { spaced } from "../../lib/text.js";
import { eventList } from "./events.js";
import { objectPanel } from "./object.js";
import { objectTree } from "./tree.js";

/** @import {Target} from "../../api/types.js" */

/** @param {string} id */
export function targetPage(id) {
  const loaded = load("target", { bundle: id, cluster: param("cluster") });
  return { title: loaded.data ? nameOf(loaded.data) : id, content: whenLoaded(loaded, targetView) };
}

/** @param {Target} target */
function nameOf({ bundle, cluster }) {
  return `${bundle.name} on ${cluster.name}`;
}

/** @param {Target} target */
function targetView(target) {
  const { bundle, cluster, cell, error, objects } = target;
  const query = { bundle: bundle.id, cluster: cluster.id };
  const history = links.bundle(bundle.id, { tab: "history", cluster: cluster.id });
  const pending = links.bundle(bundle.id, { tab: "pending" });
  const explained = cell.severity === "ok" || (error && cell.severity === "unknown");
  return [
    pageHeader({
      trail: [
        ["Fleet", links.fleet()],
        [bundle.name, links.bundle(bundle.id)],
      ],
      title: nameOf(target),
      status: badge(cell),
      actions: actionBar(target.actions, query, nameOf(target)),
    }),
    facts([
      ["Cluster", h("a", { href: links.cluster(cluster.id) }, cluster.name)],
      ["Version", code(cell.version)],
      [
        "Revision",
        cell.revision && h("a", { href: history, title: "History" }, code(cell.revision)),
      ],
      ["Commit", code(cell.commit?.slice(0, 7))],
      ["Drift", spaced(cell.drift)],
      ["Update", cell.pending && h("a", { href: pending }, "Pending")],
      ["Last seen", age(cell.staleSince)],
    ]),
    explanation(explained ? "" : cell.message, target),
    error && objects.length > 0 && errorBanner(error),
    error && !objects.length
      ? h("div.card", null, errorState(error))
      : h(
          "div.inspector",
          null,
          objectTree(objects),
          param("object")
            ? objectPanel(query, param("object"))
            : card("Events", eventList(target.events, true)),
        ),
  ];
}

/**
 * The notes mostly repeat a failure's message, so beside one they are folded.
 *
 * @param {string} message
 * @param {Target} target
 */
function explanation(message, { cell, notes }) {
  const lines = notes.map((note) => h("span.line", null, prose(note)));
  if (!message) return notes.length > 0 && banner("warning", "info", lines);
  const more = notes.length > 0 && h("details", null, h("summary", null, "Details"), lines);
  return banner(cell.severity, "warning", [prose(message), more]);
}
