"""Small manifests for tests."""

import copy

from flotil import ObjectRef

SIMULATE = "sandbox.flotil.dev/simulate"
RBAC = "rbac.authorization.k8s.io"


def obj(api_version, kind, name, namespace=None, **rest):
    meta = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": meta, **rest}


def with_meta(manifest, **values):
    manifest = copy.deepcopy(manifest)
    manifest["metadata"].update(values)
    return manifest


def annotated(manifest, annotations):
    return with_meta(
        manifest, annotations=manifest["metadata"].get("annotations", {}) | annotations
    )


def depending(manifest, *others, namespace):
    refs = [ObjectRef.of(other) for other in others]
    text = ",".join(f"{r.group}/namespaces/{namespace}/{r.kind}/{r.name}" for r in refs)
    return annotated(manifest, {"config.kubernetes.io/depends-on": text})


def config_map(name, namespace=None, **data):
    return obj("v1", "ConfigMap", name, namespace, data=data or {"key": "value"})


def config_maps(count):
    return [config_map(f"cm-{index}") for index in range(count)]


def secret(name, **values):
    return obj("v1", "Secret", name, stringData=values)


def namespace(name):
    return obj("v1", "Namespace", name)


def pod_template(name, image="example.test/app:1", simulate=None, **spec):
    meta = {"labels": {"app": name}} | ({"annotations": {SIMULATE: simulate}} if simulate else {})
    return {"metadata": meta, "spec": {"containers": [{"name": "app", "image": image}], **spec}}


def deployment(name, replicas=1, **template):
    spec = {"selector": {"matchLabels": {"app": name}}, "template": pod_template(name, **template)}
    spec |= {} if replicas is None else {"replicas": replicas}
    return obj("apps/v1", "Deployment", name, spec=spec)


def stateful_set(name, **template):
    return deployment(name, **template) | {"kind": "StatefulSet"}


def job(name, ttl=None, **template):
    spec = {"backoffLimit": 0, "template": pod_template(name, restartPolicy="Never", **template)}
    spec |= {} if ttl is None else {"ttlSecondsAfterFinished": ttl}
    return obj("batch/v1", "Job", name, spec=spec)


def service(name, **spec):
    return obj(
        "v1", "Service", name, spec={"selector": {"app": name}, "ports": [{"port": 80}]} | spec
    )


def claim(name, namespace=None, **spec):
    base = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}
    return obj("v1", "PersistentVolumeClaim", name, namespace, spec=base | spec)


def autoscaler(name):
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": name}
    spec = {"scaleTargetRef": target, "minReplicas": 1, "maxReplicas": 9}
    return obj("autoscaling/v2", "HorizontalPodAutoscaler", name, spec=spec)


def role(name, *rules, kind="Role"):
    """Each rule is (group, resource, "verb verb")."""
    listed = [{"apiGroups": [g], "resources": [r], "verbs": v.split()} for g, r, v in rules]
    return obj(f"{RBAC}/v1", kind, name, rules=listed)


def binding(name, subject):
    role_ref = {"apiGroup": RBAC, "kind": "Role", "name": name}
    return obj(f"{RBAC}/v1", "RoleBinding", name, roleRef=role_ref, subjects=[subject])


def crd(group, kind="Widget", *, status=False, properties=None):
    plural = f"{kind.lower()}s"
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    if properties is not None:
        spec = {"type": "object", "properties": properties}
        schema = {"type": "object", "properties": {"spec": spec}}
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    version |= {"subresources": {"status": {}}} if status else {}
    names = {"kind": kind, "plural": plural}
    spec = {"group": group, "scope": "Namespaced", "names": names, "versions": [version]}
    return obj(
        "apiextensions.k8s.io/v1", "CustomResourceDefinition", f"{plural}.{group}", spec=spec
    )


def widget(group, name, namespace=None, **spec):
    return obj(f"{group}/v1", "Widget", name, namespace, spec=spec or {"size": 1})


def api_service(group):
    spec = {
        "group": group,
        "version": "v1",
        "service": {"namespace": "default", "name": "no-such-service"},
        "insecureSkipTLSVerify": True,
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
    }
    return obj("apiregistration.k8s.io/v1", "APIService", f"v1.{group}", spec=spec)


def webhook(name, namespace, client_config, operations=("CREATE", "UPDATE"), resource="configmaps"):
    """Covers the objects of one namespace that are labelled `guarded`."""
    hook = {
        "name": "check.example.test",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": client_config,
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "objectSelector": {"matchExpressions": [{"key": "guarded", "operator": "Exists"}]},
        "rules": [
            {
                "apiGroups": [""],
                "apiVersions": ["v1"],
                "operations": list(operations),
                "resources": [resource],
            }
        ],
    }
    kind = "ValidatingWebhookConfiguration"
    return obj("admissionregistration.k8s.io/v1", kind, name, webhooks=[hook])


def guarded(manifest):
    return with_meta(manifest, labels={"guarded": "true"})
