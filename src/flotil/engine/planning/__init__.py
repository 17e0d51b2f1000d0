"""From manifests and the cluster's state to a plan. It reads and dry-runs, and writes nothing."""
