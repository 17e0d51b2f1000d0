"""Work out the parameters that an ApplicationSet's generators give, and its Applications."""

import json
import os
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flotil.errors import InputError
from flotil.manifests import Json, argocd, dig, parse_documents
from flotil.manifests.merging import fill, merge_patches
from flotil.manifests.patches import merge_patch
from flotil.project.importers.argocd.globs import matches_folder, matches_pathspec
from flotil.project.importers.argocd.model import (
    APPLICATION,
    GROUP,
    IN_CLUSTER,
    IN_CLUSTER_SERVER,
    Destination,
    Node,
    UnsupportedError,
    embedded,
    fields_at,
    text_map,
)
from flotil.project.importers.argocd.repositories import Repositories
from flotil.project.importers.argocd.templates import Templates, normalize
from flotil.project.importers.fields import Fields
from flotil.sources.files import read_content

_FROM_CLUSTER = "Import from the cluster, which has the Applications that it generated."


async def expand(
    owner: Node, destinations: list[Destination], repositories: Repositories
) -> list[Fields]:
    """Return the Applications of an ApplicationSet, as its controller would write them."""
    spec = owner.spec
    options = spec.texts("goTemplateOptions")
    templates = Templates(spec.flag("goTemplate"), "missingkey=error" in options)
    generators = _Generators(templates, destinations, repositories)
    preserves = spec.section("syncPolicy").flag("preserveResourcesOnDeletion")
    patch, made = spec.text("templatePatch"), []
    for generator in spec.sections("generators"):
        params = await generators.run(generator, {})
        own = generator.section(_kind(generator)).take("template", dict) or {}
        template = fill(own, spec.take("template", dict) or {})
        patches = await templates.fill(patch, params)
        for filled, text in zip(await templates.fill(template, params), patches, strict=True):
            body = fields_at(filled, spec.origin("template"))
            meta = dict(body.section("metadata").value)
            if not (preserves or meta.get("finalizers")):
                meta["finalizers"] = [argocd.CASCADE]
            app = _patched({"metadata": meta, "spec": body.section("spec").value}, text, spec)
            app["metadata"] = {**app["metadata"], "namespace": owner.namespace}
            app |= {"apiVersion": f"{GROUP}/v1alpha1", "kind": APPLICATION}
            made.append(fields_at(app, spec.origin("template")))
    return made


def _patched(app: Json, text: str, spec: Fields) -> Json:
    """A patch replaces lists except for the finalizers, and cannot change the project."""
    patch = embedded(spec, "templatePatch", text) or {}
    patched = merge_patch(app, patch)
    if not all(isinstance(dig(patched, key), dict) for key in ("metadata", "spec")):
        raise spec.error("templatePatch", "must give a map with metadata or spec")
    if isinstance(added := dig(patch, "metadata", "finalizers"), list):
        before = fields_at(app["metadata"], spec.origin("template")).texts("finalizers")
        patched["metadata"]["finalizers"] = added + [each for each in before if each not in added]
    return {**patched, "spec": {**patched["spec"], "project": app["spec"].get("project")}}


def selects(selector: Fields, labels: Mapping[str, str]) -> bool:
    """Match a label selector, whose values Argo CD does not restrict to those of labels."""

    def holds(term: Fields) -> bool:
        value, operator = labels.get(term.required("key")), term.required("operator")
        if operator not in ("In", "NotIn", "Exists", "DoesNotExist"):
            raise term.error("operator", "must be In, NotIn, Exists or DoesNotExist")
        found = value in term.texts("values") if operator.endswith("In") else value is not None
        return found == (operator in ("In", "Exists"))

    terms = [holds(term) for term in selector.sections("matchExpressions")]
    return text_map(selector, "matchLabels").items() <= labels.items() and all(terms)


@dataclass(frozen=True)
class _Generators:
    templates: Templates
    destinations: list[Destination]
    repositories: Repositories

    async def run(self, generator: Fields, outer: Json) -> list[Json]:
        """`outer` has the parameters of the first generator of a matrix, if this is its second."""
        kind = _kind(generator)
        own, found = generator.section(kind), []
        match kind:
            case "list":
                found = self._list(own)
            case "clusters":
                found = self._clusters(own)
            case "git":
                found = await self._git(own)
            case "matrix":
                found = await self._matrix(own)
            case "merge":
                found = await self._merge(own)
            case _:
                problem = "This generator asks a service, which the import does not do."
                raise UnsupportedError(generator, kind, problem, _FROM_CLUSTER)
        if values := text_map(own, "values"):
            filled = await self.templates.fill(values, [merge_patches(p, outer) for p in found])
            found = [p | self._params({"values": v}) for p, v in zip(found, filled, strict=True)]
        if kind == "clusters" and own.flag("flatList"):
            found = [{"clusters": found}]
        return [each for each in found if selects(generator.section("selector"), _flat(each))]

    def _params(self, nested: Json) -> Json:
        return nested if self.templates.go else dict(_flat(nested))

    def _list(self, own: Fields) -> list[Json]:
        more = embedded(own, "elementsYaml") or []
        if not (isinstance(more, list) and all(isinstance(each, dict) for each in more)):
            raise own.error("elementsYaml", "must hold a list of maps")
        return [self._params(each.value) for each in own.sections("elements")] + more

    def _clusters(self, own: Fields) -> list[Json]:
        selector = own.section("selector")
        chosen = [each for each in self.destinations if selects(selector, each.labels)]
        is_registered = any(each.server == IN_CLUSTER_SERVER for each in self.destinations)
        if not (is_registered or any(selector.value.values())):
            chosen.append(Destination(IN_CLUSTER, IN_CLUSTER_SERVER))
        return [
            self._params(
                {
                    "name": each.name,
                    "nameNormalized": normalize(each.name),
                    "server": each.server,
                    "project": each.project,
                    "metadata": {"labels": each.labels, "annotations": each.annotations},
                }
            )
            for each in chosen
        ]

    async def _git(self, own: Fields) -> list[Json]:
        checkout = await self.repositories.open(own.required("repoURL"), own.text("revision"))
        root, prefix = checkout.require(), own.text("pathParamPrefix")
        by_folder = bool(own.sections("directories"))
        rules = own.sections("directories" if by_folder else "files")
        if not rules:
            raise own.error("directories", "is missing", "Give directories or files.")
        matches = matches_folder if by_folder else matches_pathspec
        found = []
        for path in sorted(_walk(root, folders=by_folder)):
            hits = {r.flag("exclude") for r in rules if matches(r.required("path"), path)}
            if hits != {False}:
                continue
            if by_folder:
                found.append(self._path_params(path, "", prefix))
                continue
            name = checkout.name(path)
            documents = parse_documents(read_content(root / path, name), name)
            content = documents[0][0] if documents else {}
            folder, file = posixpath.split(path)
            for each in content if isinstance(content, list) else [content]:
                if not isinstance(each, dict):
                    raise InputError(f"{name}:1: a generator's file must hold a map or maps")
                found.append(self._params(each) | self._path_params(folder or ".", file, prefix))
        return found

    def _path_params(self, folder: str, file: str, prefix: str) -> Json:
        names = {"basename": posixpath.basename(folder)} | ({"filename": file} if file else {})
        names |= {f"{key}Normalized": normalize(name) for key, name in names.items()}
        if self.templates.go:
            params = {"path": {"path": folder, "segments": folder.split("/"), **names}}
            return {prefix: params} if prefix else params
        start = f"{prefix}.path" if prefix else "path"
        segments = {f"{start}[{at}]": part for at, part in enumerate(folder.split("/"))}
        return {start: folder} | segments | {f"{start}.{key}": name for key, name in names.items()}

    async def _matrix(self, own: Fields) -> list[Json]:
        if len(both := own.sections("generators")) != 2:
            raise own.error("generators", "must list two generators")
        first, second = both
        kind, found = _kind(second), []
        # `values` may use the generator's own parameters too, so `run` fills them in.
        inner = dict(second.section(kind).value)
        values = {"values": inner.pop("values", None)}
        outers = await self.run(first, {})
        filled = await self.templates.fill({**second.value, kind: inner}, outers)
        for outer, each in zip(outers, filled, strict=True):
            generator = fields_at({**each, kind: each[kind] | values}, second.origin())
            for params in await self.run(generator, outer):
                if not self.templates.go and any(outer.get(k, v) != v for k, v in params.items()):
                    problem = "give one parameter two values"
                    raise own.error("generators", problem, "Rename one, as with pathParamPrefix.")
                found.append(merge_patches(params, outer))
        return found

    async def _merge(self, own: Fields) -> list[Json]:
        keys, generators = own.texts("mergeKeys"), own.sections("generators")
        if not keys or len(generators) < 2:
            raise own.error("generators", "needs mergeKeys and two or more generators")
        merged: dict[str, Json] | None = None
        for generator in generators:
            found = await self.run(generator, {})
            keyed = {json.dumps([p.get(key) for key in keys], sort_keys=True): p for p in found}
            if len(keyed) < len(found):
                raise own.error("mergeKeys", "are the same in two results of one generator")
            base = keyed if merged is None else merged
            merged = {key: merge_patches(p, keyed.get(key, {})) for key, p in base.items()}
        return list((merged or {}).values())


def _kind(generator: Fields) -> str:
    kinds = [key for key in generator.value if key != "selector" and key in generator]
    if len(kinds) != 1:
        raise InputError(f"{generator.origin()}: a generator must be of exactly one kind")
    return kinds[0]


def _flat(value: Any, path: str = "") -> dict[str, str]:
    """Join nested keys with dots, and write each value as Go does."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        below = (_flat(item, f"{path}.{key}" if path else str(key)) for key, item in items)
        return {key: text for each in below for key, text in each.items()}
    if isinstance(value, int | float) and abs(value) >= 1e6:
        texts = (f"{value:.{digits}e}" for digits in range(17))
        return {path: next(text for text in texts if float(text) == float(value))}
    text = value if isinstance(value, str) else "<nil>" if value is None else json.dumps(value)
    return {path: text}


def _walk(root: Path, *, folders: bool) -> Iterator[str]:
    """Argo CD leaves out hidden folders when it lists folders, but not when it lists files."""
    for at, names, files in os.walk(root):
        names[:] = [n for n in names if n != ".git" and not (folders and n.startswith("."))]
        for name in names if folders else files:
            yield Path(at, name).relative_to(root).as_posix()
