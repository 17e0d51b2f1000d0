"""Phrases that several views use."""


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def located(ref: object, cluster: str) -> str:
    """An object, with its cluster if that is not the bundle's."""
    return f"{ref} on {cluster}" if cluster else str(ref)


def bundle_title(cluster: str, namespace: str, name: str) -> str:
    return f"{cluster}: bundle {namespace}/{name}"
