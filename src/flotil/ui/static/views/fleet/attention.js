/** Say what is wrong, where and why, with the worst first. */

import { begin } from "../../actions/flow.js";
import { namesOf, targetChips } from "../../components/cells.js";
import { card } from "../../components/layout.js";
import { badge, rank } from "../../components/status.js";
import { prose, someChips } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { links } from "../../lib/links.js";
import { param, withQuery } from "../../lib/router.js";
import { pluralize } from "../../lib/text.js";
import { ago } from "../../lib/time.js";

/** @import {Bundle, Cell, Cluster, Overview, Project, Status} from "../../api/types.js" */
/** @import {Child} from "../../lib/dom.js" */
/** @import {Selection} from "./filters.js" */

/**
 * @typedef {object} Issue
 * @property {Status} status
 * @property {string} name
 * @property {string} href
 * @property {string} message
 * @property {Child} [where]
 * @property {() => void} [review]
 */

const SHOWN = 4;

/**
 * @param {Overview} overview
 * @param {Selection} selection
 */
export function attention(overview, { bundles, clusters }) {
  const down = clusters.filter(({ state }) => state === "Unreachable");
  const nameOf = namesOf(clusters);
  const issues = [
    ...overview.projects.flatMap((project) => projectIssues(project, overview.bundles)),
    ...clusterIssues(down),
    ...bundles.flatMap((bundle) => bundleIssues(bundle, down, nameOf)),
  ].sort((a, b) => rank(a.status) - rank(b.status));
  if (!issues.length) return null;
  const all = param("issues") === "all";
  const href = withQuery({ issues: all ? "" : "all" });
  return card(
    "Needs attention",
    h("ul.issues", null, (all ? issues : issues.slice(0, SHOWN)).map(issueItem)),
    issues.length > SHOWN && h("a.end", { href }, all ? "Show fewer" : `Show all ${issues.length}`),
  );
}

/**
 * A project is listed for what its bundles do not show, such as a commit that was refused.
 *
 * @param {Project} project
 * @param {Bundle[]} bundles
 * @returns {Issue[]}
 */
function projectIssues(project, bundles) {
  const { id, name, state, severity, message, awaiting } = project;
  const repeats = (/** @type {Bundle} */ each) =>
    each.project === id && (each.state === state || (state === "Failed" && each.severity !== "ok"));
  const hidden = param("project") && param("project") !== id;
  if (hidden || !["error", "warning"].includes(severity) || bundles.some(repeats)) return [];
  const review = awaiting ? () => begin({ action: "approve", project: id }, name) : undefined;
  return [{ status: project, name: `Project ${name}`, href: links.project(id), message, review }];
}

/**
 * @param {Cluster[]} down
 * @returns {Issue[]}
 */
function clusterIssues(down) {
  if (down.length > 2) {
    const chip = (/** @type {Cluster} */ each) =>
      h("a.chip", { href: links.cluster(each.id) }, each.name);
    const name = pluralize(down.length, "cluster");
    const message = "Nothing is known of their bundles now.";
    return [
      {
        status: down[0],
        name,
        href: links.clusters(),
        message,
        where: someChips(down, chip, 3),
      },
    ];
  }
  return down.map((cluster) => ({
    status: cluster,
    name: `Cluster ${cluster.name}`,
    href: links.cluster(cluster.id),
    message: (cluster.lastSeen ? `Last seen ${ago(cluster.lastSeen)}: ` : "") + cluster.message,
  }));
}

/**
 * An unreachable cluster is listed once, and not for each of its bundles.
 *
 * @param {Bundle} bundle
 * @param {Cluster[]} down
 * @param {(id: string) => string} nameOf
 * @returns {Issue[]}
 */
function bundleIssues(bundle, down, nameOf) {
  const { id, name, message, awaiting, suspended, held } = bundle;
  const common = { name, href: links.bundle(id) };
  const bad = bundle.cells.filter(isProblem);
  const own = bad.filter((cell) => !down.some((cluster) => cell.clusters.includes(cluster.id)));
  // A source that cannot be fetched, for example, shows in no cell.
  const isOwnProblem = bundle.severity === "error" || (bundle.severity === "warning" && !awaiting);
  /** @type {Issue[]} */
  const issues = [];
  const fromCells = bundle.state === "Failed" || bundle.state === "Blocked";
  const isWorse = bundle.severity === "error" && !fromCells && own[0]?.severity !== "error";
  if (own.length && !suspended && !held && !isWorse) {
    const alike = own
      .filter(({ state }) => state === own[0].state)
      .flatMap((cell) => cell.clusters);
    const where = [h("span.muted", null, "on"), targetChips(bundle, alike, nameOf, 3)];
    issues.push({ ...common, status: own[0], message: own[0].message || message, where });
  } else if (suspended || held || isOwnProblem) {
    issues.push({ ...common, status: bundle, message: suspended ?? message });
  }
  if (awaiting) {
    issues.push({
      ...common,
      status: { state: "AwaitingApproval", severity: "warning" },
      message: `${pluralize(awaiting, "change")} will not go ahead until someone approves.`,
      review: () => begin({ action: "approve", bundle: id }, name),
    });
  }
  return issues;
}

/**
 * A cell that is only old or has yet to load is none, since the page says so already.
 *
 * @param {Cell} cell
 */
function isProblem({ state, severity }) {
  return severity !== "ok" && severity !== "progress" && state !== "Ready" && state !== "Loading";
}

/** @param {Issue} issue */
function issueItem({ status, name, href, message, where, review }) {
  return h(
    "li",
    { key: `${href} ${status.state}` },
    h("div", null, badge(status)),
    h("div.subject", null, h("a.name", { href }, name), where),
    h("p.message", { title: message }, prose(message)),
    review &&
      h("button.button", { type: "button", "aria-haspopup": "dialog", onclick: review }, "Review"),
  );
}
