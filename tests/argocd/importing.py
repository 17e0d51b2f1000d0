"""What the tests of `flotil import argocd` share."""

import yaml

from tests.support import objects as o

URL = "https://git.example.test/team/platform.git"
HERE = "https://kubernetes.default.svc"
CASCADE = "resources-finalizer.argocd.argoproj.io"
AUTOMATED = {"automated": {"prune": True, "selfHeal": True}}
TOKEN = "tok-9f2c71b0e4d85a36"


def text(*objects):
    return yaml.safe_dump_all(objects, sort_keys=False)


def argo(kind, name, **spec):
    return o.obj("argoproj.io/v1alpha1", kind, name, "argocd", spec=spec)


def app_spec(namespace, url=URL, source=None, **spec):
    base = {"project": "default", "destination": {"server": HERE, "namespace": namespace}}
    base |= {"source": {"repoURL": url, **source}} if source else {}
    return base | {"syncPolicy": AUTOMATED} | spec


def application(name, url=URL, source=None, **spec):
    made = argo("Application", name, **app_spec(name, url, source, **spec))
    return o.with_meta(made, finalizers=[CASCADE])


def cluster(name, server=None, **labels):
    data = {"name": name, "server": server or f"https://{name}.example.test"}
    data["config"] = f'{{"bearerToken": "{TOKEN}"}}'
    made = o.obj("v1", "Secret", name, "argocd", stringData=data)
    return o.with_meta(made, labels={"argocd.argoproj.io/secret-type": "cluster", **labels})


def chart(folder, **templates):
    name = folder.rpartition("/")[2]
    files = {f"{folder}/templates/{key}.yaml": body for key, body in templates.items()}
    return files | {f"{folder}/Chart.yaml": f"apiVersion: v2\nname: {name}\nversion: 1.0.0\n"}


VALUES_MAP = """\
apiVersion: v1
kind: ConfigMap
metadata: {name: "{{ .Release.Name }}-values"}
data: {values: {{ toJson .Values | quote }}}
"""
