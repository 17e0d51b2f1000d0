/** A bundle's stages, its state on each cluster, and what it is made from and depends on. */

import { actionButton } from "../../actions/buttons.js";
import { cellList, namesOf, progressOf } from "../../components/cells.js";
import { icon } from "../../components/icon.js";
import { card } from "../../components/layout.js";
import { emptyState } from "../../components/states.js";
import { badge, describeCell, meter, statusIcon } from "../../components/status.js";
import { stepStatus } from "../../components/steps.js";
import { code, prose, someChips } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { links } from "../../lib/links.js";

import { duration, secondsSince } from "../../lib/time.js";

/** @import {BundleDetail, Dependency, Stage} from "../../api/types.js" */

/** @param {BundleDetail} bundle */
export function rolloutTab(bundle) {
  const { stages, cells, sources, dependsOn, dependents } = bundle;
  const sourceItems = sources.map(({ source, revision }) =>
    h("li", null, h("div", null, source, h("small.line", null, code(revision)))),
  );
  const side = [
    dependsOn.length > 0 && card("Depends on", dependencies(dependsOn)),
    dependents.length > 0 && card("Needed by", dependencies(dependents)),
    sources.length > 0 && card("Sources", h("ul.rows", null, sourceItems)),
  ];
  const none = emptyState("cluster", "It is on no cluster");
  return [
    stages.length > 0 &&
      h(
        "ol.stages",
        { "aria-label": "Stages" },
        stages.map((each, index) => stageItem(bundle, each, index)),
      ),
    h(
      "div.columns",
      null,
      card("Clusters", cells.length ? cellList(bundle, namesOf(bundle.clusters)) : none),
      side.some(Boolean) && h("div.stack", null, side),
    ),
  ];
}

/**
 * @param {BundleDetail} bundle
 * @param {Stage} stage
 * @param {number} index
 */
function stageItem(bundle, stage, index) {
  const { name, clusters, ready, failed, reason, needsApproval } = stage;
  const status = stepStatus(stage);
  const offer = bundle.actions.find(({ action }) => action === "approve");
  const tokens = bundle.approvals.filter((each) => each.stage === name).map((each) => each.token);
  return h(
    "li.card",
    { key: name, class: status.severity },
    h(
      "div.heading",
      null,
      h("h3", null, h("span.muted", null, `${index + 1}. `), name),
      badge(status),
    ),
    clusters.length > 0 && [
      meter([
        { severity: "ok", count: ready },
        { severity: "error", count: failed },
        { severity: "idle", count: clusters.length - ready - failed },
      ]),
      h(
        "p.muted",
        null,
        `${ready} of ${clusters.length} up to date`,
        failed > 0 && `, ${failed} failed`,
      ),
      stageClusters(bundle, clusters),
    ],
    soak(stage),
    needsApproval && !tokens.length && h("p.rule", null, icon("gate"), "Opens on approval"),
    reason && !tokens.length && !stage.soakEnds && h("p.message", null, prose(reason)),
    offer &&
      tokens.length > 0 &&
      actionButton(offer, { bundle: bundle.id, tokens }, bundle.name, "Review and approve"),
  );
}

/**
 * @param {BundleDetail} bundle
 * @param {string[]} ids
 */
function stageClusters(bundle, ids) {
  const nameOf = namesOf(bundle.clusters);
  const worstFirst = bundle.cells.flatMap((cell) =>
    cell.clusters.filter((id) => ids.includes(id)).map((id) => ({ id, cell })),
  );
  return someChips(worstFirst, ({ id, cell }) => {
    const status = progressOf(cell);
    const href = links.target(bundle.id, id);
    const props = { key: id, href, class: status.severity, title: describeCell(cell) };
    return h("a.chip", props, statusIcon(status), nameOf(id));
  });
}

/** @param {Stage} stage */
function soak({ soakSeconds, soakEnds }) {
  if (!soakSeconds) return null;
  if (!soakEnds) return h("p.rule", null, icon("clock"), `Soaks for ${duration(soakSeconds)}`);
  const left = Math.max(0, -secondsSince(soakEnds));
  const text = left
    ? `Soaking: ${duration(left)} of ${duration(soakSeconds)} left`
    : "The soak is ending";
  return [
    h("p.rule", null, icon("clock"), text),
    meter([
      { severity: "progress", count: soakSeconds - left },
      { severity: "idle", count: left },
    ]),
  ];
}

/** @param {Dependency[]} all */
function dependencies(all) {
  const items = all.map((each) =>
    h(
      "li",
      { key: each.name },
      each.id ? h("a.name", { href: links.bundle(each.id) }, each.name) : each.name,
      badge(each),
    ),
  );
  return h("ul.rows", null, items);
}
