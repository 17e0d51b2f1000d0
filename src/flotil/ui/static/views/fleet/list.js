/** Bundles as a list, in which clusters that are alike share a line. */

import { cellList, namesOf, readiness } from "../../components/cells.js";
import { badge } from "../../components/status.js";
import { prose } from "../../components/text.js";
import { h } from "../../lib/dom.js";
import { links } from "../../lib/links.js";
import { memoizeAged } from "../../lib/redraw.js";

/** @import {Selection} from "./filters.js" */

export const bundleList = memoizeAged((/** @type {Selection} */ { bundles, clusters }) => {
  const nameOf = namesOf(clusters);
  const items = bundles.map((bundle) =>
    h(
      "li",
      { key: bundle.id },
      h(
        "div.summary",
        null,
        h("a.name", { href: links.bundle(bundle.id) }, bundle.name),
        badge(bundle),
        h("small.line", null, bundle.namespace),
        readiness(bundle),
      ),
      bundle.cells.length ? cellList(bundle, nameOf) : h("p.message", null, prose(bundle.message)),
    ),
  );
  return h("ul.bundle-list", null, items);
});
