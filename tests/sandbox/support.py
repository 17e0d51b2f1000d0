"""What the sandbox's tests share: kubectl, patient checks, and a view of processes."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads processes from /proc")


class Kubectl:
    def __init__(self, sandbox, namespace="default", context=None):
        self.namespace = namespace
        self._command = [
            sandbox.kubectl,
            f"--kubeconfig={sandbox.kubeconfig}",
            f"--cache-dir={sandbox.audit_log(sandbox.contexts[0]).parent / 'kubectl'}",
            f"--context={context or sandbox.contexts[0]}",
            f"--namespace={namespace}",
        ]

    def attempt(self, *arguments, text=None):
        command = [*self._command, *arguments]
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=90)

    def __call__(self, *arguments, text=None):
        done = self.attempt(*arguments, text=text)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, *objects):
        self("create", "-f-", text="\n".join(map(json.dumps, objects)))

    def get(self, *what):
        return json.loads(self("get", *what, "-ojson", "--ignore-not-found") or "null")

    def wait(self, what, condition):
        self("wait", what, f"--for={condition}", "--timeout=60s")


def eventually(check):
    """The first true result of a check."""
    deadline = time.monotonic() + 90
    while not (result := check()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return result


def pod_spec(image="web:1", **fields):
    return {"containers": [{"name": "main", "image": image}], **fields}


def manifest(api_version, kind, name, simulate=None, **fields):
    annotations = {"sandbox.flotil.dev/simulate": simulate} if simulate else {}
    metadata = {"name": name, "annotations": annotations}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def _processes():
    """The id, session and arguments of each process that has not ended."""
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, session = (entry / "stat").read_text().rpartition(")")[2].split()[:4]
            arguments = os.fsdecode((entry / "cmdline").read_bytes()).split("\0")
            if state not in "ZX":
                yield int(entry.name), int(session), arguments


def supervisor_of(folder):
    """The id of the supervisor of a sandbox in or under a folder."""
    for pid, session, arguments in _processes():
        leads = pid == session and "flotil.sandbox.supervisor" in arguments
        if leads and any(Path(argument).is_relative_to(folder) for argument in arguments):
            return pid
    return None


def members(supervisor):
    """The name of each live process of a sandbox, by id."""
    return {
        pid: Path(arguments[0]).name
        for pid, session, arguments in _processes()
        # One that is exiting has already let go of its memory, and so of its arguments.
        if session == supervisor and arguments[0]
    }


def stand_ins(folder, scripts=()):
    """A KUBEBUILDER_ASSETS folder of programs that start and never become ready."""
    idle = 'case "$*" in *--version*) exit 0;; esac; : > etcd:0; exec sleep 300'
    names = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
    folder.mkdir(parents=True)
    for name, script in (dict.fromkeys(names, idle) | dict(scripts)).items():
        if script is not None:
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
    return folder
