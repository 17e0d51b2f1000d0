/** A bundle: its state and actions, above tabs for its rollout, pending changes and history. */

import { actionBar } from "../../actions/buttons.js";
import { load } from "../../api/documents.js";
import { readiness } from "../../components/cells.js";
import { groupList } from "../../components/diff.js";
import { pageHeader, tabs } from "../../components/layout.js";
import { banner, emptyState, errorBanner, whenLoaded } from "../../components/states.js";
import { badge } from "../../components/status.js";
import { age, code, facts, prose } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { links } from "../../lib/links.js";
import { param, withQuery } from "../../lib/router.js";
import { historyTab } from "./history.js";
import { rolloutTab } from "./rollout.js";

/** @import {BundleDetail, Pending} from "../../api/types.js" */

/** @param {string} id */
export function bundlePage(id) {
  const loaded = load("bundle", { bundle: id });
  return { title: loaded.data?.name ?? id, content: whenLoaded(loaded, bundleView) };
}

/** @param {BundleDetail} bundle */
function bundleView(bundle) {
  const { id, name, project } = bundle;
  const pending = () => whenLoaded(load("pending", { bundle: id }), pendingTab);
  return [
    pageHeader({
      trail: [["Fleet", links.fleet()]],
      title: name,
      status: badge(bundle),
      actions: actionBar(bundle.actions, { bundle: id }, name),
    }),
    facts([
      ["Clusters", readiness(bundle)],
      ["Version", code(bundle.version)],
      ["Revision", code(bundle.revision)],
      ["Commit", code(bundle.commit?.slice(0, 7))],
      ["Namespace", bundle.namespace],
      ["Project", project && h("a", { href: links.project(project) }, project)],
    ]),
    banners(bundle),
    tabs([
      { name: "rollout", label: "Rollout", view: () => rolloutTab(bundle) },
      { name: "pending", label: "Pending changes", view: pending },
      { name: "history", label: "History", view: () => historyTab(bundle) },
    ]),
  ];
}

/** @param {BundleDetail} bundle */
function banners({ severity, state, message, suspended, held, departed, approvals, warnings }) {
  const told =
    (suspended && state === "Suspended") ||
    (held && state === "RolledBack") ||
    (approvals.length && state === "AwaitingApproval");
  const review = h("a.button", { href: withQuery({ tab: "pending" }) }, "See the changes");
  return [
    severity !== "ok" &&
      message &&
      !told &&
      banner(severity, severity === "progress" ? "sync" : "warning", prose(message)),
    suspended && banner("warning", "pause", prose(suspended)),
    held &&
      banner("warning", "undo", [
        h("strong", null, "Rolled back ", age(held.since), held.user && ` by ${held.user}`, ". "),
        "It is held until its content changes or someone resumes it.",
        [held.message, held.cause].map((text) => text && h("span.line", null, prose(text))),
      ]),
    departed && banner("warning", "absent", "It has left its project, and its objects remain."),
    approvals.map(({ action }) =>
      banner(
        "warning",
        "gate",
        `An approval is needed to ${action}.`,
        param("tab") !== "pending" && review,
      ),
    ),
    warnings.map((warning) => banner("warning", "warning", prose(warning))),
  ];
}

/** @param {Pending} pending */
function pendingTab({ groups, notes, errors }) {
  // A note or an error may mean that changes are pending and cannot be shown.
  const certain = !groups.length && !notes.length && !errors.length;
  return [
    errors.map(errorBanner),
    notes.map((note) => banner("progress", "info", prose(note))),
    groupList(groups),
    certain && h("div.card", null, emptyState("check", "Nothing is pending")),
  ];
}
