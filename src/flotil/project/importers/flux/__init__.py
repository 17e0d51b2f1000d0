"""Import what Flux deploys, from a repository or from clusters.

`repository` or `cluster` collects each cluster's Flux objects. `kustomizations` and `releases`
translate them, `dependencies` orders the Bundles, and `retirement` writes the steps.
"""

from flotil.project.importers.flux.reader import read

__all__ = ["read"]
