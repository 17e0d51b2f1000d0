"""What a sandbox's cluster offers, and what it must not."""

import base64
import contextlib
import http.server
import json
import os
import socket
import ssl
import threading
from pathlib import Path

import pytest
import yaml

from flotil.errors import InputError
from flotil.kube import Client, Resource, load_config
from flotil.sandbox.certificates import make_certificates
from flotil.sandbox.control_plane import _reserve_port
from tests.sandbox.support import eventually, manifest, members, needs_proc, supervisor_of

CONFIG_MAPS = Resource("", "v1", "ConfigMap", "configmaps", True)


def test_the_user_is_an_admin_who_may_impersonate_and_rbac_holds(kubectl):
    assert kubectl("auth", "can-i", "*", "*").strip() == "yes"
    assert 'User "guest" cannot list' in kubectl.attempt("get", "secrets", "--as=guest").stderr
    kubectl("create", "rolebinding", "guest", "--clusterrole=admin", "--user=guest")
    eventually(lambda: kubectl.attempt("get", "secrets,pods", "--as=guest").returncode == 0)


def test_only_the_user_can_reach_the_credentials_and_etcd(flotil_sandbox):
    private = flotil_sandbox.kubeconfig.resolve().parent
    secret = [private, flotil_sandbox.kubeconfig, *private.glob("cluster-*/*"), private / "etcd:0"]
    assert [path for path in secret if path.stat().st_mode & 0o077] == []
    token = yaml.safe_load(flotil_sandbox.kubeconfig.read_text())["users"][0]["user"]["token"]
    assert token not in repr(flotil_sandbox)


async def test_the_audit_log_has_each_request_by_the_time_of_its_reply(
    flotil_sandbox, flotil_namespace
):
    context = flotil_sandbox.contexts[0]
    async with Client(load_config(flotil_sandbox.kubeconfig, context)) as client:
        with flotil_sandbox.audit_log(context).open() as log:
            log.seek(0, os.SEEK_END)
            for number in range(50):
                name = f"c{number}"
                await client.create(
                    CONFIG_MAPS, flotil_namespace, manifest("v1", "ConfigMap", name)
                )
                (event,) = (json.loads(line) for line in log if flotil_namespace in line)
                assert (event["verb"], event["objectRef"]["name"]) == ("create", name)
                assert (event["level"], event["stage"]) == ("Metadata", "ResponseComplete")


def test_the_audit_log_leaves_out_the_sandboxs_own_work(flotil_sandbox, kubectl):
    kubectl("create", "deployment", "web", "--image=web:1")
    kubectl.wait("deployment/web", "condition=Available")
    lines = flotil_sandbox.audit_log(flotil_sandbox.contexts[0]).read_text().splitlines()
    events = [json.loads(line) for line in lines if kubectl.namespace in line]
    assert {event["user"]["username"] for event in events} == {"sandbox-admin"}
    assert [e["verb"] for e in events if e["verb"] not in ("get", "list", "watch")] == ["create"]


def test_an_unknown_context_has_no_audit_log(flotil_sandbox):
    with pytest.raises(InputError, match="no context 'paris'; it has sandbox-1"):
        flotil_sandbox.audit_log("paris")


def test_garbage_is_collected(kubectl):
    kubectl("create", "deployment", "web", "--image=web:1", "--replicas=2")
    kubectl.wait("deployment/web", "condition=Available")
    kubectl("delete", "deployment/web", "--cascade=foreground", "--timeout=60s")
    assert kubectl("get", "pods,replicasets", "-oname") == ""


@contextlib.contextmanager
def webhook(kubectl, client_config):
    name = f"{kubectl.namespace}.example.invalid"
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}
    hook = {
        "name": name,
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "clientConfig": client_config,
        "rules": [rule | {"operations": ["CREATE"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": kubectl.namespace}},
    }
    kind = "ValidatingWebhookConfiguration"
    kubectl.create(manifest("admissionregistration.k8s.io/v1", kind, name, webhooks=[hook]))
    try:
        yield lambda: kubectl.attempt("create", "configmap", "c", "--dry-run=server").stderr
    finally:
        kubectl("delete", kind, name)


class Deny(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        uid = review.pop("request")["uid"]
        review["response"] = {"uid": uid, "allowed": False, "status": {"message": "not today"}}
        body = json.dumps(review).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_a_webhook_on_loopback_is_called(kubectl, tmp_path):
    certificates = make_certificates()
    (tmp_path / "server.pem").write_bytes(certificates.server + certificates.server_key)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "server.pem")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Deny) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        config = {
            "url": f"https://127.0.0.1:{server.server_port}/",
            "caBundle": base64.b64encode(certificates.authority).decode(),
        }
        try:
            with webhook(kubectl, config) as refusal:
                assert "denied the request: not today" in eventually(refusal)
        finally:
            server.shutdown()


def test_a_webhook_behind_ready_pods_has_no_address_to_dial(kubectl):
    kubectl("run", "hook", "--image=web:1", "--port=443")
    kubectl("expose", "pod/hook", "--cluster-ip=None")
    kubectl.wait("pod/hook", "condition=Ready")
    with webhook(kubectl, {"service": {"namespace": kubectl.namespace, "name": "hook"}}) as refusal:
        assert 'no endpoints available for service "hook"' in eventually(refusal)


@needs_proc
def test_every_socket_is_on_loopback_even_with_an_autoscaler(flotil_sandbox, kubectl):
    kubectl("create", "deployment", "web", "--image=web:1")
    kubectl("autoscale", "deployment/web", "--min=1", "--max=3")
    kubectl.wait("hpa/web", "condition=ScalingActive=False")

    sockets = set()
    for pid in members(supervisor_of(flotil_sandbox.kubeconfig.parent)):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                sockets.add(str(descriptor.readlink()))
    rows = [
        row
        for table in Path("/proc/net").glob("[tu][cd]p*")
        for row in map(str.split, table.read_text().splitlines()[1:])
        if f"socket:[{row[9]}]" in sockets
    ]
    loopback, nobody, listening = "0100007F", "00000000", "0A"
    assert {row[1].partition(":")[0] for row in rows} == {loopback}
    assert {row[2].partition(":")[0] for row in rows} == {loopback, nobody}
    assert sum(row[3] == listening for row in rows) == len(flotil_sandbox.contexts)


@needs_proc
def test_a_reserved_port_stays_taken_until_its_server_starts():
    reservation, port = _reserve_port()
    with reservation, socket.socket() as rival:
        with pytest.raises(OSError, match="in use"):
            rival.bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()
