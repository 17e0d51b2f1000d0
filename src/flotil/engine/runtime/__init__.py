"""What one run holds: its inventory and what is kept beside it, lock, watches and report."""
