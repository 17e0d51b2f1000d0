"""Put Kubernetes manifests on clusters, and remove exactly what was put there.

docs/reference/python.md says which names are the public API. They load on first use, so that
`flotil --help` does not have to import an HTTP client.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from flotil._version import __version__ as __version__

_MODULES = ("blocking", "events", "fleet", "hub", "lifecycle", "project")

if TYPE_CHECKING:
    from flotil import blocking as blocking
    from flotil import events as events
    from flotil import fleet as fleet
    from flotil import hub as hub
    from flotil import lifecycle as lifecycle
    from flotil import project as project
    from flotil._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return import_module(f"flotil.{name}")
        if name == "__all__" or not name.startswith("_"):
            public = import_module("flotil._public")
            if name == "__all__" or name in public.__all__:
                return getattr(public, name)
        raise AttributeError(f"module 'flotil' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__getattr__("__all__"), "__version__", *_MODULES]
