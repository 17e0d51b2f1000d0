"""The shared dashboard's Deployment and Service.

It has one replica, since sign-ins are kept in memory, and a restart only asks people to sign in.
"""

from collections.abc import Sequence

from flotil.controller.install.deployment import container, pod_spec, service
from flotil.controller.install.rbac import DASHBOARD, dashboard_access
from flotil.manifests import Json

OIDC_SECRET = "flotil-ui-oidc"
OIDC_SECRET_VARIABLE = "FLOTIL_OIDC_CLIENT_SECRET"

_LABELS = {"app.kubernetes.io/name": "flotil", "app.kubernetes.io/component": "ui"}


def dashboard(namespace: str, *, image: str, arguments: Sequence[str]) -> list[Json]:
    """Build its objects and rights. `arguments` run `flotil ui` at the container's port."""
    meta = {"name": DASHBOARD, "namespace": namespace, "labels": _LABELS}
    program = container("ui", image, arguments, ready="/healthz")
    secret = {"name": OIDC_SECRET, "key": "client-secret", "optional": True}
    program["env"].append({"name": OIDC_SECRET_VARIABLE, "valueFrom": {"secretKeyRef": secret}})
    template = {"metadata": {"labels": _LABELS}, "spec": pod_spec(DASHBOARD, program)}
    spec = {"replicas": 1, "selector": {"matchLabels": _LABELS}, "template": template}
    return [
        *dashboard_access(namespace),
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": meta, "spec": spec},
        service(meta, "http"),
    ]
