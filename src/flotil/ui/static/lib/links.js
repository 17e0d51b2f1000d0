/** The URL of each view. */

import { urlOf } from "./router.js";

/** @import {Query} from "./router.js" */

export const links = {
  /** @param {Query} [filters] */
  fleet: (filters) => urlOf("", "", filters),
  /** @param {string} id @param {Query} [query] */
  bundle: (id, query) => urlOf("bundles", id, query),
  /** @param {string} bundle @param {string} cluster */
  target: (bundle, cluster) => urlOf("targets", bundle, { cluster }),
  /** @param {string} id */
  project: (id) => urlOf("projects", id),
  clusters: () => urlOf("clusters"),
  /** @param {string} id */
  cluster: (id) => urlOf("clusters", id),
};
