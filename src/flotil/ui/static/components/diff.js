/** Show changes as `flotil diff` does: by group of clusters, by object and by field. */

import { h } from "../lib/dom.js";
import { capitalize, pluralize } from "../lib/text.js";
import { icon } from "./icon.js";
import { banner, errorBanner } from "./states.js";
import { someChips } from "./text.js";

/** @import {Change, Group, Line} from "../api/types.js" */

/** With more changes than this, only deletions begin unfolded. */
const UNFOLDED = 8;

const KINDS = new Map([
  ["delete", ["error", "−"]],
  ["replace", ["error", "!"]],
  ["create", ["ok", "+"]],
  ["update", ["warning", "~"]],
]);

/** @param {Line[]} lines */
export function diffLines(lines) {
  return h(
    "pre.lines",
    null,
    lines.map(({ op, text }) => h("span", { class: op }, text)),
  );
}

/** @param {Change[]} changes */
export function changeList(changes) {
  const items = changes.map(({ action, title, reason, lines }) => {
    const [severity, sign] = KINDS.get(action) ?? ["idle", "="];
    const heading = [
      h("span.badge", { class: severity }, `${sign} ${action}`),
      h("code", null, title),
      reason && h("span.muted", null, reason),
    ];
    const key = `${action} ${title}`;
    if (!lines.length) return h("div.object-change", { key }, h("div.title", null, heading));
    const open = changes.length <= UNFOLDED || severity === "error";
    const summary = h("summary.title", null, heading, icon("right"));
    return h("details.object-change", { key, open }, summary, diffLines(lines));
  });
  return h("div.changes", null, items);
}

/** @param {Group[]} groups */
export function groupList(groups) {
  return groups.map(({ clusters, also, summary, changes, omitted, errors }) =>
    h(
      "section.card.group",
      { key: `${also} ${clusters.join()}` },
      h(
        "header",
        null,
        h("h3", null, `${also ? "Also on" : "On"} ${pluralize(clusters.length, "cluster")}`),
        someChips(clusters, (name) => h("span.chip", null, name)),
        summary && h("span.muted.end", null, capitalize(summary)),
      ),
      errors.map((message) => errorBanner({ code: "", message })),
      changeList(changes),
      omitted > 0 &&
        banner("warning", "warning", `${pluralize(omitted, "more change")} not shown.`),
    ),
  );
}
