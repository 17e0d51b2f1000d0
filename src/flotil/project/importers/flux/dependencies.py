"""Work out `dependsOn` among the Bundles of one cluster.

A Kustomization may have become no Bundle, or several. What waited for it waits for all of them.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from flotil.errors import InputError
from flotil.manifests import ObjectRef
from flotil.project.importers.flux.kustomizations import health_check_refs
from flotil.project.importers.flux.model import HELM_RELEASE, FluxObject, Installation
from flotil.project.importers.flux.settings import Translation


def read_depends_on(owner: FluxObject, flux: Installation) -> list[FluxObject]:
    found = []
    for each in owner.spec.sections("dependsOn"):
        place = each.text("namespace", owner.ref.namespace), each.required("name")
        ref = ObjectRef(*owner.ref.group_kind, *place)
        if other := flux.objects.get(ref):
            found.append(other)
        else:
            problem = f"{ref} was not found, so nothing waits for it."
            owner.report(each, "name", problem, "Add it to dependsOn once it is a Bundle.")
    return found


class Graph:
    def __init__(
        self,
        flux: Installation,
        bundles: Mapping[FluxObject, Translation],
        declared: Mapping[FluxObject, list[FluxObject]],
    ) -> None:
        self._flux, self._bundles, self._declared = flux, bundles, declared
        self._edges: dict[FluxObject, list[FluxObject]] = {each: [] for each in bundles}

    def solve(self) -> dict[FluxObject, list[FluxObject]]:
        """Return each Bundle's dependencies, without those that others imply."""
        for owner in self._bundles:
            # A Kustomization created it only once its own dependencies were ready.
            for asking in (owner, *owner.ancestors()):
                for named in self._declared.get(asking, ()):
                    for other in self._awaited(named, set()):
                        self._require(owner, other, is_own=asking is owner and other is named)
        for owner, found in self._bundles.items():
            for ref in found.needs:
                if holder := self._flux.declared.get(ref):
                    self._add(owner, holder[0])
                elif ref.kind != "Namespace" and owner.parent:
                    self._add(owner, owner.parent)  # An ExternalSecret there may create it.
        for owner in self._bundles:
            if owner.ref.group_kind != HELM_RELEASE:
                for above in owner.ancestors():
                    self._add(owner, above)
        return {
            owner: [x for x in edges if not any(y is not x and self.reaches(y, x) for y in edges)]
            for owner, edges in self._edges.items()
        }

    def _require(self, owner: FluxObject, other: FluxObject, *, is_own: bool) -> None:
        if other.failure and other not in self._bundles:
            problem = f"It waited for {other.ref}, which is not imported."
        elif not self._add(owner, other) and is_own:
            problem = f"It and {other.ref} wait for each other, so it no longer does."
        else:
            return
        owner.report(owner.spec, "dependsOn", problem, "Check the order before a first install.")

    def _awaited(self, named: FluxObject, seen: set[FluxObject]) -> Iterator[FluxObject]:
        """Yield the Bundles, and what is not imported, that make a Flux object ready."""
        if named in seen:
            return
        seen.add(named)
        if named in self._bundles or named.failure:
            yield named
        others = [] if named in self._bundles else list(self._declared.get(named, ()))
        if named.ref.group_kind != HELM_RELEASE:
            # Flux retried until a release's CRDs were there, so a release always counts.
            with suppress(InputError):
                children, waits = self._flux.children(named), named.spec.flag("wait")
                others += (x for x in children if waits or x.ref.group_kind == HELM_RELEASE)
                for _, ref in () if waits else health_check_refs(named):
                    ref = ref._replace(namespace=ref.namespace or named.ref.namespace)
                    others += filter(None, [self._flux.objects.get(ref)])
        for each in others:
            yield from self._awaited(each, seen)

    def _add(self, owner: FluxObject, other: FluxObject) -> bool:
        """Add a dependency, unless it would close a cycle."""
        if other not in self._bundles or self.reaches(other, owner):
            return False
        if other not in self._edges[owner]:
            self._edges[owner].append(other)
        return True

    def reaches(self, start: FluxObject, goal: FluxObject) -> bool:
        seen, pending = {start}, [start]
        while pending:
            new = set(self._edges[pending.pop()]) - seen
            seen |= new
            pending += new
        return goal in seen
