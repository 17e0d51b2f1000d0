/** One object: why it is not ready, its drift field by field, its events and its live manifest. */

import { load } from "../../api/documents.js";
import { diffLines } from "../../components/diff.js";
import { icon } from "../../components/icon.js";
import { tabs } from "../../components/layout.js";
import { banner, emptyState, whenLoaded } from "../../components/states.js";
import { badge } from "../../components/status.js";
import { age, code, facts, prose } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { withQuery } from "../../lib/router.js";
import { eventList } from "./events.js";
import { driftBadge, nodeStatus } from "./tree.js";

/** @import {ObjectDetail} from "../../api/types.js" */

const WITHOUT_FIELDS = new Map([
  ["InSync", "Every declared field has its declared value."],
  ["Missing", "It is declared, but is not on the cluster."],
  ["Pending", "Its manifest has changed, and has yet to be applied."],
  ["Undeclared", "It is no longer declared."],
  ["Unknown", "It could not be compared with its manifest."],
]);

/**
 * @param {{bundle: string, cluster: string}} target
 * @param {string} id
 */
export function objectPanel(target, id) {
  const loaded = load("object", { ...target, object: id });
  const object = loaded.data?.node.object;
  const close = { href: withQuery({ object: "", tab: "" }), "aria-label": "Close" };
  const title = object ? [h("span.muted", null, object.kind), " ", object.name] : "Object";
  const header = h(
    "header",
    null,
    h("h2", null, title),
    h("a.button.quiet.end", close, icon("cross")),
  );
  // On a narrow screen the panel is not beside the tree, and would open out of sight.
  const mounted = (/** @type {Element} */ panel) => panel.scrollIntoView({ block: "nearest" });
  return h(
    "section.card.object",
    { key: id, "aria-label": "Object", mounted },
    header,
    whenLoaded(loaded, detail),
  );
}

/** @param {ObjectDetail} object */
function detail(object) {
  const { events, manifest } = object;
  return tabs([
    { name: "summary", label: "Summary", view: () => summary(object) },
    { name: "events", label: `Events (${events.length})`, view: () => eventList(events, false) },
    { name: "manifest", label: "Live manifest", view: () => manifestView(manifest) },
  ]);
}

/** @param {ObjectDetail} object */
function summary({ node, drift }) {
  const status = nodeStatus(node);
  const ready = node.health === "Current";
  return h(
    "div.stack.padded",
    null,
    h("div.chips", null, badge(status), status.state !== node.drift && driftBadge(node)),
    node.message &&
      (ready ? h("p.message", null, node.message) : banner(node.severity, "warning", node.message)),
    !node.judged &&
      h("p.muted", null, "No readiness rule covers this kind, so it counts as ready."),
    facts([
      ["Namespace", node.object.namespace],
      ["API group", node.object.group],
      ["Created", age(node.created)],
      ["Declared in", code(node.source)],
    ]),
    drift && h("h3", null, "Drift"),
    drift?.note && h("p.muted", null, prose(drift.note)),
    drift &&
      (drift.lines.length
        ? [h("p.muted", null, "From the live value to the declared one:"), diffLines(drift.lines)]
        : !drift.note && h("p.muted", null, WITHOUT_FIELDS.get(node.drift ?? ""))),
  );
}

/** @param {string | null} manifest */
function manifestView(manifest) {
  if (manifest === null) return emptyState("absent", "The object is not on the cluster");
  const lines = manifest
    .trimEnd()
    .split("\n")
    .map((line) => {
      const [, indent, key, rest] = line.match(/^([ -]*)([\w./-]+)(:(?: .*)?)$/) ?? [];
      return h("span", null, key ? [indent, h("b", null, key), rest] : line);
    });
  return h(
    "pre.lines.manifest",
    { tabindex: 0, role: "region", "aria-label": "Live manifest" },
    lines,
  );
}
