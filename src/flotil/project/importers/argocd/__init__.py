"""Import what Argo CD deploys, from a repository (`declared.py`) or from a cluster (`live.py`).

Each gives the Applications and ApplicationSets of an `Installation`. `application.py` translates
one Application, `naming.py` and `ordering.py` relate them, and `retirement.py` writes the steps.
"""

from flotil.project.importers.argocd.reader import read

__all__ = ["read"]
