"""Tell the destinations of Bundles and Projects what has changed, from the leader.

`observation` reads the state, `ledger` decides what is new, `reconciler` writes that to the
resource's status, and `delivery` sends what it finds there.
"""
