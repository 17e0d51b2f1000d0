"""The dashboard: a JSON API over the library's calls, and the pages that show it.

`server.py` starts it. `routes.py` is the API, `documents.py` has its types, `sources/` reads them
from a hub or from the clusters themselves, and `access/` decides who may see and do what.
"""

from flotil.ui.access.settings import Oidc, SignIn
from flotil.ui.server import Server, serve

__all__ = ["Oidc", "Server", "SignIn", "serve"]
