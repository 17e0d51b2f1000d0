"""Have helmfile evaluate its own files, without its hooks, its downloads or Helm's plugins.

`helmfile build` runs `prepare` and `cleanup` hooks, and has no switch against that. So it runs in a
view of the file system in which those events have other names. `helmfile list`, which runs no
hook, first shows what each file renders to, and nothing is built while one such event is left.
"""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from flotil.errors import InputError, Suggestion
from flotil.manifests import Json, dig, dump_yaml, parse_documents
from flotil.manifests.parsed_document import TEMPLATE_REMEDY
from flotil.project.importers.rendering import private_folder
from flotil.project.importers.secret_values import names_a_secret
from flotil.sources import programs
from flotil.sources.ciphertext import split_documents, text_of
from flotil.sources.files import read_content
from flotil.sources.model import SourceAccess
from flotil.sources.session import SourceContext
from flotil.sources.sops.documents import decrypt_values
from flotil.util.masking import is_credential

_DEFAULT_NAMES = ("helmfile.yaml", "helmfile.yaml.gotmpl", "helmfile.d")
_EVENTS = re.compile(r"""\bevents["']?\s*:(?:\s*\[[^\]]*\]|(?:\s*(?:#.*|- +["'\w]+(?![:\w])))+)""")
_RUN_BY_BUILD = re.compile(r"\b(?:prepare|cleanup)\b(?!-)")
_RENAMED = "-is-not-run-by-flotil"
_RENDERED = re.compile(r'rendering result of "(.*)\.part\.\d+":\n((?: *\d+: ?.*\n)*)')
_DIRECTORY = re.compile(r'changing working directory to "(.*)"')
_REMOTE = re.compile(r'to local cache "(.*)" and loading')
_SOURCE = re.compile(r"^#  Source: (.*)", re.MULTILINE)
_CHAIN = re.compile(r"^(?:in \S+: )+")
_LIST, _EMBED = ("list", "--skip-charts", "--debug"), ("build", "--embed-values")
_OWN_SETTINGS = ("HELMFILE_DISABLE_HOOKS", "HELMFILE_QUIET", "HELMFILE_LOG_LEVEL", "HELMFILE_DEBUG")
_MOST_ROUNDS = 20
# This stands in for Helm and its secrets plugin. helmfile writes what is decrypted beside the
# encrypted file, so a file is first only noted, until its folder in the view is a private one.
_HELM = """#!/bin/sh
case $1 in
version | template) exec helm "$@" ;;
secrets)
    if grep -qxF -- "$3" "$FLOTIL_DECRYPT"; then exec sops --decrypt "$3"; fi
    printf '%s\\n' "$3" >>"$FLOTIL_ENCRYPTED"
    exec cat "$3" ;;
esac
"""


@dataclass(frozen=True)
class State:
    """One state file, as helmfile has evaluated it for an environment."""

    file: Path
    listed: Json = field(repr=False)
    """The state, in which each values file is a path."""
    embedded: Json = field(repr=False)
    """The same, in which each is replaced by what it renders to."""
    undecrypted: Json | None = field(default=None, repr=False)
    """What `embedded` is with ciphertext for the environment's secrets, if it has any."""


class Helmfile:
    """Runs helmfile on one file or folder. Make one with `open_helmfile`."""

    def __init__(self, entry: Path, scratch: Path, helm: Path, options: Sequence[str]) -> None:
        self.entry, self._absolute = entry, Path(os.path.abspath(entry))  # noqa: PTH100
        self._scratch, self._view = scratch, scratch / "view"
        self._options = [f"--helm-binary={helm}", "--no-color", *options]
        self.state_files: dict[Path, str] = {}
        """The text of each state file that has been read, by its real path."""
        self._rendered: set[str] = set()
        self.encrypted: list[Path] = []
        """The files of environments' secrets that have been read."""
        self.declared: list[str] = []
        """The names of the environments that have been seen."""
        self.secrets = {text for name, text in os.environ.items() if _is_secret(name, text)}
        """The values that no error may quote."""

    @property
    def title(self) -> str:
        """The name of its file, or of its folder if the file has the usual name."""
        stem = self._absolute.name.partition(".")[0]
        return self._absolute.parent.name if stem == "helmfile" else stem

    async def survey(self, environment: str) -> tuple[programs.ProgramResult, str]:
        """Find all the files that an environment reads, and rename the events of their hooks.

        Return helmfile's last answer, and the name of a file that still has such an event.
        """
        for _ in range(_MOST_ROUNDS):
            before = len(self.state_files), len(self.encrypted)
            self._open(self._absolute.parent)
            done = await self._run(environment, *_LIST)
            live = self._follow(done.stderr)
            for name in dict.fromkeys((self._scratch / "encrypted").read_text().splitlines()):
                if (path := self._real(name)) not in self.encrypted:
                    self.encrypted.append(path)
                    self._open(path.parent)
            if before == (len(self.state_files), len(self.encrypted)):
                return done, live
        raise InputError(f"{self.entry}: its files refer to one another too deeply")

    async def build(self, environment: str) -> list[State]:
        done, live = await self.survey(environment)
        await self._learn_secrets()
        self._check(done)
        if live:
            raise InputError(
                f"{live}: helmfile would run a prepare or cleanup hook from here",
                remedy="Write its `events` as a plain list in the state file, and refer to that "
                "file by a relative path. Or remove the hook for the import.",
            )
        listed = self._states(await self._run(environment, "build"))
        embedded = self._states(await self._run(environment, *_EMBED))
        if [file for file, _ in listed] != [file for file, _ in embedded]:
            raise InputError(f"{self.entry}: helmfile reads other files each time")
        others = await self._build_undecrypted(environment) if self.encrypted else []
        others = others if len(others) == len(listed) else []
        return [
            State(file, state, embedded[index][1], others[index][1] if others else None)
            for index, (file, state) in enumerate(listed)
        ]

    async def _learn_secrets(self) -> None:
        """Decrypt the secrets of environments, so that no error or file quotes them."""
        context = SourceContext(SourceAccess())
        try:
            for path in self.encrypted:
                data = read_content(path, self.name(path))
                # If helmfile needs this file too, it fails next.
                with contextlib.suppress(InputError):
                    self.secrets |= (await decrypt_values(data, self.name(path), context)).secrets
        finally:
            await context.close()

    async def _build_undecrypted(self, environment: str) -> list[tuple[Path, Json]]:
        done = await self._run(environment, *_LIST, clear=False)
        with contextlib.suppress(InputError):
            if not (done.status or self._follow(done.stderr)):
                return self._states(await self._run(environment, *_EMBED, clear=False))
        return []

    async def _run(
        self, environment: str, *arguments: str, clear: bool = True
    ) -> programs.ProgramResult:
        scratch = self._scratch
        (scratch / "decrypt").write_text("".join(f"{self._in_view(p)}\n" for p in self.encrypted))
        env = {k: v for k, v in os.environ.items() if k not in _OWN_SETTINGS} | {
            "HELM_PLUGINS": str(scratch / "plugins"),
            "HELMFILE_CACHE_HOME": str(scratch / "cache"),
            "HELMFILE_UPGRADE_NOTICE_DISABLED": "true",
            "TMPDIR": str(scratch),
            "FLOTIL_DECRYPT": str(scratch / "decrypt") if clear else os.devnull,
            "FLOTIL_ENCRYPTED": str(scratch / "encrypted"),
        }
        for program in ("helmfile", "helm", *["sops"] * bool(self.encrypted)):
            programs.find(program, env, str(self.entry))
        # With --chart, helmfile fetches no chart, but still prints the one that each release names.
        chart = [f"--chart={scratch / 'chart'}"] if arguments[0] == "build" else []
        chosen = [f"--file={self._absolute.name}", f"--environment={environment}"]
        # Only the start of standard error is kept, so a log that must be whole is read as output.
        shell = ["sh", "-c", 'exec "$@" 2>&1 >/dev/null', "sh"] if arguments == _LIST else []
        done = await programs.run(
            [*shell, "helmfile", *self._options, *chosen, *chart, *arguments],
            name=str(self.entry),
            env=env,
            cwd=self._in_view(self._absolute.parent),
        )
        return replace(done, stderr=done.stdout.decode(errors="replace")) if shell else done

    def _in_view(self, path: Path) -> Path:
        return path if path.is_relative_to(self._scratch) else self._view / path.relative_to("/")

    def _real(self, path: str) -> Path:
        return Path(os.path.normpath(path).removeprefix(str(self._view)) or "/")

    def is_remote(self, path: Path) -> bool:
        """Whether helmfile fetched the file, so that it is gone after the import."""
        return path.is_relative_to(self._scratch)

    def name(self, path: Path) -> str:
        if self.is_remote(path):
            return path.name
        return str(path) if self.entry.is_absolute() else os.path.relpath(path)

    def _open(self, folder: Path) -> None:
        """Make a folder of the view a real one, whose entries are links to the user's."""
        for each in [*reversed(folder.parents), folder] if not self.is_remote(folder) else ():
            view = self._in_view(each)
            if view.is_symlink() or not view.exists():
                view.unlink(missing_ok=True)
                view.mkdir()
                with contextlib.suppress(PermissionError):
                    for entry in each.iterdir():
                        (view / entry.name).symlink_to(entry)

    def _follow(self, log: str) -> str:
        """Note each state file that this run may have read. Name one with an event that runs."""
        start = self._in_view(self._absolute)
        folders = {str(start.parent), *_DIRECTORY.findall(log)}
        texts = [
            (name, re.sub(r"(?m)^ *\d+: ?", "", text)) for name, text in _RENDERED.findall(log)
        ]
        names = {glob.escape(name) for name in (str(start), *_REMOTE.findall(log))}
        seen: set[str] = set()
        self._rendered.update(Path(name).name for name, _ in texts)
        # If this helmfile's log does not show what a template renders to, nothing is known.
        live = str(self.entry) if self._is_template(start.name) and not texts else ""
        while True:
            for name, text in texts:
                documents = _loosely_parsed(text)
                live = live or name * _runs_hook(documents, text)
                for document in documents or ():
                    names.update(_included(document))
                    declared = dig(document, "environments")
                    for each in declared if isinstance(declared, dict) else ():
                        self.declared += [each] * (each not in self.declared)
            files = {
                f for folder in folders for name in names for f in _expand(folder, name)
            } - seen
            if not files:
                return live
            seen |= files
            folders |= {os.path.dirname(file) for file in files}  # noqa: PTH120
            texts = []
            for file in sorted(files):
                self._rename_events(self._real(file))
                if not file.endswith(".gotmpl"):
                    text = text_of(read_content(Path(file), file))
                    if not (self._is_template(Path(file).name) and "{{" in text):
                        texts.append((self.name(self._real(file)), text))

    def _rename_events(self, path: Path) -> None:
        if path in self.state_files or not path.is_file():
            return
        text = self.state_files[path] = text_of(read_content(path, self.name(path)))
        self._open(path.parent)
        renamed = _EVENTS.sub(lambda found: _RUN_BY_BUILD.sub(rf"\g<0>{_RENAMED}", found[0]), text)
        if renamed != text:
            self._in_view(path).unlink()
            with self._in_view(path).open("x", encoding="utf-8", newline="") as file:
                file.write(renamed)

    def _states(self, done: programs.ProgramResult) -> list[tuple[Path, Json]]:
        self._check(done)
        text = done.stdout.decode(errors="replace").replace(_RENAMED, "")
        states = []
        for part in split_documents(text.replace(str(self._view), "")):
            if found := _SOURCE.search(part):
                [(state, _)] = parse_documents(part.encode(), "the output of helmfile")
                states.append((self._real(found[1]), state))
        return sorted(states, key=lambda each: each[0])

    def _check(self, done: programs.ProgramResult) -> None:
        """Raise helmfile's error with the file and line, and without the text that it quotes."""
        if not done.status or "no releases found" in done.stderr[-500:]:
            return
        for path, text in self.state_files.items():
            if not self._is_template(path.name) and _loosely_parsed(text) is None:
                try:
                    parse_documents(text.encode(), self.name(path))
                except InputError as error:
                    if error.remedy == TEMPLATE_REMEDY:
                        error.remedy = "helmfile 1 renders only files whose names end in .gotmpl."
                    raise
        log = done.stderr.replace(str(self._view), "")
        reasons = re.findall(r"(?m)^in .*(?:\n +line \d+:.*)*", log) or log.splitlines() or [""]
        reason = re.sub(r"`[^`]*`", "a value", reasons[-1])
        said = programs.summarize_stderr(_CHAIN.sub("", reason), self.secrets)
        remedy = Suggestion("If it is not meant for every environment, choose some with -e.")
        raise InputError(
            f"{self._place(reason)}: helmfile failed: {said}",
            remedy=remedy if len(self.declared) > 1 else "",
        )

    def _is_template(self, name: str) -> bool:
        """Before version 1, or with HELMFILE_RENDER_YAML, helmfile renders every state file."""
        return name.endswith(".gotmpl") or name in self._rendered

    def _place(self, reason: str) -> str:
        """Find the state file that an error names last. helmfile counts lines from a `---`."""
        path = self._absolute
        for word in re.findall(r"[^\s:\"]+", re.sub(r"\.part\.\d+", "", reason)):
            end = "/" + re.sub(r"^[./]*/", "", word)
            if not str(path).endswith(end):
                path = next((each for each in self.state_files if str(each).endswith(end)), path)
        text = self.state_files.get(path, "")
        quoted = re.search(r'(?:file matching|values files?) "([^"]+)"', reason)
        if quoted and (at := text.find(Path(quoted[1]).name)) >= 0:
            at = max(text.find(quoted[1]), at)
            return f"{self.name(path)}:{len(text[: at + 1].splitlines())}"
        found = re.search(r"stringTemplate:(\d+)|\bline (\d+)|\[(\d+):\d+\]", reason)
        if not found or quoted or "environment values" in reason:
            return self.name(path)
        part = int(number[1]) if (number := re.search(r"\.part\.(\d+)", reason)) else 0
        offset = sum(each.count("\n") + 2 for each in re.split(r"\n---\r?\n", text)[:part])
        return f"{self.name(path)}:{offset + int(found[found.lastindex or 0])}"


@contextlib.contextmanager
def open_helmfile(path: Path, options: Sequence[str]) -> Iterator[Helmfile]:
    if path.is_dir() and not path.name.endswith(".d"):
        found = [path / name for name in _DEFAULT_NAMES if (path / name).exists()]
        if len(found) != 1:
            has = "several" if found else "none"
            message = f"{path}: it has {has} of {', '.join(_DEFAULT_NAMES)}"
            raise InputError(message, remedy="Name the state file itself.")
        path = found[0]
    # A folder in memory may not allow programs to run.
    with private_folder() as scratch, tempfile.TemporaryDirectory(prefix="flotil-") as folder:
        (helm := Path(folder, "helm")).write_text(_HELM)
        helm.chmod(0o700)
        command = {"command": str(helm), "args": ["secrets"]}
        plugin = {"name": "secrets", "version": "4.0.0", "platformCommand": [command]}
        for name, text in (
            ("plugins/secrets/plugin.yaml", dump_yaml([plugin])),
            ("chart/Chart.yaml", "apiVersion: v2\nname: chart\nversion: 0.0.0\n"),
            ("encrypted", ""),
        ):
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).write_text(text)
        yield Helmfile(path, scratch, helm, options)


def _is_secret(name: str, text: str) -> bool:
    return names_a_secret(name) and is_credential(name, text) and not text.startswith("/")


def _expand(folder: str, pattern: str) -> list[str]:
    """Return the files that an entry of `bases` or `helmfiles` may mean. A folder means its own."""
    found = glob.glob(os.path.join(glob.escape(folder), pattern), include_hidden=True)  # noqa: PTH118, PTH207
    inside = [f for each in found for f in glob.glob(f"{glob.escape(each)}/*.y*ml*")]  # noqa: PTH207
    return [os.path.normpath(each) for each in (*found, *inside) if Path(each).is_file()]


def _loosely_parsed(text: str) -> list[Any] | None:
    try:
        return list(yaml.load_all(text, yaml.CBaseLoader))
    except (yaml.YAMLError, RecursionError):
        return None


def _included(document: Any) -> Iterator[str]:
    for key in ("bases", "helmfiles"):
        entries = dig(document, key)
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(path := entry if isinstance(entry, str) else dig(entry, "path"), str):
                yield path


def _runs_hook(documents: list[Any] | None, text: str) -> bool:
    """Whether any `events` may have one that `build` runs. Text that is not YAML is searched."""
    if documents is None:
        return bool(re.search(r"\b(?:bases|helmfiles)\b", text) or _RUN_BY_BUILD.search(text))
    pending, seen = list(documents), set()
    for value in pending:
        if isinstance(value, dict | list) and id(value) not in seen:
            seen.add(id(value))
            pending += value.values() if isinstance(value, dict) else value
            events = dig(value, "events")
            if isinstance(events, list) and any(e in ("prepare", "cleanup") for e in events):
                return True
    return False
