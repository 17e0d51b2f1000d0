"""One bundle on one cluster: inventory, ownership, plan and execution."""
