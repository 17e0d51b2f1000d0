"""Parse the files of a source into objects, and set aside the documents that are encrypted."""

import json
from collections.abc import Sequence
from dataclasses import replace

from flotil.errors import InputError
from flotil.manifests import Manifest, Origin, limits, parse_documents, read_manifests
from flotil.sources import ciphertext
from flotil.sources.content import DataSource, SourceFiles
from flotil.sources.model import EmptyInput, LoadResult, TextSubstitution

_LARGE = 8 * limits.MIB


def parse_file(file: DataSource, substitution: TextSubstitution | None) -> list[Manifest]:
    def read() -> list[Manifest]:
        data = substitution.expand(file.data, file.name) if substitution else file.data
        return read_manifests(data, file.name)

    return limits.within_memory(file.name, read)


def split_encrypted(file: DataSource) -> tuple[DataSource, bytes]:
    """Split a file into its plain and its encrypted documents, keeping the line numbers."""
    if not ciphertext.in_file(file.data):
        return file, b""
    try:
        text = file.data.decode(json.detect_encoding(file.data))
    except UnicodeDecodeError:
        return file, b""
    parts = [(part, _is_encrypted(part)) for part in ciphertext.split_documents(text)]
    if not any(encrypted for _, encrypted in parts):
        return file, b""

    def only(wanted: bool) -> bytes:
        kept = (
            part if encrypted == wanted else "\n" * part.count("\n") for part, encrypted in parts
        )
        return "".join(kept).encode()

    return DataSource(only(False), file.name), only(True)


def _is_encrypted(text: str) -> bool:
    if not ciphertext.in_value(text):
        return False
    try:
        return any(ciphertext.mac_of(value) for value, _ in parse_documents(text.encode(), ""))
    except InputError:
        return False  # It may need substitution first. If not, parsing reports it later.


def merge_results(parts: Sequence[LoadResult]) -> LoadResult:
    return LoadResult(
        manifests=[manifest for part in parts for manifest in part.manifests],
        revisions=tuple(dict.fromkeys(each for part in parts for each in part.revisions)),
        secrets=frozenset(each for part in parts for each in part.secrets),
        warnings=tuple(dict.fromkeys(each for part in parts for each in part.warnings)),
        sensitive=frozenset(each for part in parts for each in part.sensitive),
        templated=frozenset(each for part in parts for each in part.templated),
        withheld=tuple(each for part in parts for each in part.withheld),
        empty=tuple(dict.fromkeys(each for part in parts for each in part.empty)),
        generated=tuple(each for part in parts for each in part.generated),
        single_use=any(part.single_use for part in parts),
    )


def parse_unencrypted(
    files: SourceFiles, substitution: TextSubstitution | None
) -> LoadResult | DataSource:
    """Return the objects, or else the first file that needs decrypting."""
    if files.built:
        from flotil.sources.kustomize import Build

        assert isinstance(files, Build)
        if files.needed:
            return files.needed[0].file
        substitution = substitution and files.quoting.wrap(substitution)
    if len(files.files) > 1 and sum(len(file.data) for file in files.files) > _LARGE:
        for file in files.files:  # Too many are refused before any time is spent on parsing.
            limits.reserve_to_parse(file.name, file.data)
    for file in files.files:
        if split_encrypted(file)[1]:
            return file
    manifests: list[Manifest] = []
    for file in files.files:
        found = parse_file(file, substitution)
        ciphertext.check_decrypted(
            found, searched=not (substitution or ciphertext.in_file(file.data))
        )
        manifests += found
    return finish_result(LoadResult(manifests=manifests), files)


def finish_result(loaded: LoadResult, files: SourceFiles) -> LoadResult:
    """Note whether the files were empty, built by Kustomize, or read from a Secret."""
    if files.files and not loaded.manifests:
        name, others = files.files[0].name, len(files.files) > 1
        what = "the kustomization has" if files.built else "the file holds"
        what = "this file and the others of its source hold" if others else what
        empty = EmptyInput.whole(f"{name}: {what} no objects")
        # Someone wrote a file of comments on purpose, but nobody sees that a build is empty.
        warnings = (empty.problem,) if files.built else ()
        return LoadResult(manifests=[], warnings=warnings, empty=(empty,))
    if files.built:
        moved = {id(m): Manifest(m.body, Origin(m.origin.file)) for m in loaded.manifests}
        sensitive = frozenset(id(moved[old]) for old in loaded.sensitive)
        return replace(
            loaded, manifests=list(moved.values()), sensitive=sensitive, empty=files.empty
        )
    if files.secret:
        secrets = loaded.secrets.union(
            *(ciphertext.content_texts(m.body) for m in loaded.manifests)
        )
        return replace(loaded, secrets=secrets, sensitive=frozenset(map(id, loaded.manifests)))
    return loaded
