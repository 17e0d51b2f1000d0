/** Search boxes and menus whose values are kept in the URL. */

import { h } from "../lib/dom.js";
import { param, setQuery } from "../lib/router.js";
import { icon } from "./icon.js";

/** @param {(value: string) => void} callback */
export function onValue(callback) {
  return (/** @type {{target: HTMLInputElement}} */ event) => callback(event.target.value);
}

/** @param {string} label */
export function searchBox(label) {
  const input = h("input", {
    type: "search",
    name: "q",
    value: param("q"),
    placeholder: label,
    "aria-label": label,
    "aria-keyshortcuts": "/",
    autocomplete: "off",
    spellcheck: "false",
    oninput: onValue((q) => setQuery({ q })),
  });
  return h("div.search", null, icon("search"), input, h("kbd", { "aria-hidden": true }, "/"));
}

/**
 * @param {string} label
 * @param {[value: string, text: string][]} choices
 * @param {string} value One that is no choice is shown too, since it is in force.
 * @param {(value: string) => void} choose
 */
export function menu(label, choices, value, choose) {
  const all = choices.some(([each]) => each === value) ? choices : [...choices, [value, value]];
  const options = all.map(([each, text]) => h("option", { key: each, value: each }, text));
  return h(
    "select",
    { name: label, "aria-label": label, value, onchange: onValue(choose) },
    options,
  );
}
