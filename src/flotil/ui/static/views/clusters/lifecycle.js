/** ClusterDefs, and the progress of moves and pivots. */

import { card, table } from "../../components/layout.js";
import { banner } from "../../components/states.js";
import { badge, mark } from "../../components/status.js";
import { stepStatus } from "../../components/steps.js";
import { code, prose } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { capitalize, pluralize } from "../../lib/text.js";

/** @import {Definition, Operation} from "../../api/types.js" */

/** @param {Operation[]} operations */
export function operationList(operations) {
  const items = operations.map((operation) => {
    const { id, kind, title, source, target, steps, warnings } = operation;
    const stepItems = steps.map((step) => {
      const props = { "aria-current": step.state === "Running" ? "step" : null };
      return h("li", props, mark(stepStatus(step)), capitalize(step.name));
    });
    return h(
      "li.stack",
      { key: id },
      h(
        "div.heading",
        null,
        h("h3", null, `${capitalize(kind)} of ${title}`),
        badge(operation),
        h("span.muted", null, `from ${source} to ${target}`),
      ),
      h("ol.steps", { "aria-label": "Steps" }, stepItems),
      warnings.map((warning) => banner("warning", "warning", prose(warning))),
    );
  });
  return card("Moves and pivots", h("ul.operations", null, items));
}

/** @param {Definition[]} definitions */
export function definitionList(definitions) {
  const rows = definitions.map((each) => ({
    key: each.id,
    cells: [
      [h("span.name", null, each.name), h("small.line", null, each.namespace)],
      progress(each),
      code(each.controlPlaneVersion),
      each.versions.map(({ role, version, machines }) =>
        h("span.line", null, `${pluralize(machines, `${role} machine`)} at `, code(version)),
      ),
    ],
  }));
  return card(
    "Cluster definitions",
    table(["ClusterDef", "Phase", "Control plane", "Machines"], rows),
  );
}

/** @param {Definition} definition */
function progress({ phase, severity, message, pivotStep, hostTasks, warnings }) {
  return [
    h(
      "div.chips",
      null,
      badge({ state: phase || "Pending", severity }),
      pivotStep && h("small", null, `at the step ${pivotStep}`),
    ),
    [message, ...warnings].map((text) => text && h("p.message", null, prose(text))),
    hostTasks.map(({ host, steps }) =>
      h(
        "details",
        { key: host },
        h("summary", null, `To do on ${host}`),
        h(
          "ol.effects",
          null,
          steps.map((step) => h("li", null, prose(step))),
        ),
      ),
    ),
  ];
}
