/** The documents of the dashboard's API. Times are RFC 3339, and IDs are opaque. */

export type Severity = "error" | "unknown" | "warning" | "progress" | "ok";
export type ActionName = "approve" | "rollback" | "suspend" | "resume" | "reconcile";

export interface Problem {
  code: string;
  message: string;
  remedy?: string;
}

export interface Session {
  signedIn: boolean;
  user: string | null;
  methods: ("link" | "token" | "oidc")[];
  source: { mode: "hub" | "project" | "fleet" | "context"; title: string } | null;
  version: string | null;
  token: string | null;
}

export interface Status {
  state: string;
  severity: Severity;
}

export interface Cluster extends Status {
  id: string;
  name: string;
  type: string;
  namespace: string | null;
  labels: Record<string, string> | null;
  version: string | null;
  message: string;
  lastSeen: string | null;
  paused: boolean;
  pauseReason: string;
}

export interface Versioned {
  revision: string | null;
  commit: string | null;
  version?: string | null;
}

/** The state of a bundle on the clusters that are alike. */
export interface Cell extends Status, Versioned {
  clusters: string[];
  health: string;
  drift: string;
  pending: boolean;
  message: string;
  staleSince: string | null;
}

export interface Action {
  action: ActionName;
  allowed: boolean;
  reason: string | null;
}

export interface Bundle extends Status, Versioned {
  id: string;
  name: string;
  namespace: string;
  project: string | null;
  message: string;
  ready: number;
  selected: number;
  awaiting: number;
  suspended: string | null;
  held: { since: string | null; user: string; message: string; cause: string } | null;
  departed: boolean;
  cells: Cell[];
}

export interface Project extends Status {
  id: string;
  name: string;
  namespace: string;
  message: string;
  commit: string | null;
  awaiting: number;
  suspended: string | null;
  bundles: string[];
  actions: Action[];
}

export interface Overview {
  loading: boolean;
  staleSince: string | null;
  notices: { severity: Severity; message: string }[];
  clusters: Cluster[];
  projects: Project[];
  bundles: Bundle[];
}

export interface Stage {
  name: string;
  clusters: string[];
  state: string;
  reason: string | null;
  soakSeconds: number | null;
  soakEnds: string | null;
  needsApproval: boolean;
  ready: number;
  failed: number;
}

export interface Dependency extends Status {
  id: string | null;
  name: string;
}

export interface BundleDetail extends Bundle {
  staleSince: string | null;
  clusters: Cluster[];
  sources: { source: string; revision: string }[];
  stages: Stage[];
  approvals: { token: string; action: string; stage: string | null }[];
  dependsOn: Dependency[];
  dependents: Dependency[];
  warnings: string[];
  actions: Action[];
}

export interface Line {
  op: "add" | "remove" | "change" | "context";
  text: string;
}

export interface Change {
  action: string;
  title: string;
  reason: string;
  lines: Line[];
}

export interface Group {
  clusters: string[];
  also: boolean;
  summary: string | null;
  changes: Change[];
  omitted: number;
  errors: string[];
}

export interface Pending {
  groups: Group[];
  notes: string[];
  errors: Problem[];
}

export interface HistoryRecord extends Versioned {
  number: number;
  time: string;
  action: string;
  outcome: string;
  user: string | null;
  requestedBy: string | null;
  message: string | null;
  dirty: boolean;
  counts: Record<string, number>;
  errors: Problem[];
  moreErrors: number;
  rollbackTo: number | null;
  good: boolean;
  rejected: boolean;
  stored: boolean;
}

export interface History {
  cluster: string | null;
  clusters: { id: string; name: string }[];
  history: HistoryRecord[];
}

export interface Diff {
  from: number | null;
  to: number;
  changes: Change[];
  settings: Line[];
}

export interface ObjectRef {
  group: string;
  kind: string;
  namespace: string | null;
  name: string;
}

export interface ObjectNode {
  id: string;
  object: ObjectRef;
  health: string;
  severity: Severity;
  judged: boolean;
  drift: string | null;
  message: string;
  source: string | null;
  created: string | null;
  children: ObjectNode[];
}

export interface ObjectEvent {
  node: string;
  object: ObjectRef;
  type: string;
  reason: string;
  message: string;
  count: number;
  time: string | null;
}

export interface Target {
  bundle: { id: string; name: string };
  cluster: Cluster;
  cell: Cell;
  actions: Action[];
  error: Problem | null;
  staleSince: string | null;
  notes: string[];
  objects: ObjectNode[];
  events: ObjectEvent[];
}

export interface ObjectDetail {
  node: ObjectNode;
  manifest: string | null;
  events: ObjectEvent[];
  drift: { lines: Line[]; note: string | null } | null;
}

export interface Definition {
  id: string;
  name: string;
  namespace: string;
  phase: string | null;
  severity: Severity;
  message: string;
  controlPlaneVersion: string | null;
  versions: { role: string; version: string; machines: number }[];
  pivotStep: string | null;
  hostTasks: { host: string; steps: string[] }[];
  warnings: string[];
}

export interface Operation extends Status {
  id: string;
  kind: "move" | "pivot";
  title: string;
  source: string;
  target: string;
  steps: { name: string; state: string }[];
  warnings: string[];
}

export interface Clusters {
  clusters: (Cluster & { bundles: number; unhealthy: number })[];
  errors: Problem[];
  definitions: Definition[];
  operations: Operation[];
}

export interface ActionRequest {
  action: ActionName;
  bundle?: string;
  project?: string;
  cluster?: string;
  tokens?: string[];
  to?: number;
  message?: string;
}

export interface Preview {
  title: string;
  digest: string;
  effects: string[];
  notes: string[];
  groups: Group[];
  destructive: boolean;
  refusal: Problem | null;
}

export interface Outcome {
  state: string;
  message: string;
}
