/** The parts that pages are made of: a header, cards, tabs and tables. */

import { h } from "../lib/dom.js";
import { param, withQuery } from "../lib/router.js";
import { icon } from "./icon.js";

/** @import {Child} from "../lib/dom.js" */

/** @param {{trail?: [string, string][], title: Child, status?: Child, actions?: Child}} parts */
export function pageHeader({ trail, title, status, actions }) {
  const crumbs = trail?.map(([label, href]) => [h("a", { href }, label), icon("right")]);
  return h(
    "header.page-header",
    null,
    crumbs && h("nav.trail", { "aria-label": "Breadcrumb" }, crumbs),
    h("div.heading", null, h("h1", null, title), status),
    actions,
  );
}

/**
 * @param {string} title
 * @param {Child} content
 * @param {Child} [aside]
 */
export function card(title, content, aside) {
  const header = h("header", null, h("h2", null, title), aside);
  return h("section.card", { "aria-label": title }, header, content);
}

/**
 * Show the tab that the URL names, or else the first.
 *
 * @param {{name: string, label: string, view: () => Child}[]} all
 */
export function tabs(all) {
  const current = all.find(({ name }) => name === param("tab")) ?? all[0];
  const anchors = all.map((tab) => {
    const href = withQuery({ tab: tab === all[0] ? "" : tab.name });
    return h("a", { href, "aria-current": tab === current ? "page" : null }, tab.label);
  });
  return [
    h("nav.tabs", { "aria-label": "Sections" }, anchors),
    h("div.stack", { key: current.name }, current.view()),
  ];
}

/**
 * At a phone's width, each row becomes a block whose cells are named.
 *
 * @param {string[]} headings
 * @param {{key: string | number, cells: Child[], current?: boolean}[]} rows
 */
export function table(headings, rows) {
  const head = headings.map((text) => h("th", { scope: "col" }, text));
  const body = rows.map(({ key, cells, current }) =>
    h(
      "tr",
      { key, "aria-current": current ? "true" : null },
      cells.map((cell, index) => h("td", { "data-heading": headings[index] }, cell)),
    ),
  );
  return h("table.table", null, h("thead", null, h("tr", null, head)), h("tbody", null, body));
}
