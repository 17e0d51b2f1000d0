/** A project: its commit, its actions and its bundles in the order of their dependencies. */

import { actionBar } from "../actions/buttons.js";
import { load } from "../api/documents.js";
import { pageHeader } from "../components/layout.js";
import { banner, emptyState, errorState, whenLoaded } from "../components/states.js";
import { badge } from "../components/status.js";
import { code, facts, prose } from "../components/text.js";
import { h } from "../lib/dom.js";
import { links } from "../lib/links.js";
import { memoize } from "../lib/redraw.js";
import { bundleList } from "./fleet/list.js";

/** @import {Overview, Project} from "../api/types.js" */

const selectionOf = memoize((/** @type {Overview} */ overview, /** @type {Project} */ project) => ({
  clusters: overview.clusters,
  bundles: project.bundles.flatMap((id) => overview.bundles.find((each) => each.id === id) ?? []),
}));

/** @param {string} id */
export function projectPage(id) {
  const content = whenLoaded(load("overview"), (overview) => {
    const project = overview.projects.find((each) => each.id === id);
    const message = `There is no project ${id}, or you may not see it.`;
    return project ? projectView(overview, project) : errorState({ code: "not-found", message });
  });
  return { title: id, content };
}

/**
 * @param {Overview} overview
 * @param {Project} project
 */
function projectView(overview, project) {
  const { id, name, severity, message, suspended } = project;
  const selection = selectionOf(overview, project);
  return [
    pageHeader({
      trail: [["Fleet", links.fleet()]],
      title: `Project ${name}`,
      status: badge(project),
      actions: actionBar(project.actions, { project: id }, `project ${name}`),
    }),
    facts([
      ["Namespace", project.namespace],
      ["Commit", code(project.commit?.slice(0, 7))],
      [
        "Bundles",
        h("a", { href: links.fleet({ project: id }) }, `${project.bundles.length} in the fleet`),
      ],
    ]),
    suspended
      ? banner("warning", "pause", suspended)
      : severity !== "ok" && message && banner(severity, "info", prose(message)),
    h(
      "section.card",
      { "aria-label": "Bundles" },
      selection.bundles.length ? bundleList(selection) : emptyState("bundle", "No bundles yet"),
    ),
  ];
}
