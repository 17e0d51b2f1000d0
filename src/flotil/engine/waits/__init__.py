"""Waiting for objects, readiness checks and exports."""
