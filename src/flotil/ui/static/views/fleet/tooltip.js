/** Describe the grid's cell that is under the pointer or has the focus. */

import { namesOf, remarkLine } from "../../components/cells.js";
import { badge, versionOf } from "../../components/status.js";
import { code, prose } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { redraw } from "../../lib/redraw.js";

/** @import {Selection} from "./filters.js" */

/** @type {HTMLElement | null} */
let anchor = null;

/** @param {Event} event */
function show({ target }) {
  anchor = target instanceof Element ? target.closest("a.cell") : null;
  redraw();
}

function hide() {
  anchor = null;
  redraw();
}

export const tooltipHandlers = {
  onpointerover: show,
  onpointerleave: hide,
  onkeyup: (/** @type {KeyboardEvent} */ event) =>
    event.key === "Escape" || event.key === "Tab" ? hide() : show(event),
};

/** @param {Selection} selection */
export function tooltip({ bundles, clusters }) {
  if (!anchor?.matches(":hover, :focus")) return null;
  const id = anchor.closest("[data-bundle]")?.getAttribute("data-bundle");
  const cluster = anchor.dataset.cluster ?? "";
  const bundle = bundles.find((each) => each.id === id);
  const cell = bundle?.cells.find((each) => each.clusters.includes(cluster));
  if (!bundle || !cell) return null;
  const { left, top, bottom } = anchor.getBoundingClientRect();
  const above = bottom > innerHeight - 160;
  const vars = { x: `${left}px`, y: `${above ? top : bottom}px` };
  return h(
    "div.tooltip",
    { role: "tooltip", class: above && "above", vars },
    h("strong", null, `${bundle.name} on ${namesOf(clusters)(cluster)}`),
    h("div.chips", null, badge(cell), code(versionOf(cell)), remarkLine(cell)),
    cell.message && h("p.message", null, prose(cell.message)),
  );
}
