/** Line icons on a grid of 16. Each state has a shape of its own, so none rests on colour. */

import { h } from "../lib/dom.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5z";

const PATHS = {
  check: "M3.25 8.5l3 3l6.5-7",
  cross: "M4 4l8 8M12 4l-8 8",
  offline: "M2 2l12 12M5 5.5a3.5 3.5 0 0 0-.5 7H10M7.5 3.5a4 4 0 0 1 4.4 3.5a2.8 2.8 0 0 1 2.2 3.7",
  drift: "M3 6h10M3 10h10M10.5 2.5l-5 11",
  gate: "M3.5 7.25h9v6.5h-9zM5.5 7.25V4.75a2.5 2.5 0 0 1 5 0v2.5",
  sync: "M13.5 7a5.6 5.6 0 0 0-10.3-2M2.75 2v3.25H6M2.5 9a5.6 5.6 0 0 0 10.3 2M13.25 14v-3.25H10",
  clock: `${RING}M8 4.75V8l2.25 1.5`,
  pause: "M5.5 3.5v9M10.5 3.5v9",
  play: "M4.5 2.75v10.5L13 8z",
  undo: "M5.5 2.5l-3 3l3 3M2.5 5.5h7a3.75 3.75 0 0 1 0 7.5H6",
  question: "M5.25 5.5a2.75 2.75 0 1 1 4 2.45C8.5 8.35 8 8.9 8 9.9M8 13v.01",
  absent: `${RING}M5.5 8h5`,
  warning: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.6v.01",
  info: `${RING}M8 7.5v3.5M8 5v.01`,
  up: "M8 13V3M4 7l4-4l4 4",
  right: "M6 3.5L10.5 8L6 12.5",
  search: "M7 2.25a4.75 4.75 0 1 0 0 9.5a4.75 4.75 0 0 0 0-9.5zM10.5 10.5L14 14",
  grid: "M2.5 2.5h4v4h-4zM9.5 2.5h4v4h-4zM2.5 9.5h4v4h-4zM9.5 9.5h4v4h-4z",
  list: "M2.5 4h11M2.5 8h11M2.5 12h11",
  cluster: "M2.25 2.5h11.5v4.5H2.25zM2.25 9h11.5v4.5H2.25zM4.75 4.75v.01M4.75 11.25v.01",
  bundle: "M8 1.75l5.5 3v6.5l-5.5 3l-5.5-3v-6.5zM2.5 4.75L8 7.75l5.5-3M8 7.75v6.5",
  sun: "M8 5.25a2.75 2.75 0 1 0 0 5.5a2.75 2.75 0 0 0 0-5.5zM8 1v1.5M8 13.5V15M1 8h1.5M13.5 8H15M3 3l1 1M12 12l1 1M13 3l-1 1M4 12l-1 1",
  moon: "M13.75 9.5A6 6 0 1 1 6.5 2.25a5.2 5.2 0 0 0 7.25 7.25z",
  leave: "M6.5 2.5h-4v11h4M10.5 5l3 3l-3 3M13.5 8h-7",
};

/** @typedef {keyof typeof PATHS} IconName */

/** @param {IconName} name */
export function icon(name) {
  return h(
    "svg.icon",
    { viewBox: "0 0 16 16", "aria-hidden": true },
    h("path", { d: PATHS[name] }),
  );
}
