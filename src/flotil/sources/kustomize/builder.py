"""Build a kustomization from its files as they are, after checking what Kustomize would read."""

import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from flotil.errors import InputError
from flotil.sources import ciphertext
from flotil.sources.concurrency import run_in_thread
from flotil.sources.content import DataSource, SourceFiles, SourceTree
from flotil.sources.files import read_content, read_file
from flotil.sources.kustomize.command import build_error, run_kustomize
from flotil.sources.kustomize.edits import edited_kustomization
from flotil.sources.kustomize.encrypted import (
    EncryptedInput,
    Traces,
    check_output,
    encrypted_inputs,
    objects_in,
    traces_in,
)
from flotil.sources.kustomize.generators import GeneratorInput
from flotil.sources.kustomize.mirror import build_with
from flotil.sources.kustomize.quoting import Quoting
from flotil.sources.kustomize.scanner import Scanner
from flotil.sources.model import EmptyInput
from flotil.sources.session import SourceContext
from flotil.spec.sources import SourceSpec

_CR_SEPARATOR = re.compile(rb"\r---\s")


@dataclass(frozen=True, kw_only=True)
class Build(SourceFiles):
    """The output of Kustomize, as one file. It is blank if only decrypted inputs could be built."""

    tree: SourceTree
    scanner: Scanner
    quoting: Quoting
    written: tuple[bytes, ...] = field(repr=False, compare=False)
    """The content of the local files that it read."""
    inputs: tuple[EncryptedInput, ...] = field(repr=False, compare=False)
    needed: tuple[EncryptedInput, ...] = field(repr=False, compare=False)
    """The inputs that the output lacks. If there are any, it must be built again with them."""


async def build(
    folder: Path, tree: SourceTree, context: SourceContext, source: SourceSpec | None = None
) -> Build:
    """Return the output of `kustomize build`, with facts about the files that went into it."""
    spec, edited = source.build if source else None, {}
    if source and spec:
        edit = partial(edited_kustomization, folder, tree, spec, source.file_filter)
        edited = await run_in_thread(edit)
    scanner, name = Scanner(tree, context.access, edited, spec), tree.name(folder)
    guarded = tree.confined or scanner.offline or spec is not None
    if guarded:
        await run_in_thread(lambda: scanner.check(folder))
    done = await (
        build_with({}, scanner, context) if spec else run_kustomize(folder, name, context)
    )
    failure = build_error(name, tree.clean(done.stderr)) if done.status else None
    output = DataSource(b"" if failure else done.stdout, name)

    def inspect() -> Build:
        try:
            if not guarded:  # This comes second, so that Kustomize explains a failed build itself.
                scanner.check(folder)
            files = _read_inputs(scanner)
        except InputError as error:
            raise failure or error from None
        sealed = {use: file for use, file in files.items() if ciphertext.in_file(file.data)}
        traces = traces_in(objects_in(output)) if sealed else Traces()
        inputs = tuple(encrypted_inputs(sealed, traces))
        needed = tuple(x for x in inputs if any(x.wanted) and (failure or x.values & traces.stray))
        if failure and not needed:
            raise failure
        if not needed:
            check_output(output, inputs, scanner.partial)
        configs = [config.data for config in scanner.configs]
        return Build(
            (output,),
            built=True,
            empty=tuple(_no_resources(file, name) for file in scanner.without_resources),
            tree=tree,
            scanner=scanner,
            quoting=Quoting(
                configs + [f.data for use, f in files.items() if isinstance(use, Path)]
            ),
            written=(*configs, *(file.data for file in files.values())),
            inputs=inputs,
            needed=needed,
        )

    return await run_in_thread(inspect)


def _read_inputs(scanner: Scanner) -> dict[Path | GeneratorInput, DataSource]:
    """Kustomize accepts an empty file, which would cause a prune. `read_file` refuses it."""
    files: dict[Path | GeneratorInput, DataSource] = {}
    # A configuration is never decrypted, since it has been checked only as it is written.
    configs = {config.file.resolve() for config in scanner.configs if config.file}
    for path in scanner.inputs:
        if (real := path.resolve()) not in configs:
            files[real] = DataSource(read_file(path, scanner.name(path)), scanner.name(path))
            check_line_ends(files[real].data, scanner.name(path))
    for use in scanner.generator_inputs:
        read, name = (
            read_file if use.is_secret and use.key is None else read_content,
            scanner.name(use.path),
        )
        files[use] = DataSource(read(use.path, name), name)
    return files


def check_line_ends(data: bytes, name: str) -> None:
    if _CR_SEPARATOR.search(data):
        raise InputError(
            f"{name}: its lines end in CR alone, so Kustomize would read only its first document",
            remedy="Save it with LF or CRLF line ends.",
        )


def _no_resources(file: str, built: str) -> EmptyInput:
    return EmptyInput(
        f"{file}: the kustomization names no resources",
        "Restore them. If it is meant to have none, write `resources: []`.",
        rf"(?:\A|/){re.escape(built.rpartition('/')[2])}\Z",
    )
