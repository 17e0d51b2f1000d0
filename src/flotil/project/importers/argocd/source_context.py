"""One source of an Application, with all that the translation of its tool needs."""

import posixpath
import re
from dataclasses import dataclass

from flotil.manifests import dig
from flotil.project.importers.argocd.model import Findings, Installation, Node, UnsupportedError
from flotil.project.importers.argocd.repositories import Checkout, without_login
from flotil.project.importers.fields import Fields

_REVISIONS = {
    "ARGOCD_APP_REVISION": None,
    "ARGOCD_APP_REVISION_SHORT": 7,
    "ARGOCD_APP_REVISION_SHORT_8": 8,
}


@dataclass(frozen=True)
class AppSource:
    app: Node
    argo: Installation
    fields: Fields
    index: int
    checkout: Checkout | None
    """A chart in a repository, or an OCI artifact, has none."""
    path: str
    refs: dict[str, Checkout]
    """The repositories of the sources that have a `ref`, by names such as `$values`."""
    findings: Findings

    def substitute(self, text: str, fields: Fields, key: str) -> str:
        """Replace Argo CD's build variables. It replaces any other variable with nothing."""
        spec = self.app.spec
        known = {
            "$": "$",
            "ARGOCD_APP_NAME": self.argo.instance_name(self.app),
            "ARGOCD_APP_NAMESPACE": spec.section("destination").text("namespace"),
            "ARGOCD_APP_PROJECT_NAME": spec.text("project"),
            "ARGOCD_APP_SOURCE_PATH": self.fields.text("path"),
            "ARGOCD_APP_SOURCE_REPO_URL": without_login(self.fields.text("repoURL")),
            "ARGOCD_APP_SOURCE_TARGET_REVISION": self.fields.text("targetRevision"),
        }

        def value(found: re.Match[str]) -> str:
            name = found[1] or found[2] or ""
            if name in _REVISIONS:
                return self._revision(fields, key)[: _REVISIONS[name]]
            return known.get(name, "")

        return re.sub(r"\$(?:\{([^}]*)\}|([-*#$@!?0-9]|\w+))", value, text, flags=re.ASCII)

    def _revision(self, fields: Fields, key: str) -> str:
        sync = dig(self.app.fields.value, "status", "sync")
        revisions = dig(sync, "revisions") or [dig(sync, "revision")]
        problem = "It uses ARGOCD_APP_REVISION, which a Bundle lacks."
        found = revisions[self.index : self.index + 1] if isinstance(revisions, list) else []
        if not (found and isinstance(found[0], str)):
            remedy = "Import from the cluster, whose Application has the deployed revision."
            raise UnsupportedError(fields, key, problem, remedy)
        remedy = "The deployed revision was written out. Replace it with a variable that CI sets."
        self.findings.partial(fields, key, problem, remedy)
        return found[0]


def inside(fields: Fields, key: str, path: str) -> str:
    """Normalize a path of a repository, which it may not leave."""
    normal = posixpath.normpath(path)
    if normal.partition("/")[0] in ("..", "") or re.search(r"[\x00-\x1f]", normal):
        raise fields.error(key, "is not a path inside the repository")
    return normal
