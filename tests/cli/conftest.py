import subprocess

import pytest


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    """No test sees the colours or the clusters of whoever runs it."""
    for name in ("NO_COLOR", "FORCE_COLOR", "FLOTIL_DEBUG", "KUBERNETES_SERVICE_HOST", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "kube-cache"))


@pytest.fixture
def kubectl(flotil_sandbox, flotil_namespace):
    def call(*args):
        command = [flotil_sandbox.kubectl, "-n", flotil_namespace, *args]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    return call


@pytest.fixture
def shop(flotil_sandbox, flotil_namespace, monkeypatch):
    """The flags that name a bundle in a namespace of its own."""
    monkeypatch.setenv("KUBECONFIG", str(flotil_sandbox.kubeconfig))
    return "--name", "shop", "-n", flotil_namespace
