"""Serve a Git repository and a chart repository on loopback, and count what is asked of them."""

import contextlib
import hashlib
import io
import os
import subprocess
import tarfile
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from bench.relay import HOST

_Reply = tuple[int, dict[str, str], bytes]


class SourceHost:
    """`asked` counts `fetch`, `ls-refs`, and each status with which the index was answered."""

    def __init__(self, folder: Path) -> None:
        self.asked = Counter[str]()
        self.files: dict[str, bytes] = {}
        self.address = ""
        self._folder, self._tree = folder, folder / "platform"
        self._env = {"PATH": os.environ["PATH"], "HOME": str(folder), "GIT_CONFIG_NOSYSTEM": "1"}
        self._tree.mkdir(parents=True)
        self._git("init", "--initial-branch=main")

    @property
    def git_url(self) -> str:
        return f"http://{self.address}/platform"

    def commit(self, files: Mapping[str, str | bytes]) -> str:
        for name, data in files.items():
            (self._tree / name).parent.mkdir(parents=True, exist_ok=True)
            (self._tree / name).write_bytes(data.encode() if isinstance(data, str) else data)
        self._git("add", "--all")
        self._git("-c", "user.name=bench", "-c", "user.email=b@example.invalid", "commit", "-m.")
        return self._git("rev-parse", "HEAD").decode().strip()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                status, headers, body = answer(self)
                self.send_response(status)
                for name, value in {**headers, "Content-Length": str(len(body))}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_POST = do_GET

            def log_message(self, *_: object) -> None:
                pass

        with ThreadingHTTPServer((HOST, 0), Handler) as server:
            self.address = f"{HOST}:{server.server_port}"
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield
            finally:
                server.shutdown()

    def _answer(self, request: BaseHTTPRequestHandler) -> _Reply:
        path, _, query = request.path.partition("?")
        if (data := self.files.get(path[1:])) is not None:
            tag = f'"{len(data)}-{hash(data)}"'
            status = 304 if request.headers.get("If-None-Match") == tag else 200
            self.asked[f"index {status}"] += path == "/index.yaml"
            return status, {"ETag": tag}, data if status == 200 else b""
        body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        self.asked.update(each for each in ("fetch", "ls-refs") if f"command={each}" in str(body))
        env = {
            "GIT_PROJECT_ROOT": str(self._folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": "version=2",
            "REQUEST_METHOD": request.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
        }
        head, _, body = self._git("http-backend", stdin=body, **env).partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), headers, body

    def _git(self, *arguments: str, stdin: bytes = b"", **env: str) -> bytes:
        command = ["git", "-c", "core.compression=0", *arguments]
        return subprocess.check_output(command, cwd=self._tree, env=self._env | env, input=stdin)


def package(name: str, files: Mapping[str, str]) -> tuple[bytes, str]:
    """Return a chart's package and its digest."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for path, text in files.items():
            entry = tarfile.TarInfo(f"{name}/{path}")
            entry.size = len(data := text.encode())
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue(), hashlib.sha256(buffer.getvalue()).hexdigest()
