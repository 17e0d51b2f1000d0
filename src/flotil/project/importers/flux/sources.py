"""Follow a `sourceRef` to the user's files, or to the fields that fetch a remote source."""

import posixpath
import re
from dataclasses import replace

from flotil.manifests import Json, ObjectRef, dig, maps
from flotil.project.importers.fields import Fields
from flotil.project.importers.flux.model import (
    GENERATOR,
    SOURCES,
    FluxObject,
    Installation,
    Location,
    NotImportedError,
)
from flotil.project.importers.model import Severity

_COPY = re.compile(r"@([^/]+)/((?:[^*?\[{]*/)?)(?:\*\*)?")


def identity(url: str) -> str:
    """Spell a repository's address so that its HTTPS and SSH forms are equal."""
    rest = re.sub(r"^(?:\w+://)?(?:[^/]*@)?", "", url.strip().lower())
    return re.sub(r"^([^/:]+):(?:\d+/|/)?", r"\1/", rest).rstrip("/").removesuffix(".git")


def source_ref(owner: FluxObject, reference: Fields) -> ObjectRef:
    reference.ignore("apiVersion")
    namespace = reference.text("namespace", owner.ref.namespace)
    return ObjectRef(SOURCES, reference.required("kind"), namespace, reference.required("name"))


def find_source(owner: FluxObject, reference: Fields, flux: Installation) -> FluxObject:
    ref = source_ref(owner, reference)
    if not (source := flux.objects.get(ref)):
        remedy = "If it is only on the cluster, import from there."
        raise NotImportedError(reference, "name", f"{ref} was not found.", remedy)
    if failure := source.failure:
        raise NotImportedError(reference, "name", f"{ref}: {failure.problem}", failure.remedy)
    source.spec.ignore("interval", "timeout", "accessFrom")
    if source.spec.flag("suspend"):
        problem, remedy = f"{ref} is suspended, and flotil fetches it.", "Pin its version."
        owner.report(source.spec, "suspend", problem, remedy)
    if source.spec.value.get("provider") == "generic":
        source.spec.ignore("provider")
    return source


def locate(owner: FluxObject, reference: Fields, flux: Installation) -> Location:
    ref = source_ref(owner, reference)
    if ref.kind == "ExternalArtifact":
        return _artifact(owner, reference, ref, flux)
    if ref == flux.own_source and ref not in flux.objects:
        return Location(flux.root)
    source = find_source(owner, reference, flux)
    spec, url = source.spec, identity(source.spec.text("url"))
    own = flux.objects.get(flux.own_source) if flux.own_source else None
    is_own = url in flux.own_urls or bool(own and url == identity(own.spec.text("url")))
    # The checkout stands for the branch that the cluster follows, and for no tag.
    revision = spec.value.get("ref") or {}
    follows = dig(own.fields.value, "spec", "ref") or {} if own else None
    is_same = revision == follows if own else spec.section("ref").value.keys() <= {"branch"}
    if source is own or (is_own and is_same):
        spec.ignore("url", "ref", "secretRef", "certSecretRef", "provider", "proxySecretRef")
        spec.ignore("recurseSubmodules", "sparseCheckout", "ignore", "insecure", "layerSelector")
        spec.section("ref").ignore(*spec.section("ref").value)
        return Location(flux.root, source=source)
    if ref.kind == "GitRepository":
        remote = {"git": _git(spec) | login_of(source)}
    elif ref.kind == "OCIRepository":
        remote = {"oci": _oci(spec) | login_of(source)}
    else:
        remedy = "Put the files in Git or in an OCI artifact."
        raise NotImportedError(reference, "kind", f"flotil cannot read a {ref.kind}.", remedy)
    folder = flux.checkouts.get(url) or (flux.root if is_own else None)
    return Location(folder, remote | verify_of(owner, spec), source)


def url_of(spec: Fields) -> str:
    url = spec.required("url")
    if re.match(r"(?!ssh:)\w+://[^/]*@|ssh://[^/@]*:[^/]*@", url):
        remedy = "Move it to a Secret, and name that with secretRef."
        raise NotImportedError(spec, "url", "The address holds a login.", remedy)
    return url


def login_of(source: FluxObject) -> Json:
    """One Secret holds a Bundle's login and certificates, so a second is left to be reported."""
    key = "secretRef" if "secretRef" in source.spec else "certSecretRef"
    name = source.spec.section(key).text("name")
    return {"secretRef": {"name": name}} if name else {}


def verify_of(owner: FluxObject, spec: Fields) -> Json:
    if "verify" not in spec:
        return {}
    verify = spec.section("verify")
    verify.ignore("provider", "matchOIDCIdentity")
    if verify.value.get("mode") in ("head", "HEAD"):
        verify.ignore("mode")
    name = verify.section("secretRef").text("name")
    if name and verify.value.get("provider") != "notation":
        return {"verify": {"secretRef": {"name": name}}}
    problem = "flotil cannot check keyless or Notation signatures, so this source is NOT verified."
    owner.report(spec, "verify", problem, "Pin its digest, or give `verify` a cosign public key.")
    return {}


def _git(spec: Fields) -> Json:
    ref, git = spec.section("ref"), {"url": url_of(spec)}
    spec.ignore("recurseSubmodules", "sparseCheckout", "gitImplementation")
    found = {key: ref.text(key) for key in ("commit", "name", "semver", "tag", "branch")}
    key, value = next((each for each in found.items() if each[1]), ("branch", "master"))
    if key != "name":
        return git | {key: value}
    if not (named := re.fullmatch(r"refs/(heads|tags)/(.+)", value)):
        raise NotImportedError(ref, "name", "It is no branch or tag.", "Name one, or a commit.")
    return git | {"branch" if named[1] == "heads" else "tag": named[2]}


def _oci(spec: Fields) -> Json:
    ref, oci = spec.section("ref"), dict[str, object](url=url_of(spec))
    digest, semver, tag = ref.text("digest"), ref.text("semver"), ref.text("tag")
    if semver and not digest:
        problem = "An oci source follows a tag, not a range."
        raise NotImportedError(ref, "semver", problem, "Name a tag or a digest, and import again.")
    oci |= {"digest": digest} if digest else {"tag": tag} if tag else {}
    return oci | ({"insecure": True} if spec.flag("insecure") else {})


def _artifact(owner: FluxObject, reference: Fields, ref: ObjectRef, flux: Installation) -> Location:
    """An artifact that copies folders of one source, and keeps their layout, is a folder of it."""
    for generator in flux.of_kind(GENERATOR):
        made = maps(generator.fields.value, "spec", "artifacts")
        artifact = next((each for each in made if each.get("name") == ref.name), None)
        if artifact is None or generator.ref.namespace != ref.namespace:
            continue
        starts = set(map(_start_of, maps(artifact, "copy")))
        sources = {each.text("alias"): each for each in generator.spec.sections("sources")}
        start = starts.pop() if len(starts) == 1 else None
        if start and start[0] in sources and sources[start[0]].text("kind") != ref.kind:
            found = locate(generator, sources[start[0]], flux)
            owner.findings += generator.findings
            return replace(found, prefix=start[1])
        problem = f"{generator.ref} merges, filters or moves files to make this artifact."
        raise NotImportedError(reference, "name", problem, "Write a Bundle for the files.")
    problem = f"No ArtifactGenerator makes {ref}."
    raise NotImportedError(reference, "name", problem, "Write a Bundle for its files.")


def _start_of(copy: Json) -> tuple[str, str] | None:
    origin, to = _COPY.fullmatch(str(copy.get("from"))), _COPY.fullmatch(str(copy.get("to")))
    if (
        not (origin and to)
        or copy.get("exclude")
        or copy.get("strategy") not in (None, "Overwrite")
    ):
        return None
    return (
        (origin[1], origin[2].removesuffix(to[2]))
        if f"/{origin[2]}".endswith(f"/{to[2]}")
        else None
    )


def path_in(location: Location, fields: Fields, key: str, path: str) -> str:
    """Return a path from the root of a source. Flux writes that root as ./ or as /."""
    inside = posixpath.normpath(f"./{location.prefix}/{path}")
    if inside.partition("/")[0] == ".." or "\0" in inside:
        raise NotImportedError(fields, key, "The path leaves its source.", "Correct it.")
    return inside


def note_unread(owner: FluxObject, location: Location) -> None:
    assert location.remote
    url = (location.remote.get("git") or location.remote["oci"])["url"]
    problem = "Its files are not here, so any Flux objects among them were not imported."
    remedy = f"If it has any, import again with --repo {url}=DIR."
    owner.report(owner.spec, "sourceRef", problem, remedy, Severity.NOTE)
