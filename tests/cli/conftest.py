import pytest


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    """No test sees the colours or the clusters of whoever runs it."""
    for name in ("NO_COLOR", "FORCE_COLOR", "FLOTIL_DEBUG", "KUBERNETES_SERVICE_HOST", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.setenv("KUBECACHEDIR", str(tmp_path / "kube-cache"))
