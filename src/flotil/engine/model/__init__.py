"""The public types: what a user gives a run, and what it gives back."""
