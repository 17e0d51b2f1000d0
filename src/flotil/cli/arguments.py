"""Convert the values of flags to the library's objects, and refuse any that are ambiguous."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import msgspec

from flotil.cli.errors import UsageError
from flotil.cli.flags import (
    BundleFlags,
    ClusterFlags,
    ConnectionFlags,
    ConventionFlags,
    ManifestFlags,
    SafetyFlags,
    Values,
)
from flotil.cli.project.choice import project_path, refuse_lost_defaults, refuse_project_file
from flotil.cli.prompt import wait_for_input
from flotil.engine import Bundle, Cluster, Options, connect
from flotil.errors import InputError
from flotil.manifests.variables import is_variable_name
from flotil.sources import Source, read_stream, source_for
from flotil.spec import spec_from_mapping
from flotil.spec.durations import DurationError, parse_duration

if TYPE_CHECKING:
    from flotil.fleet.registry.fleet import Fleet
    from flotil.lifecycle.clusterdef.model import ClusterDefSettings
    from flotil.project import Project

_NEED_HUB = ("hub_namespace", "allow_exec", "allow_files", "allow_hub_identity", "access_providers")


def single(flag: str, values: Values, noun: str) -> str | None:
    """Return a flag's value, or None if it was not given. Two different values are refused."""
    distinct = list(dict.fromkeys(values or ()))
    if len(distinct) > 1:
        raise UsageError(
            f"{flag} is given more than once ({', '.join(distinct)}), but a run takes one {noun}",
            remedy="Run the command once for each.",
        )
    return distinct[0] if distinct else None


def single_nonempty(flag: str, values: Values, noun: str) -> str | None:
    refuse_empty(flag, *values or ())
    return single(flag, values, noun)


def refuse_empty(flag: str, *values: str | None) -> None:
    """Keep an unset shell variable from selecting a default, such as the current cluster."""
    if "" in values:
        raise UsageError(f"{flag} is empty", remedy="Give it a value, or leave it out.")


def refuse_together(flags: dict[str, object]) -> None:
    if all(flags.values()):
        raise UsageError(f"{' and '.join(flags)} cannot be combined")


def namespace_from(values: Values) -> str | None:
    namespace = single("-n", values, "namespace")
    # kubectl takes `-n=shop`, but Typer leaves the equals sign on the value.
    return namespace and namespace.removeprefix("=")


def cluster_from(flags: ConnectionFlags) -> Cluster:
    """Return the cluster of flags that choose one context."""
    _check_connection(flags)
    context = single("--context", flags.context, "cluster")
    return connect(context=context, **_credentials(flags))


def fleet_from(
    flags: ClusterFlags, *, offline: bool = False, project: "Project | None" = None
) -> "Fleet":
    """Return the fleet. Unless `offline`, a mistyped context is found before any run starts.

    A project brings its own Fleet file, which --fleet replaces.
    """
    from flotil.fleet.registry.fleet import Fleet

    _check_connection(flags)
    only, credentials = flags.context or None, _credentials(flags)
    chosen = single("--fleet", flags.fleet, "fleet") or (project.fleet_path if project else None)
    if hub := single("--hub", flags.hub, "hub"):
        return Fleet.from_hub(
            hub,
            namespace=single("--hub-namespace", flags.hub_namespace, "namespace"),
            only=only,
            fleet_file=chosen,
            allow_exec=flags.allow_exec,
            allow_files=flags.allow_files,
            allow_hub_identity=flags.allow_hub_identity,
            access_providers=flags.access_providers,
            **credentials,
        )
    if chosen and (flags.fleet or not _are_contexts_of(project, only or ())):
        return Fleet.from_file(chosen, only=only, **credentials)
    fleet = Fleet.from_contexts(*(only or [cluster_from(flags).name]), **credentials)
    if not offline:
        fleet._check_contexts()
    return fleet


def _are_contexts_of(project: "Project | None", names: Sequence[str]) -> bool:
    """Whether the names are the contexts of the project's clusters, which its verbs take too."""
    listed = project.fleet_file.spec.clusters if project and project.fleet_file else ()
    contexts = {each.context for each in listed} - {each.name for each in listed}
    return bool(names) and contexts.issuperset(names)


def _credentials(flags: ConnectionFlags) -> dict[str, Any]:
    groups = flags.as_group or ()
    return {"kubeconfig": flags.kubeconfig, "as_user": flags.as_user, "as_groups": groups}


def _check_connection(flags: ConnectionFlags) -> None:
    refuse_empty("--kubeconfig", flags.kubeconfig)
    refuse_empty("--context", *flags.context or ())
    refuse_empty("--as", flags.as_user)
    if not isinstance(flags, ClusterFlags):
        return
    refuse_empty("--fleet", *flags.fleet or ())
    refuse_empty("--hub", *flags.hub or ())
    refuse_empty("--hub-namespace", *flags.hub_namespace or ())
    refuse_empty("--access-providers", flags.access_providers)
    for name in _NEED_HUB:
        if getattr(flags, name) and not flags.hub:
            raise UsageError(f"--{name.replace('_', '-')} can be used only with --hub")


def conventions_from(flags: ConventionFlags) -> "ClusterDefSettings":
    from flotil.lifecycle.clusterdef.model import ClusterDefSettings

    values = {field.name: getattr(flags, field.name) for field in fields(ConventionFlags)}
    return ClusterDefSettings(**{name: text for name, text in values.items() if text is not None})


def apply_options(flags: SafetyFlags, timeout: str | None) -> Options:
    """Build the options that `diff` and `apply` share."""
    return Options(
        timeout=optional_timeout(timeout),
        adopt=flags.adopt,
        adopt_from=tuple(flags.adopt_from or ()),
        take_over=flags.take_over,
        prune_first=tuple(flags.prune_first or ()),
        create_namespace=flags.create_namespace,
        allow_mass_delete=flags.allow_mass_delete,
        delete_data=flags.delete_data,
        no_hooks=flags.no_hooks,
    )


def keywords(options: Options) -> dict[str, Any]:
    """Spell options as keyword arguments of the public verbs, for one cluster or for a fleet.

    Defaults are left out, because each verb accepts only the options that apply to it.
    """
    return {
        "objects" if field.name == "only" else field.name: value
        for field in fields(options)
        if (value := getattr(options, field.name)) != field.default
    }


def project_from(
    flags: BundleFlags, others: Mapping[str, object] | None = None, *, by_default: bool = True
) -> "Project | None":
    """Return the project that the flags choose, if any. `others` are flags that it rules out."""
    refuse_empty("--only", *flags.only or ())
    named = single_nonempty("-p", flags.project, "project")
    if (path := project_path(named, flags, others or {}, by_default=by_default)) is None:
        return None
    from flotil.project import Project

    return Project.from_file(path)


def named_bundle(flags: BundleFlags, labels: Values = None) -> Bundle:
    """Return the bundle that -b or --name identifies, without reading any manifest."""
    name, namespace = single("--name", flags.name, "bundle"), namespace_from(flags.namespace)
    pairs = parse_labels(labels)
    if (file := single("-b", flags.bundle_file, "Bundle file")) is not None:
        if file == "":
            raise UsageError("-b is empty", remedy="Give it the path of a Bundle file.")
        if file == "-" or "://" in file:
            raise UsageError(
                "-b takes a file, not standard input or a URL, since its paths are relative to it"
            )
        refuse_project_file("-b", file)
        bundle = Bundle.from_file(file, name=name, namespace=namespace, labels=pairs)
        refuse_lost_defaults(file, bundle, has_namespace_flag=namespace is not None)
        return bundle
    if name is None:
        raise UsageError("no bundle is named", remedy="Add --name NAME, or a Bundle file with -b.")
    return Bundle(name=name, namespace=namespace, labels=pairs, _sources=())


def bundle_from(flags: ManifestFlags, scopes: Values = None, *, approving: bool = False) -> Bundle:
    """Return the bundle with its manifests, which come from -b or from -f."""
    files = flags.files or []
    if flags.bundle_file and files:
        raise UsageError(
            "-b and -f cannot be combined, since the Bundle file lists the manifests",
            remedy="Add the path to the file's spec.sources, or use --name and -f without -b.",
        )
    if not (flags.bundle_file or files):
        raise UsageError(
            "no manifests are given",
            remedy="Add them with -f PATH, a Bundle file with -b, or a project with -p. "
            "`flotil init` writes a project for the files in this folder.",
        )
    if files.count("-") > 1:
        raise UsageError("-f - is given twice, but standard input can be read only once")
    for file in files:
        refuse_project_file("-f", file)
    # The flags are checked first, since reading standard input may block.
    bundle = named_bundle(flags, flags.label)
    if approving and not bundle._spec.stages:
        raise UsageError(f"--approve opens a stage of a rollout, and {bundle.name} has no stages")
    if (scope := single("--scope", scopes, "scope")) is not None:
        bundle = _with_scope(bundle, scope)
    return bundle._with_sources(tuple(map(_source, files))) if files else bundle


def _with_scope(bundle: Bundle, scope: str) -> Bundle:
    if scope not in ("namespace", "cluster"):
        raise UsageError(f"there is no scope {scope!r}", remedy="Use namespace or cluster.")
    if scope == bundle._spec.scope:
        return bundle
    if scope == "cluster":
        raise UsageError(
            "--scope cluster would widen the Bundle file's scope, which is namespace",
            remedy="Leave the flag out, or change spec.scope in the file.",
        )
    # The whole spec is checked again, since the narrower scope rules some of its fields out.
    try:
        spec = spec_from_mapping(msgspec.to_builtins(bundle._spec) | {"scope": scope})
    except InputError as error:
        message = f"--scope namespace does not fit the Bundle file: {error.message}"
        raise UsageError(message, remedy=error.suggestions) from None
    return replace(bundle, _spec=spec)


def _source(file: str) -> Source:
    if file != "-":
        return source_for(file)
    if sys.stdin is None:
        raise UsageError("-f - reads standard input, which is closed")
    if sys.stdin.isatty():
        print("Reading manifests from the terminal. End them with Ctrl-D.", file=sys.stderr)
        wait_for_input()
    return read_stream(sys.stdin.buffer)


def parse_timeout(text: str, flag: str = "--timeout") -> float:
    """Return seconds. Zero is refused, since tools disagree on whether it means now or never."""
    try:
        seconds = parse_duration(text)
    except DurationError as error:
        raise UsageError(f"{flag} {text!r} {error.problem}", remedy=error.remedy) from None
    if seconds <= 0:
        raise UsageError(
            f"{flag} {text} leaves no time",
            remedy="Every run has a deadline. To skip the wait for readiness, use --no-wait.",
        )
    return seconds


def optional_timeout(text: str | None, flag: str = "--timeout") -> float | None:
    return None if text is None else parse_timeout(text, flag)


def parse_labels(pairs: Sequence[str] | None) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals or "," in pair:
            raise UsageError(
                f"--label {pair!r} is not one KEY=VALUE",
                remedy="Write it as in `--label team=shop --label tier=web`.",
            )
        if labels.setdefault(key, value) != value:
            raise UsageError(f"--label gives {key!r} two values, {labels[key]!r} and {value!r}")
    return labels


def parse_vars(pairs: Sequence[str] | None) -> dict[str, str]:
    """Parse --var. No error quotes what was typed, since it may be a password."""
    values: dict[str, str] = {}
    for number, pair in enumerate(pairs or (), 1):
        name, equals, value = pair.partition("=")
        if not (equals and is_variable_name(name)):
            raise UsageError(
                f"--var number {number} is not NAME=VALUE",
                remedy="A name has letters, digits and _, as in `--var REGION=eu`.",
            )
        if values.setdefault(name, value) != value:
            raise UsageError(f"--var gives {name} two values")
    return values


def parse_digest(text: str) -> str:
    """Parse --expect. An empty value, from an unset shell variable, must not turn the check off."""
    digest = text.strip().lower()
    if not digest or digest.strip("0123456789abcdef"):
        raise UsageError(
            f"--expect {text!r} is not a plan's digest", remedy="`flotil diff` prints it."
        )
    return digest
