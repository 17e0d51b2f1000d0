"""Phrases that several views use."""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def bundle_title(cluster: str, namespace: str, name: str) -> str:
    return f"{cluster}: bundle {namespace}/{name}"
