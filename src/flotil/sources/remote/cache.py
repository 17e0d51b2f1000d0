"""Cache fetched revisions on disk, between runs and across processes.

An entry appears atomically and never changes. Its users hold a shared lock on its folder, and
eviction needs an exclusive lock. The cache does not check the right to read an entry, so callers
must first ask the server with their own credentials. Its last answer can be kept in a file.
"""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from flotil.errors import InputError
from flotil.manifests.limits import MIB
from flotil.sources.concurrency import run_in_thread

MAX_BYTES = 1024 * MIB
_BLOCK = 4096
_PARTIAL = "partial-"
_ANSWER = "answer-"
_ABANDONED_SECONDS = 3600


def default_folder() -> Path:
    if chosen := os.environ.get("FLOTIL_CACHE_DIR"):
        return Path(chosen, "sources")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "flotil", "sources")


class DiskCache:
    """Serves one run. The entries that it returns stay in place until `held` is closed."""

    def __init__(self, folder: Path, held: ExitStack) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid != os.geteuid() or not os.access(folder, os.W_OK):
            raise PermissionError
        folder.chmod(0o700)
        self._folder, self._held = folder.resolve(), held

    async def get(
        self,
        key: tuple[str, ...],
        fill: Callable[[Path], Awaitable[None]],
        whole: Path | None = None,
    ) -> Path:
        """Return an entry's folder. `whole` is one that has just been found to lack no file."""
        entry = self._path(key)
        try:
            with ExitStack() as lock:
                if _hold(entry, lock) and (
                    whole == entry / "tree" or await run_in_thread(lambda: _is_whole(entry))
                ):
                    self._held.push(lock.pop_all())
                    return entry / "tree"
            with suppress(OSError):
                await run_in_thread(lambda: self._remove(entry))
            built = await self._build(entry, fill)
            await run_in_thread(self.evict)
        except OSError as error:
            raise InputError(
                f"{self._folder}: cannot write to the cache: {error.strerror}",
                remedy="Make room there, or set FLOTIL_CACHE_DIR.",
            ) from None
        return built / "tree"

    def remember(self, key: tuple[str, ...], answer: bytes) -> None:
        """Replace the answer under a key. If that fails, there is none."""
        try:
            if self.recall(key) == answer:
                os.utime(self._path(key, _ANSWER))
                return
            with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=self._folder) as partial:
                (file := Path(partial, "answer")).write_bytes(_checksum(answer) + answer)
                file.replace(self._path(key, _ANSWER))
        except OSError:
            self.forget(key)

    def recall(self, key: tuple[str, ...]) -> bytes | None:
        with suppress(OSError):
            data = self._path(key, _ANSWER).read_bytes()
            if data[:32] == _checksum(data[32:]):
                return data[32:]
        return None

    def forget(self, key: tuple[str, ...]) -> None:
        with suppress(OSError):
            self._path(key, _ANSWER).unlink()

    def _path(self, key: tuple[str, ...], prefix: str = "") -> Path:
        return self._folder / (prefix + _checksum(json.dumps(key).encode()).hex())

    async def _build(self, entry: Path, fill: Callable[[Path], Awaitable[None]]) -> Path:
        partial = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=self._folder))
        self._held.callback(shutil.rmtree, partial, ignore_errors=True)
        _hold(partial, self._held)
        (partial / "tree").mkdir(mode=0o700)
        await fill(partial / "tree")
        extent = await run_in_thread(lambda: folder_usage(partial / "tree"))
        (partial / "extent").write_text(json.dumps(extent))
        try:
            partial.rename(entry)
        except OSError:
            return partial  # Another process was first. This copy serves until the run ends.
        return entry

    def evict(self) -> None:
        """Remove the least recently used entries, and what killed processes left behind."""
        entries = []
        for entry in self._folder.iterdir():
            with suppress(OSError, ValueError):
                used = entry.stat().st_mtime
                if entry.name.startswith(_ANSWER):
                    entries.append((used, _BLOCK + entry.stat().st_size, entry))
                elif not entry.name.startswith(_PARTIAL):
                    count, size = json.loads((entry / "extent").read_text())
                    entries.append((used, count * _BLOCK + size, entry))
                elif used < time.time() - _ABANDONED_SECONDS:
                    self._remove(entry)
        total = sum(size for _, size, _ in entries)
        for _, size, entry in sorted(entries):
            if total <= MAX_BYTES:
                break
            with suppress(OSError):
                self._remove(entry)
                total -= size

    def _remove(self, entry: Path) -> None:
        if entry.name.startswith(_ANSWER):
            entry.unlink()
            return
        descriptor = os.open(entry, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), entry.stat()):
                # It is renamed first, so that a crash cannot leave half an entry under its key.
                shutil.rmtree(entry.rename(self._folder / f"{_PARTIAL}{os.urandom(8).hex()}"))
        finally:
            os.close(descriptor)


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _hold(entry: Path, held: ExitStack) -> bool:
    try:
        descriptor = os.open(entry, os.O_RDONLY)
        held.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.utime(descriptor)
        return os.path.samestat(os.fstat(descriptor), entry.stat())
    except (BlockingIOError, FileNotFoundError):
        return False  # It is absent, or being evicted.


def _is_whole(entry: Path) -> bool:
    """Detect files lost to a temp cleaner or a power cut, since their objects would be pruned."""
    with suppress(OSError):
        return (entry / "extent").read_text() == json.dumps(folder_usage(entry / "tree"))
    return False


def folder_usage(folder: Path) -> tuple[int, int]:
    """Count a folder's entries and the bytes in its files. The folder may be changing."""
    count = size = 0
    for parent, folders, files in os.walk(folder):
        count += len(folders) + len(files)
        for file in files:
            with suppress(FileNotFoundError):
                size += Path(parent, file).lstat().st_size
    return count, size
