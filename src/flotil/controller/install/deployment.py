"""The controller's Deployment. Its Pods meet the restricted Pod Security Standard."""

from collections.abc import Sequence

from flotil._version import __version__
from flotil.controller.install.rbac import ACCOUNT
from flotil.manifests import Json

DEPLOYMENT = "flotil-controller"
IMAGE = f"flotil:{__version__}"
PORT = 8080
WEBHOOK_PORT = 8081

_USER = 65532  # The Dockerfile uses the same user.
_LABELS = {"app.kubernetes.io/name": "flotil", "app.kubernetes.io/component": "controller"}


def workload(
    namespace: str,
    *,
    image: str = IMAGE,
    replicas: int = 2,
    settings: Sequence[str] = (),
    webhooks: bool = False,
) -> list[Json]:
    """Build the Deployment and its PodDisruptionBudget. `settings` are further arguments."""
    meta = {"name": DEPLOYMENT, "namespace": namespace, "labels": _LABELS}
    selector = {"matchLabels": _LABELS}
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": selector,
    }
    own = ["controller", f"--listen=:{PORT}", f"--namespace={namespace}"]
    program = container("controller", image, [*own, *settings], ready="/readyz")
    program["ports"] += [{"name": "webhooks", "containerPort": WEBHOOK_PORT}] * webhooks
    pod = pod_spec(ACCOUNT, program) | {"topologySpreadConstraints": [spread]}
    template = {"metadata": {"labels": _LABELS}, "spec": pod}
    return [
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": meta,
            "spec": {"replicas": replicas, "selector": selector, "template": template},
        },
        {
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": meta,
            "spec": {"maxUnavailable": 1, "selector": selector},
        },
        *[service(meta | {"name": "flotil-webhooks"}, "webhooks")] * webhooks,
    ]


def service(meta: Json, port: str) -> Json:
    """Build a Service for one port of the Pods that have its labels."""
    ports = [{"name": "http", "port": 80, "targetPort": port}]
    spec = {"selector": meta["labels"], "ports": ports}
    return {"apiVersion": "v1", "kind": "Service", "metadata": meta, "spec": spec}


def pod_spec(account: str, program: Json) -> Json:
    return {
        "serviceAccountName": account,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [program],
        "volumes": [{"name": "tmp", "emptyDir": {}}],
    }


def container(name: str, image: str, arguments: Sequence[str], *, ready: str) -> Json:
    def probe(path: str, failures: int) -> Json:
        request = {"path": path, "port": "http"}
        return {"httpGet": request, "timeoutSeconds": 5, "failureThreshold": failures}

    return {
        "name": name,
        "image": image,
        # The kubelet would expand $(NAME) in an argument, and reads $$ as $.
        "args": [each.replace("$", "$$") for each in arguments],
        "env": [{"name": "HOME", "value": "/tmp"}],
        "ports": [{"name": "http", "containerPort": PORT}],
        "livenessProbe": probe("/healthz", 6),
        "readinessProbe": probe(ready, 3),
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "2Gi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
    }
