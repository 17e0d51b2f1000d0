"""A Flux repository of two clusters, and what the real `flux` and `helm` make of it."""

import json
import subprocess
from pathlib import Path

from flotil.manifests import ObjectRef, dump_yaml, parse_documents
from tests.sources.helm.support import chart, write

KUSTOMIZE, HELM = "kustomize.toolkit.fluxcd.io", "helm.toolkit.fluxcd.io"
SOURCE = "source.toolkit.fluxcd.io"
OWN = {"kind": "GitRepository", "name": "flux-system", "namespace": "flux-system"}
SETTINGS = {"DOMAIN": "example.test", "WORKERS": "3"}
WORKLOAD = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: NAME}
spec:
  selector: {matchLabels: {app: NAME}}
  template:
    metadata: {labels: {app: NAME}}
    spec: {containers: [{name: main, image: "web:1"}]}
"""
CRD = """\
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: carts.shop.example.test}
spec:
  group: shop.example.test
  names: {kind: Cart, plural: carts}
  scope: Namespaced
  versions: [{name: v1, served: true, storage: true, schema: {openAPIV3Schema: {type: object}}}]
"""


def obj(version, kind, name, namespace=None, **rest):
    meta = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": version, "kind": kind, "metadata": meta, **rest}


def kustomization(name, path, namespace="flux-system", **spec):
    spec = {"interval": "10m", "path": path, "prune": True, "sourceRef": OWN, **spec}
    return obj(f"{KUSTOMIZE}/v1", "Kustomization", name, namespace, spec=spec)


def release(name, namespace="shop", **spec):
    own = {} if "chartRef" in spec else {"chart": {"spec": {"chart": "./chart", "sourceRef": OWN}}}
    return obj(f"{HELM}/v2", "HelmRelease", name, namespace, spec={"interval": "10m"} | own | spec)


def source(kind, name, namespace="flux-system", **spec):
    return obj(f"{SOURCE}/v1", kind, name, namespace, spec={"interval": "10m", **spec})


def write_objects(root, files):
    return write(root, {k: dump_yaml(v) if isinstance(v, list) else v for k, v in files.items()})


def repository(root):
    """It nests Kustomizations, and uses each way in which Flux changes what it builds."""
    values = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "{{ .Release.Name }}-values"},
    }
    templates = {
        "templates/web.yaml": WORKLOAD.replace("NAME", '"{{ .Release.Name }}"'),
        "templates/values.yaml": dump_yaml([values]) + "data: {all: {{ toJson .Values | quote }} }",
        "crds/carts.yaml": CRD,
    }
    chart(root / "chart", templates)
    limit = "- {op: add, path: /spec/revisionHistoryLimit, value: 4}"
    patch = {"patch": limit, "target": {"kind": "Deployment"}}
    from_settings = [{"kind": "ConfigMap", "name": "settings"}]
    names = {
        "kind": "ConfigMap",
        "fieldSpecs": [{"kind": "HelmRelease", "path": "spec/valuesFrom/name"}],
    }
    files = {
        "infra/namespaces.yaml": [obj("v1", "Namespace", "shop")],
        "infra/deep/settings.yaml": [
            obj("v1", "ConfigMap", "settings", "flux-system", data=SETTINGS)
        ],
        "infra/notes.yaml": "not: a manifest",
        ".sourceignore": "notes.yaml",
        "shared.txt": "for $${HOME} at ${DOMAIN}",
        "part/kustomization.yaml": {"kind": "Component", "resources": ["account.yaml"]},
        "part/account.yaml": [obj("v1", "ServiceAccount", "${TIER:=basic}")],
        "apps/worker.yaml": [
            kustomization(
                "worker",
                "./worker",
                targetNamespace="shop",
                namePrefix="a-",
                components=["../part"],
                images=[{"name": "web", "newTag": "${TAG}"}],
                patches=[patch],
                commonMetadata={"labels": {"team": "a"}, "annotations": {"on-call": "b"}},
                postBuild={"substitute": {"HOST": "w.${DOMAIN}"}, "substituteFrom": from_settings},
                prune=False,
            )
        ],
        "worker/worker.yaml": WORKLOAD.replace("NAME", "worker") + "  replicas: ${WORKERS}\n",
        "worker/kustomization.yaml": {
            "resources": ["worker.yaml"],
            "configMapGenerator": [
                {"name": "worker", "files": ["../shared.txt"], "literals": ["host=${HOST}"]}
            ],
        },
        "apps/web/values.yaml": "fromFile: ${DOMAIN}\nport: 1\n",
        "apps/web/names.yaml": {"nameReference": [names]},
        "apps/web/kustomization.yaml": {
            "namespace": "shop",
            "resources": ["release.yaml"],
            "configurations": ["names.yaml"],
            "configMapGenerator": [{"name": "web", "files": ["values.yaml"]}],
        },
        "apps/web/release.yaml": [
            release(
                "web",
                targetNamespace="shop",
                valuesFrom=[{"kind": "ConfigMap", "name": "web"}],
                values={
                    "port": "${WORKERS}",
                    "script": "$${HOME}",
                    "${KEY}": "web.${DOMAIN}",
                    "tag": "v${TAG}",
                },
                postRenderers=[{"kustomize": {"patches": [patch]}}],
            )
        ],
    }
    for cluster, tag in (("staging", "2a"), ("production", "1a")):
        variables = {"substitute": {"TAG": tag, "KEY": "host"}, "substituteFrom": from_settings}
        controller = obj("v1", "ServiceAccount", "kustomize-controller", "flux-system")
        controller["metadata"]["labels"] = {"app.kubernetes.io/part-of": "flux"}
        files |= {
            f"clusters/{cluster}/flux-system/gotk-components.yaml": [controller],
            f"clusters/{cluster}/flux-system/gotk-sync.yaml": [
                source(
                    "GitRepository",
                    "flux-system",
                    url="https://git.invalid/shop",
                    ref={"branch": "main"},
                ),
                kustomization("flux-system", f"./clusters/{cluster}"),
            ],
            f"clusters/{cluster}/all.yaml": [
                kustomization("apps", "./apps", dependsOn=[{"name": "infra"}], postBuild=variables),
                kustomization("infra", "./infra", wait=True),
            ],
        }
    return write_objects(root, files)


def run(*command, given=None):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def documents(text):
    return [value for value, _ in parse_documents(text.encode(), "")]


def flux_build(root, cluster):
    """Yield each Kustomization with its objects. A dry run takes only inline variables."""
    pending = [kustomization("flux-system", f"./clusters/{cluster}")]
    for each in pending:
        spec, name = json.loads(json.dumps(each["spec"])), each["metadata"]["name"]
        if (post := spec.get("postBuild")) and post.pop("substituteFrom", None):
            post["substitute"] = SETTINGS | post["substitute"]
        Path("built.yaml").write_text(dump_yaml([each | {"spec": spec}]))
        options = "--dry-run", "--kustomization-file=built.yaml", "--ignore-paths=notes.yaml"
        found = documents(run("flux", "build", "ks", name, *options, "--path", root / spec["path"]))
        pending += (
            x for x in found if x["kind"] == "Kustomization" and x["metadata"]["name"] != name
        )
        yield each, found


def helm_options(built):
    """Write the values files of the one HelmRelease among the objects, as Flux orders them."""
    [spec] = (each["spec"] for each in built if each["kind"] == "HelmRelease")
    [data] = (x["data"] for x in built if x["metadata"]["name"] == spec["valuesFrom"][0]["name"])
    write(Path(), {"first.yaml": data["values.yaml"], "second.yaml": spec["values"]})
    return "--namespace=shop", "--values=first.yaml", "--values=second.yaml"


def by_ref(objects):
    return {ObjectRef.of(each): each for each in objects}
