"""Run the demo's commands as a user would, print them, and check what they did.

Commands see only the sandbox's kubeconfig, and none outlives the call that started it.
"""

import contextlib
import difflib
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from flotil.cli.errors import DemoError
from flotil.cli.terminal import OutputStream
from flotil.output.text import Line, pluralize

_REQUEST_TIMEOUT = 30
_TABLE = "BUNDLE  "
_OWN_SETTINGS = ("GIT_", "HELM_", "SOPS_")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class DemoShell:
    def __init__(self, out: OutputStream, folder: Path, environment: Mapping[str, str]) -> None:
        self._out = out
        self.folder = folder
        self._steps = 0
        self._programs = {
            "flotil": [sys.executable, "-P", "-m", "flotil"],
            "kubectl": ["kubectl", f"--request-timeout={_REQUEST_TIMEOUT}s"],
        }
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.lower().endswith("_proxy") and not name.startswith(_OWN_SETTINGS)
        }
        self._environment = inherited | {
            **environment,
            "FLOTIL_CACHE_DIR": str(folder / ".cache"),
            "KUBECACHEDIR": str(folder / ".kube"),
            "KUBERC": "off",
            "TMPDIR": str(folder),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_SYSTEM": os.devnull,
            "FORCE_COLOR": "1" if out.coloured else "",
            "PYTHONIOENCODING": "utf-8",
        }

    def step(self, title: str, explanation: str) -> None:
        self._steps += 1
        self._out.print([Line(), Line(f"{self._steps}. {title}", "bold")])
        self._out.say(explanation)

    def show(self, command: str, *, status: int = 0, head: int | None = None) -> str:
        """Run a command, print it with its output, and return all of its output.

        With `head`, only that many lines are printed, and the closing table with what follows it.
        """
        self._out.print([Line(), Line(f"$ {command}", "cyan")])
        with self._started(command) as process:
            output = self._relay(process, head)
            actual = process.wait()
        check(actual == status, f"`{command}` should exit with {status}, and it gave {actual}")
        if status:
            self._out.print([Line(f"(exit status {status})", "dim")])
        return _COLOUR.sub("", "".join(output))

    def edit(self, file: str, old: str, new: str) -> None:
        """Change one of the demo's files, and print the lines that differ."""
        path = self.folder / file
        before = path.read_text()
        check(old in before, f"{file} should hold {old!r}")
        after = before.replace(old, new, 1)
        path.write_text(after)
        self._out.print([Line(), Line(f"(edit {file})", "cyan")])
        for text in difflib.ndiff(before.splitlines(), after.splitlines()):
            if text[0] in "+-":
                self._out.print([Line(text, "green" if text[0] == "+" else "red")])

    def capture(self, command: str) -> str:
        """Run a command for a check, and return its output without printing it."""
        with self._started(command) as process:
            output = process.communicate()[0]
        check(process.returncode == 0, f"`{command}` should succeed, and it printed:\n{output}")
        return output.strip()

    @contextlib.contextmanager
    def in_background(self, command: str) -> Iterator[None]:
        """Keep a command running without printing its output."""
        with self._started(command, subprocess.DEVNULL):
            yield

    def _relay(self, process: "subprocess.Popen[str]", head: int | None) -> list[str]:
        assert process.stdout is not None
        lines: list[str] = []
        for line in process.stdout:
            if head is None or len(lines) < head:
                self._echo(line)
            lines.append(line)
        rest = [] if head is None else lines[head:]
        hidden = next((index for index, line in enumerate(rest) if _TABLE in line), 0)
        if hidden:
            self._out.print([Line(f"[the demo leaves out {pluralize(hidden, 'line')}]", "dim")])
        for line in rest[hidden:]:
            self._echo(line)
        return lines

    def _echo(self, line: str) -> None:
        if _COLOUR.search(line):
            self._out.write(line)
        else:
            # The command wrote to a pipe, so it could not fit its lines to the terminal.
            self._out.say(line.removesuffix("\n"))

    @contextlib.contextmanager
    def _started(
        self, command: str, output: int = subprocess.PIPE
    ) -> Iterator["subprocess.Popen[str]"]:
        program, *args = shlex.split(command)
        process = subprocess.Popen(
            [*self._programs.get(program, [program]), *args],
            cwd=self.folder,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        with process:
            try:
                yield process
            finally:
                # The clusters are about to be removed, so the command need not clean up.
                process.kill()
                process.wait()


def check(condition: object, expectation: str) -> None:
    if not condition:
        raise DemoError(
            f"the demo stopped: {expectation}",
            remedy="This is a fault in flotil or its sandbox. Please report it with the output.",
        )
