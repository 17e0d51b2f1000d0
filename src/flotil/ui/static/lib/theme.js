/** Follow the system's light or dark setting, unless the user has chosen the other. */

import { redraw } from "./redraw.js";
import { store, stored } from "./storage.js";

const systemDark = matchMedia("(prefers-color-scheme: dark)");
const { dataset } = document.documentElement;

export function isDark() {
  return dataset.theme ? dataset.theme === "dark" : systemDark.matches;
}

export function toggleTheme() {
  const dark = !isDark();
  const chosen = dark ? "dark" : "light";
  dataset.theme = dark === systemDark.matches ? "" : chosen;
  store("theme", dataset.theme);
  redraw();
}

export function startTheme() {
  systemDark.addEventListener("change", redraw);
  dataset.theme = stored("theme");
}
