"""Run pytest where the only network is loopback: `python -m tests.argocd.isolate ARGUMENTS`.

Argo CD listens on every address, so it runs nowhere else. The run has a PID namespace too, and the
kernel ends all that is in it when its first process exits. That one exits with pytest, or as soon
as this program is gone. Neither namespace needs root.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
import threading

ISOLATED = "FLOTIL_TEST_ISOLATED"
_UNSHARE = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child")
_SET_FLAGS, _UP = 0x8914, 1  # SIOCSIFFLAGS and IFF_UP


def programs():
    """Downloads them if need be, which cannot be done from inside."""
    from flotil.sandbox import find_binaries, find_program

    return {
        "kubectl": find_binaries().kubectl,
        "argocd": find_program("argocd-cli 3.4.*", "argocd"),
        "redis-server": find_program("redis-server", "redis-server"),
        "helm": find_program("kubernetes-helm", "helm"),
        "kustomize": find_program("kustomize", "kustomize"),
    }


def can_isolate():
    try:
        return subprocess.run([*_UNSHARE, "true"]).returncode == 0
    except FileNotFoundError:
        return False


def run_isolated(command):
    first = [*_UNSHARE, sys.executable, "-P", __file__, "--inside", *command]
    with tempfile.TemporaryDirectory(prefix="flotil-", ignore_cleanup_errors=True) as scratch:
        env = os.environ | {"TMPDIR": scratch}
        with subprocess.Popen(first, stdin=subprocess.PIPE, env=env) as process:
            return process.wait()


def _inside(command):
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    env = {name: text for name, text in os.environ.items() if not name.lower().endswith("_proxy")}
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=env | {ISOLATED: "1"})
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    while (ended := os.wait())[0] != child.pid:  # The first process inherits every orphan.
        pass
    return os.waitstatus_to_exitcode(ended[1])


def main(arguments):
    if arguments[:1] == ["--inside"]:
        return _inside(arguments[1:])
    command = [sys.executable, "-m", "pytest", *arguments]
    if not can_isolate():
        return subprocess.run(command).returncode  # The tests are skipped, and say why.
    programs()
    return run_isolated(command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
