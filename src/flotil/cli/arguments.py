"""Turn flag values into the library's objects. Whatever is ambiguous is refused."""

import os
import select
import sys
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import typer

from flotil.cli.errors import UsageError
from flotil.cli.report import Report
from flotil.engine.model.bundle import Bundle
from flotil.engine.model.cluster import Cluster, connect
from flotil.errors import InputError
from flotil.sources import Source, read_stream, source_for
from flotil.spec import spec_from_mapping


def begin(ctx: typer.Context, output: str, *, default: str = "text") -> Report:
    """The command's report, in the format that `-o` chose."""
    report: Report = ctx.obj
    # kubectl's flag parser takes `-o=json`; this one leaves the sign on the value.
    output = output.removeprefix("=")
    if output not in (default, "json"):
        raise UsageError(f"there is no output format {output!r}", remedy=f"Use {default} or json.")
    report.json = output == "json"
    return report


def namespace_from(values: Sequence[str] | None) -> str | None:
    return _single("-n", values, "namespace").removeprefix("=") if values else None


def cluster_from(
    kubeconfig: str | None,
    contexts: Sequence[str] | None,
    as_user: str | None,
    as_groups: Sequence[str] | None,
) -> Cluster:
    context = _single("--context", contexts, "cluster") if contexts else None
    # An unset shell variable must not select the current cluster, or the user's own rights.
    for flag, value in (("--kubeconfig", kubeconfig), ("--context", context), ("--as", as_user)):
        if value == "":
            raise UsageError(f"{flag} is empty", remedy="Give it a value, or leave it out.")
    return connect(
        kubeconfig=kubeconfig, context=context, as_user=as_user, as_groups=as_groups or ()
    )


def named_bundle(
    bundle_files: Sequence[str] | None,
    names: Sequence[str] | None,
    namespaces: Sequence[str] | None,
    labels: Sequence[str] | None = None,
) -> Bundle:
    """The bundle that -b or --name points at. No manifest is read."""
    name = _single("--name", names, "bundle") if names else None
    namespace, pairs = namespace_from(namespaces), parse_labels(labels or ())
    if bundle_files:
        file = _single("-b", bundle_files, "Bundle file")
        if file == "":
            raise UsageError("-b is empty", remedy="Give it the path of a Bundle file.")
        if file == "-" or "://" in file:
            raise UsageError(
                "-b takes a file, not standard input or a URL, since its paths are relative to it"
            )
        return Bundle.from_file(file, name=name, namespace=namespace, labels=pairs)
    if name is None:
        raise UsageError("no bundle is named", remedy="Add --name NAME, or a Bundle file with -b.")
    return Bundle(name=name, namespace=namespace, labels=pairs, _sources=())


def bundle_from(
    bundle_files: Sequence[str] | None,
    names: Sequence[str] | None,
    files: Sequence[str] | None,
    namespaces: Sequence[str] | None,
    labels: Sequence[str] | None,
    scopes: Sequence[str] | None = None,
) -> Bundle:
    """The bundle with its manifests, which come from -b or from -f."""
    if bundle_files and files:
        raise UsageError(
            "-b and -f cannot be combined, since the Bundle file lists the manifests",
            remedy="Add the path to the file's spec.sources, or use --name and -f without -b.",
        )
    if not (bundle_files or files):
        raise UsageError(
            "no manifests are given", remedy="Add them with -f PATH, or a Bundle file with -b."
        )
    if list(files or ()).count("-") > 1:
        raise UsageError("-f - is given twice, but standard input can be read only once")
    # Check the flags first, since reading standard input may block.
    bundle = named_bundle(bundle_files, names, namespaces, labels)
    if scopes:
        bundle = _scoped(bundle, _single("--scope", scopes, "scope"))
    return replace(bundle, _sources=tuple(map(_source, files))) if files else bundle


def _scoped(bundle: Bundle, scope: str) -> Bundle:
    if scope not in ("namespace", "cluster"):
        raise UsageError(f"there is no scope {scope!r}", remedy="Use namespace or cluster.")
    if scope == bundle._spec.scope:
        return bundle
    if scope == "cluster":
        raise UsageError(
            "--scope cluster would widen the Bundle file's scope, which is namespace",
            remedy="Leave the flag out, or change spec.scope in the file.",
        )
    # Check the whole spec again, since the narrower scope rules some of its fields out.
    try:
        spec = spec_from_mapping(msgspec.to_builtins(bundle._spec) | {"scope": scope})
    except InputError as error:
        message = f"--scope namespace does not fit the Bundle file: {error.message}"
        raise UsageError(message, remedy=error.remedy) from None
    return replace(bundle, _spec=spec)


def parse_labels(pairs: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals or "," in pair:
            raise UsageError(
                f"--label {pair!r} is not one KEY=VALUE",
                remedy="Write it as in `--label team=shop --label tier=web`.",
            )
        if labels.setdefault(key, value) != value:
            raise UsageError(f"--label gives {key!r} two values, {labels[key]!r} and {value!r}")
    return labels


def _source(file: str) -> Source:
    if file != "-":
        return source_for(file)
    if sys.stdin is None:
        raise UsageError("-f - reads standard input, which is closed")
    if sys.stdin.isatty():
        print("Reading manifests from the terminal. End them with Ctrl-D.", file=sys.stderr)
        # Python notices a signal that lands just before a blocking read only once that returns.
        while os.name == "posix" and not select.select([sys.stdin], [], [], 0.2)[0]:
            pass
    return read_stream(sys.stdin.buffer)


def _single(flag: str, values: Sequence[str], noun: str) -> str:
    first, *others = dict.fromkeys(values)
    if others:
        raise UsageError(
            f"{flag} is given more than once ({', '.join([first, *others])}), "
            f"but a run takes one {noun}",
            remedy="Run the command once for each.",
        )
    return first
