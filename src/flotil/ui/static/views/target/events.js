/** Kubernetes Events, newest first. */

import { icon } from "../../components/icon.js";
import { emptyState } from "../../components/states.js";
import { mark } from "../../components/status.js";
import { age } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { withQuery } from "../../lib/router.js";

/** @import {ObjectEvent} from "../../api/types.js" */

/**
 * @param {ObjectEvent[]} events
 * @param {boolean} withObjects
 */
export function eventList(events, withObjects) {
  if (!events.length)
    return emptyState("clock", "No recent events", "Kubernetes usually keeps them for an hour.");
  const items = events.map(({ node, object, type, reason, message, count, time }) =>
    h(
      "li",
      { key: `${node} ${reason} ${message}` },
      type === "Warning"
        ? mark({ state: type, severity: "warning" })
        : h("span.mark.idle", null, icon("info")),
      h(
        "div.heading",
        null,
        h("strong", null, reason),
        count > 1 && h("small", null, `${count} times`),
        h("small.end", null, age(time)),
      ),
      h("p.message", null, message),
      withObjects && h("a", { href: withQuery({ object: node }) }, `${object.kind} ${object.name}`),
    ),
  );
  return h("ul.events", null, items);
}
