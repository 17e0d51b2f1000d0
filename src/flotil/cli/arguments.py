"""Turn flag values into the library's objects. Whatever is ambiguous is refused."""

import sys
from collections.abc import Sequence
from dataclasses import replace

import typer

from flotil.cli.errors import UsageError
from flotil.cli.report import Report
from flotil.engine.bundle import Bundle
from flotil.engine.cluster import Cluster, connect
from flotil.sources import Source, read_stream, source_for


def begin(ctx: typer.Context, output: str, *, default: str = "text") -> Report:
    """The command's report, in the format that `-o` chose."""
    report: Report = ctx.obj
    # kubectl's flag parser takes `-o=json`; this one leaves the sign on the value.
    output = output.removeprefix("=")
    if output not in (default, "json"):
        raise UsageError(f"there is no output format {output!r}", remedy=f"Use {default} or json.")
    report.json = output == "json"
    return report


def name_from(values: Sequence[str]) -> str:
    return _single("--name", values, "bundle")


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


def bundle_from(
    name: str, files: Sequence[str], namespace: str | None, labels: Sequence[str] | None
) -> Bundle:
    if list(files).count("-") > 1:
        raise UsageError("-f - is given twice, but standard input can be read only once")
    # Check the flags first, since reading standard input may block.
    bundle = Bundle(name=name, namespace=namespace, labels=parse_labels(labels or ()), _sources=())
    return replace(bundle, _sources=tuple(_source(file) for file in files))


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
