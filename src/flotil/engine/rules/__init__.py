"""Decisions and transformations that need no cluster."""
