import base64
import json
import re
import subprocess
from pathlib import Path

import yaml

DEPLOYMENT = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ .Release.Name }}-{{ .Chart.Name }}}
spec:
  replicas: {{ .Values.replicas }}
  selector: {matchLabels: {app: {{ .Release.Name }}-{{ .Chart.Name }}}}
  template:
    metadata:
      labels: {app: {{ .Release.Name }}-{{ .Chart.Name }}}
      annotations:
        checksum/login: {{ toJson .Values.login | sha256sum }}
        settings: {{ toJson .Values.settings | quote }}
    spec:
      containers: [{name: main, image: "app:{{ .Values.tag }}"}]
""".replace("}}}}", "}} }}").replace("}}}", "}} }")
SECRET = """\
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}-{{ .Chart.Name }}
stringData:
  {{- range $key, $value := .Values.login }}
  {{ $key }}: {{ printf "<%v>" $value | quote }}
  {{- end }}
"""


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else yaml.safe_dump(content))


def chart(folder, *, values=None, **metadata):
    """Its Pods restart if any value changes, and `login` ends up in a Secret."""
    defaults = {"replicas": 1, "tag": "1", "settings": {}, "login": {}} | (values or {})
    write(
        {
            f"{folder}/Chart.yaml": {
                "apiVersion": "v2",
                "name": Path(folder).name,
                "version": "1.0.0",
            }
            | metadata,
            f"{folder}/values.yaml": defaults,
            f"{folder}/templates/deployment.yaml": DEPLOYMENT,
            f"{folder}/templates/secret.yaml": SECRET,
        }
    )


def shell(command, *statuses):
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", command], capture_output=True, text=True, check=False
    )
    assert done.returncode in (statuses or (0,)), f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout + done.stderr


def encrypt(name, values):
    if not Path("../age.key").exists():
        shell("age-keygen -o ../age.key")
    write({name: values})
    shell(f"sops --encrypt --in-place --age $(age-keygen -y ../age.key) {name}")


def assert_hidden(folder, said, *secrets):
    text = said + "".join(p.read_text() for p in Path(folder).rglob("*") if p.is_file())
    for secret in secrets:
        assert secret not in text
        assert base64.b64encode(secret.encode()).decode() not in text


def snapshot(places):
    """The identity and content of what the releases made, down to their ReplicaSets."""
    found = {}
    for context, namespace in places:
        kubectl = f"kubectl --context {context} -n {namespace}"
        shell(f"{kubectl} rollout status deployments --timeout=300s")
        listed = shell(f"{kubectl} get deployments,replicasets,secrets,jobs -l '!owner' -o json")
        for item in json.loads(listed)["items"]:
            if "flotil" not in (name := item["metadata"]["name"]):
                content = item["metadata"]["uid"], item.get("spec"), item.get("data")
                found[context, namespace, item["kind"], name] = content
    return found


def follow(report):
    """Run a report's commands as they are printed, and return all that they said."""
    said = ""
    for command in re.findall(r"(?m)^ {7}(\S.*)", report):
        if command.startswith("flotil diff") and "--adopt" in command:
            said += (preview := shell(command, 1))
            changed = re.findall(r"(?m)^ {4,}[-+~] (\S+)", preview)
            assert changed, preview
            assert all(re.match(r"\.?metadata\.(labels|annotations)", x) for x in changed), preview
        else:
            said += shell(command)
    return said
