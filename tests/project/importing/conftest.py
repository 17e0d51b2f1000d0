import os
import sys

import pytest

from flotil.sandbox.binaries import find_binaries
from tests.sources.helm.support import find

PACKAGES = {
    "helm": "kubernetes-helm",
    "helmfile": "helmfile",
    "kustomize": "kustomize",
    "sops": "go-sops",
    "age-keygen": "age",
}


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """The real programs and the flotil command, with none of this machine's settings."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for program, package in PACKAGES.items():
        (folder / program).symlink_to(find(package, program))
    (folder / "flotil").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m flotil "$@"\n')
    (folder / "flotil").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    for variable in ("HELM_CONFIG_HOME", "HELM_CACHE_HOME", "HELM_DATA_HOME", "FLOTIL_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / variable.lower()))
    monkeypatch.setenv("SOPS_AGE_KEY_FILE", str(tmp_path / "age.key"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return folder


@pytest.fixture
def clusters(programs, flotil_sandbox, monkeypatch):
    (programs / "kubectl").symlink_to(find_binaries().kubectl)
    monkeypatch.setenv("KUBECONFIG", str(flotil_sandbox.kubeconfig))
    return flotil_sandbox.contexts
