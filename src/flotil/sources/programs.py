"""Run the programs that sources need, without a shell and with limits on time and output.

Each program gets its own session, so it has no terminal to prompt on, and its children are killed
with it.
"""

import asyncio
import os
import shutil
import signal
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from flotil.errors import InputError
from flotil.manifests import limits
from flotil.sources.content import printable
from flotil.sources.process_usage import usage_of
from flotil.util.masking import Masker

SECONDS = 300.0
HUB_MEMORY = 512 * limits.MIB
HUB_CPU = 60.0
AT_ONCE = min(max(os.cpu_count() or 1, 2), 8)
"""A tenant may run this many programs at once that render its sources."""
_HUB_OUTPUT = 64 * limits.MIB
_MEASURE_EVERY = 0.02
_MAX_STDERR = 1 << 16
_PACKAGES = {
    "cosign": "cosign",
    "git": "git",
    "gpg": "gnupg",
    "helm": "kubernetes-helm",
    "kustomize": "kustomize",
    "sops": "go-sops",
    "ssh-keygen": "openssh",
}
_FORMULAS = {"gpg": "gnupg", "ssh-keygen": "openssh"}


class ProgramTimeoutError(InputError):
    """A program was killed at its deadline."""


@dataclass(frozen=True)
class ProgramResult:
    status: int
    stdout: bytes = field(repr=False)
    stderr: str = field(repr=False)


@contextmanager
def in_memory(data: bytes) -> Iterator[int]:
    """Yield the descriptor of an unnamed file. Only on Linux is it sure to stay off the disk."""
    with (
        os.fdopen(os.memfd_create("flotil"), "w+b")
        if hasattr(os, "memfd_create")
        else tempfile.TemporaryFile()
    ) as file:
        file.write(data)
        file.seek(0)
        yield file.fileno()


def find(program: str, env: Mapping[str, str], name: str) -> str:
    if found := shutil.which(program, path=env.get("PATH")):
        return str(Path(found).absolute())
    remedy = "Install it, and put it on PATH."
    if package := _PACKAGES.get(program):
        remedy = (
            f"Install it, as with `brew install {_FORMULAS.get(program, program)}` or "
            f"`conda install -c conda-forge {package}`, and put it on PATH."
        )
    raise InputError(f"{name}: this needs the program {printable(program)}", remedy=remedy)


async def run(
    argv: Sequence[str],
    *,
    name: str,
    env: Mapping[str, str],
    cwd: Path | None = None,
    stdin: bytes | IO[bytes] = b"",
    into: IO[bytes] | None = None,
    seconds: float = SECONDS,
    pass_fds: Sequence[int] = (),
    max_output: int = limits.MAX_BYTES,
) -> ProgramResult:
    """Run a program for the source called `name`. The caller must check the exit status.

    With `into` its output goes to that file, whatever its size. Under a hub's quota, the program
    is also ended at a limit on its memory and its CPU time.
    """
    program, excess = printable(Path(argv[0]).name), ""
    if is_limited := limits.current_quota() is not None:
        max_output = min(max_output, _HUB_OUTPUT)
        env = {**env, "GOMEMLIMIT": str(HUB_MEMORY * 3 // 4)}  # Go then collects garbage sooner.
    try:
        process = await asyncio.create_subprocess_exec(
            find(argv[0], env, name),
            *argv[1:],
            env=env,
            cwd=cwd,
            stdin=asyncio.subprocess.PIPE if isinstance(stdin, bytes) else stdin,
            stdout=into or asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            pass_fds=pass_fds,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "an argument is not valid"
        raise InputError(f"{name}: cannot start {program}: {reason}") from None

    def kill() -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    async def read(stream: asyncio.StreamReader | None, limit: int, fatal: bool) -> bytes:
        data = bytearray()
        while stream and (chunk := await stream.read(1 << 18)):
            if len(data) <= limit:
                data += chunk
            elif fatal:
                kill()
        return bytes(data)

    if process.stdin and isinstance(stdin, bytes):
        process.stdin.write(stdin)
        process.stdin.close()
    ending = asyncio.gather(
        read(process.stdout, max_output, True),
        read(process.stderr, _MAX_STDERR, False),
        process.wait(),
    )
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (ending.done() or excess):
                    await asyncio.wait([ending], timeout=_MEASURE_EVERY if is_limited else None)
                    excess = "" if ending.done() else _excess(process.pid)
    finally:
        if late := not ending.done():
            kill()
            await asyncio.wait([ending], timeout=5)
            ending.cancel()
    if excess:
        raise InputError(
            f"{name}: {program} {excess} that a hub gives to one program",
            remedy="Look for a loop or a huge value in the source, or split it.",
        )
    if late:
        message = f"{name}: {program} did not finish in {seconds:g} s"
        raise ProgramTimeoutError(message, retryable=True)
    stdout, stderr, status = ending.result()
    if len(stdout) > max_output:
        raise InputError(f"{name}: {program} wrote more than {max_output / limits.MIB:g} MiB")
    return ProgramResult(status, stdout, stderr.decode(errors="replace"))


def _excess(pid: int) -> str:
    memory, seconds = usage_of(pid)
    if memory > HUB_MEMORY:
        return f"needs more than the limit of {HUB_MEMORY // limits.MIB} MiB of memory"
    return f"takes more than the limit of {HUB_CPU:g} s of CPU time" if seconds > HUB_CPU else ""


def summarize_stderr(stderr: str, hide: Iterable[str] = ()) -> str:
    """Condense a program's error output to one line that is safe to print."""
    text = " ".join(Masker(hide).mask(stderr).split())
    return printable(text if len(text) <= 800 else f"{text[:400]} ... {text[-400:]}")
