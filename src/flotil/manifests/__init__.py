"""Object identity and YAML. Nothing here touches the network."""

from flotil.manifests.objects import Json, Manifest, ObjectRef, Origin, dig, maps

__all__ = ["Json", "Manifest", "ObjectRef", "Origin", "dig", "maps"]
