"""Compose notifications and send them. Runs and the controller both use this package.

`subscriptions` says who hears of what, `messages` words it, and `destination` sends it.
"""
