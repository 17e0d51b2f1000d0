/** A bundle's past runs on one cluster, and the diff between any two of them. */

import { actionButton } from "../../actions/buttons.js";
import { load } from "../../api/documents.js";
import { menu } from "../../components/controls.js";
import { changeList } from "../../components/diff.js";
import { card } from "../../components/layout.js";
import { emptyState, whenLoaded } from "../../components/states.js";
import { badge } from "../../components/status.js";
import { age, code, prose } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { navigate, param, setQuery, withQuery } from "../../lib/router.js";
import { capitalize, spaced } from "../../lib/text.js";

/** @import {BundleDetail, Diff, History, HistoryRecord, Severity} from "../../api/types.js" */

/** @type {Map<string, Severity>} */
const OUTCOMES = new Map([
  ["succeeded", "ok"],
  ["failed", "error"],
  ["running", "progress"],
]);
const COUNTED = ["created", "updated", "replaced", "adopted", "deleted", "released", "failed"];

/** @param {BundleDetail} bundle */
export function historyTab(bundle) {
  const loaded = load("history", { bundle: bundle.id, cluster: param("cluster") });
  // The choice of cluster stays when one cannot be read, so that the user can try another.
  const choices = (loaded.data ?? bundle).clusters;
  const chooser = menu(
    "Cluster",
    choices.map(({ id, name }) => [id, name]),
    loaded.data?.cluster ?? param("cluster"),
    (cluster) => navigate(withQuery({ cluster, from: "", to: "" })),
  );
  const hint = h("span.muted", null, "Each cluster numbers its own runs.");
  return [
    choices.length > 1 && h("div.chips", null, chooser, hint),
    whenLoaded(loaded, (history) => historyView(bundle, history)),
  ];
}

/**
 * @param {BundleDetail} bundle
 * @param {History} document
 */
function historyView(bundle, { cluster, history }) {
  if (!history.length) {
    return h(
      "div.card",
      null,
      emptyState("clock", "No history yet", "Each run that writes or fails leaves a record."),
    );
  }
  const stored = history.filter((record) => record.stored);
  const before = (/** @type {number} */ number) =>
    stored.find((each) => each.number < number)?.number;
  const to = Number(param("to")) || stored.find(({ action }) => action !== "repair")?.number;
  const from = Number(param("from")) || (to && before(to));
  const offer = bundle.actions.find(({ action }) => action === "rollback");
  const items = history.map((record, index) => {
    const { number, good } = record;
    const compare = { href: withQuery({ cluster, from: "", to: number }) };
    const request = { bundle: bundle.id, to: number };
    const buttons = [
      record.stored && before(number) && number !== to && h("a.button", compare, "Show changes"),
      offer &&
        good &&
        record.stored &&
        index > 0 &&
        actionButton(offer, request, `${bundle.name} to run ${number}`, "Roll back to this"),
    ];
    const props = { key: number, "aria-current": number === to ? "true" : null };
    return h("li", props, recordView(record), h("div.buttons", null, buttons));
  });
  /** @type {[string, string][]} */
  const choices = stored.map(({ number, revision }) => [
    String(number),
    `Run ${number} · ${revision}`,
  ]);
  const range = h(
    "div.chips.end",
    null,
    menu("From", choices, String(from), (value) => setQuery({ cluster, from: value, to })),
    h("span.muted", null, "to"),
    menu("To", choices, String(to), (value) => setQuery({ cluster, from, to: value })),
  );
  const comparable = from && to;
  const diff = comparable
    ? whenLoaded(load("diff", { bundle: bundle.id, cluster, from, to }), diffView)
    : emptyState("list", "Nothing to compare", "A diff needs two runs whose manifests are stored.");
  return h(
    "div.history",
    null,
    card("Runs", h("ol.runs", null, items)),
    card("Changes", diff, Boolean(comparable) && range),
  );
}

/** @param {HistoryRecord} record */
function recordView(record) {
  const { number, action, outcome, counts, commit, rollbackTo, message, errors } = record;
  const user = record.requestedBy || record.user;
  const done = COUNTED.filter((name) => counts[name]).map((name) => `${counts[name]} ${name}`);
  const what = rollbackTo ? `Rollback to run ${rollbackTo}` : spaced(action);
  return [
    h(
      "div.heading",
      null,
      h("h3", null, `Run ${number}`),
      badge({ state: capitalize(outcome), severity: OUTCOMES.get(outcome) ?? "warning" }),
      record.rejected && badge({ state: "RolledBack", severity: "warning" }),
      h("small.end", null, age(record.time)),
    ),
    h(
      "p",
      null,
      code(record.revision),
      commit && [" at commit ", code(commit.slice(0, 7) + (record.dirty ? "-dirty" : ""))],
    ),
    h("p.muted", null, what, user && ` by ${user}`, done.length > 0 && `: ${done.join(", ")}`),
    message && h("p", null, h("q", null, message)),
    errors.map((error) => h("p.message", null, prose(error.message))),
    record.moreErrors > 0 && h("p.muted", null, `And ${record.moreErrors} more.`),
  ];
}

/** @param {Diff} diff */
function diffView({ changes, settings }) {
  const own = { action: "update", title: "The Bundle's settings", reason: "", lines: settings };
  const all = settings.length ? [...changes, own] : changes;
  return all.length
    ? changeList(all)
    : emptyState("check", "These runs applied the same manifests");
}
