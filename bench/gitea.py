"""A real Gitea on loopback, with one user and one public repository."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.timing import BenchError
from flotil.sandbox.binaries import find_program

USER, REPOSITORY = "team", "platform"

_NOBODY = 65534
_SETTINGS = """\
RUN_MODE = prod
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
[security]
INSTALL_LOCK = true
[webhook]
ALLOWED_HOST_LIST = loopback
[cron]
ENABLED = false
[cron.update_checker]
ENABLED = false
[indexer]
ISSUE_INDEXER_TYPE = db
[actions]
ENABLED = false
"""
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Gitea:
    host: str
    token: str
    clone: Path

    @property
    def url(self) -> str:
        return f"http://{self.host}"

    @property
    def repository(self) -> str:
        return f"{self.url}/{USER}/{REPOSITORY}.git"

    def api(self, path: str, body: object = None) -> Any:
        headers = {"Authorization": f"token {self.token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/api/v1/{path}", data, headers)
        with _OPENER.open(request, timeout=120) as reply:
            return json.load(reply)

    def add_webhook(self, url: str, key: str) -> None:
        config = {"url": url, "content_type": "json", "secret": key}
        hook = {"type": "gitea", "active": True, "events": ["push"], "config": config}
        self.api(f"repos/{USER}/{REPOSITORY}/hooks", hook)

    def statuses(self, commit: str) -> list[dict[str, Any]]:
        """Oldest first."""
        found = self.api(f"repos/{USER}/{REPOSITORY}/statuses/{commit}")
        return sorted(found, key=lambda each: each["id"])

    def commit(self, files: Mapping[str, str]) -> str:
        for name, text in files.items():
            (self.clone / name).parent.mkdir(parents=True, exist_ok=True)
            (self.clone / name).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--message=change")
        return self.git("rev-parse", "HEAD")

    def push(self) -> None:
        self.git("push", self.repository.replace("//", f"//{USER}:{self.token}@"), "main")

    def git(self, *arguments: str) -> str:
        author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull}
        return _run(["git", *author, *arguments], cwd=self.clone, env=env)


@contextlib.contextmanager
def running_gitea() -> Iterator[Gitea]:
    """Gitea is not to be run as root, so root runs a copy of it as nobody."""
    with tempfile.TemporaryDirectory(prefix="flotil-gitea-") as temporary:
        folder, program = Path(temporary), find_program("gitea", "gitea")
        env = {"PATH": os.environ["PATH"], "HOME": temporary, "GITEA_WORK_DIR": temporary}
        options: dict[str, Any] = {"cwd": folder, "env": env}
        settings = folder / "app.ini"
        settings.touch()
        if os.geteuid() == 0:
            program = Path(shutil.copy(program, folder))
            options |= {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
            for path in (folder, settings):
                os.chown(path, _NOBODY, _NOBODY)
        command = [str(program), "--config", str(settings)]
        with _server(command, settings, options) as port:
            account = "--username", USER, "--email", "team@example.invalid"
            password = "--password", secrets.token_hex(), "--must-change-password=false"
            create = "admin", "user", "create", *account, *password, "--access-token"
            said = _run([*command, *create], **options).split()
            token = next(word for word in said if len(word) == 40 and word.isalnum())
            gitea = Gitea(f"127.0.0.1:{port}", token, folder / "clone")
            gitea.api("user/repos", {"name": REPOSITORY, "default_branch": "main"})
            gitea.clone.mkdir()
            gitea.git("init", "--initial-branch=main")
            yield gitea


@contextlib.contextmanager
def _server(command: list[str], settings: Path, options: Mapping[str, Any]) -> Iterator[int]:
    """Start it on a port that the system chose, and on another if that gets taken meanwhile."""
    log = settings.with_name("output")
    for _ in range(5):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        settings.write_text(_SETTINGS.format(port=port))
        with log.open("wb") as out:
            process = subprocess.Popen([*command, "web"], stdout=out, stderr=out, **options)
        try:
            deadline = time.monotonic() + 600
            while process.poll() is None and time.monotonic() < deadline:
                if "Starting new Web server" in log.read_text() and _answers(port):
                    yield port
                    return
                time.sleep(0.1)
        finally:
            process.kill()
            process.wait()
        if "in use" not in log.read_text():
            break
    raise BenchError(f"Gitea did not start: {log.read_text()[-2000:]}")


def _answers(port: int) -> bool:
    try:
        with _OPENER.open(f"http://127.0.0.1:{port}/api/healthz", timeout=30) as reply:
            return b"Gitea" in reply.read()
    except OSError:
        return False


def _run(command: list[str], **options: Any) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    if done.returncode:
        raise BenchError(f"{Path(command[0]).name} failed: {done.stdout}{done.stderr}")
    return str(done.stdout.strip())
