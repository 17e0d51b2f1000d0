"""Serve the demo's Git repositories and charts, and run a hub's controller, all on loopback."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from flotil.cli.demo.shell import DemoShell


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        """Keep requests out of the demo's output."""


@contextlib.contextmanager
def served(folder: Path) -> Iterator[str]:
    """Serve the folder over HTTP, and give its `HOST:PORT`."""
    handler = functools.partial(_QuietHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def commit(shell: DemoShell, repository: str, message: str) -> None:
    """Commit everything in a folder, so that Git can fetch it from a plain web server."""
    git = f"git -C {repository} -c user.name=demo -c user.email=demo@platform.example"
    for command in ("init -q", "add .", f"commit -qm '{message}'", "update-server-info"):
        shell.capture(f"{git} {command}")


@contextlib.contextmanager
def controller(shell: DemoShell, hub: str, members: Iterable[str], host: str) -> Iterator[None]:
    """Register the members on the hub, and run a controller that may fetch from `host`."""
    shell.capture(f"flotil install --context {hub} --crds-only")
    kubectl = f"kubectl --context {hub}"
    for name in members:
        kubeconfig = shell.capture(f"kubectl config view --minify --flatten --context {name}")
        file = shell.folder / f".{name}.kubeconfig"
        file.write_text(kubeconfig)
        shell.capture(f"{kubectl} create secret generic {name} --from-file=kubeconfig={file.name}")
        file.unlink()
        where = f"flotil.dev/kubeconfig-secret={name}/kubeconfig"
        shell.capture(f"{kubectl} annotate secret {name} {where}")
        shell.capture(f"{kubectl} label secret {name} argocd.argoproj.io/secret-type=cluster")
    with shell.in_background(f"flotil controller --context {hub} --allow-host {host}"):
        yield
