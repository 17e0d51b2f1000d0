"""Read what the dashboard shows. `base.py` is the interface that the routes call."""
