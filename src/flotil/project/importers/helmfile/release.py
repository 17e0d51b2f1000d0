"""Turn one release of a helmfile into a Bundle's spec, and report what has no counterpart."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote

from flotil.manifests import Json, Origin, dig, maps, parse_documents
from flotil.manifests.parsed_document import FieldPath
from flotil.project.importers.fields import Fields
from flotil.project.importers.helmfile.program import Helmfile, State
from flotil.project.importers.helmfile.values import ReleaseValues, read_values
from flotil.project.importers.model import Finding, Severity
from flotil.sources import ciphertext
from flotil.sources.files import read_content

# helmfile has applied these already, or they tune its own output and downloads.
_NO_BEARING = (
    *("description", "chartPath", "inherit", "missingFileHandler", "missingFileHandlerConfig"),
    *("valuesTemplate", "setTemplate", "installedTemplate", "conditionTemplate", "verifyTemplate"),
    *("waitTemplate", "skipDeps", "skipRefresh", "trackLogs", "keyring", "installed", "condition"),
    "kubeContext",
)
_MECHANICS = {
    ("flotil waits until the objects are ready.", "Nothing needs to be done."): (
        *("wait", "waitForJobs", "waitRetries", "deleteWait", "deleteTimeout", "trackMode"),
        "trackTimeout",
    ),
    ("flotil applies on the server with validation.", "Nothing needs to be done."): (
        *("disableValidation", "disableValidationOnInstall", "disableOpenAPIValidation"),
        *("forceConflicts", "serverSide"),
    ),
    ("A failed run deletes nothing.", "To go back, set `rollout.onFailure: rollback`."): (
        "cleanupOnFail",
    ),
    ("A chart sees the cluster's own version and APIs.", "Look for changes in the diff."): (
        *("apiVersions", "kubeVersion", "disableAutoDetectedKubeVersionForDiff", "templateArgs"),
    ),
    ("flotil's diff shows every change, and masks secrets.", "Nothing needs to be done."): (
        *("suppressDiff", "suppressOutputLineRegex", "diffArgs"),
    ),
    ("Bundles are not selected by labels.", "Choose them by name, with --only."): (
        *("labels", "syncReleaseLabels"),
    ),
    ("flotil runs no unit tests of charts.", "Run `helm unittest` in your pipeline."): (
        "unitTests",
    ),
}
_REMEDIES = {
    "hooks": "Run the command in your pipeline, or make it a Job with a Helm hook annotation.",
    "postRenderer": "Write what it does as `postRenderers`.",
    "verify": "Name the public keys under the source's `verify`.",
    "reuseValues": "Compare the values with `helm get values`, and add those that are missing.",
    "dependencies": "Add each chart as another source.",
    "recreatePods": "Have the chart put a checksum of its configuration in the Pod template.",
}
_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml", "Kustomization")
_GO_GETTER = re.compile(r"git::(\w+://(?:[^/@]*@)?[^@?]+?)(?:(?:@|//)([^?]*))?(?:\?(.*))?")


@dataclass
class Release:
    """One release in one environment."""

    helmfile: Helmfile
    state: State
    index: int
    environment: str
    findings: list[Finding] = field(default_factory=list)
    values: ReleaseValues = field(default_factory=ReleaseValues)

    @cached_property
    def fields(self) -> Fields:
        """Its settings over helmDefaults. helmfile prints an unset default as false or 0."""
        defaults = self.state.listed.get("helmDefaults") or {}
        given = {k: v for k, v in defaults.items() if v or k == "createNamespace"}
        own = self.state.listed["releases"][self.index]
        return Fields(given | own, self.helmfile.name(self.state.file), self._line_of(own["name"]))

    @property
    def name(self) -> str:
        return self.fields.text("name")

    @property
    def namespace(self) -> str:
        return self.state.listed.get("namespace") or self.fields.text("namespace")

    @property
    def context(self) -> str:
        state = self.state.listed
        own = state["releases"][self.index].get("kubeContext")
        of_environment = dig(state, "environments", self.environment, "kubeContext")
        return state.get("kubeContext") or own or of_environment or self.fields.text("kubeContext")

    @property
    def origin(self) -> Origin:
        return self.fields.origin("name")

    @property
    def is_enabled(self) -> bool:
        condition = self.fields.text("condition") or "true"
        value = dig(self.state.listed.get("renderedvalues"), *condition.split("."))
        return self.fields.flag("installed", True) and (
            condition.lower() == "true" or value is True
        )

    def needs(self) -> Iterator[tuple[str, str]]:
        """Yield the namespace and name of each release that it waits for."""
        for need in self.fields.texts("needs"):
            *place, name = need.split("/")
            yield place[-1] if place else self.namespace, name

    def _line_of(self, name: str) -> Callable[[FieldPath], int]:
        """Find a field after the release's name, or else among the defaults and templates."""
        text = self.helmfile.state_files.get(self.state.file, "")
        named = re.compile(
            rf"""\bname: *["']?{re.escape(name)}["']? *(?:[,}}#]|\r?$)""", re.MULTILINE
        )
        found = named.search(text, max(text.find("releases:"), 0))
        start = found.start() if found else max(text.find("releases:"), 0)
        column = start - text.rfind("\n", 0, start) - 1
        following = re.compile(rf"\n {{0,{max(column - 2, 0)}}}[-\w]").search(text, start)
        end = following.start() if found and following else len(text)

        def line_of(path: FieldPath) -> int:
            key = re.compile(rf"(?<![-\w.]){re.escape(str(path[0]))}:") if path else named
            shared = max(text.find("releases:"), 0)
            at = key.search(text, start, end) or key.search(text, 0, shared)
            return text.count("\n", 0, at.start() if at else start) + 1

        return line_of

    def mechanics(self) -> Iterator[Finding]:
        """Report the settings that tune how helmfile works, and change no object."""
        # helmfile gives every release these labels itself.
        labels = set(self.fields.value.get("labels") or ()) - {"name", "namespace", "chart"}
        given = self.fields.value | {"labels": labels}
        for (problem, remedy), keys in _MECHANICS.items():
            for key in filter(given.get, keys):
                yield self.fields.finding(key, problem, remedy, severity=Severity.NOTE)

    def spec(self) -> Json:
        """Raises InputError if the release cannot be imported."""
        release = self.fields
        release.ignore(*_NO_BEARING, *(key for keys in _MECHANICS.values() for key in keys))
        release.ignore("needs", "namespace")
        self.values = read_values(self.helmfile, self.state, self.index, release)
        spec: Json = {"namespace": self.namespace} if self.namespace else {}
        spec |= {
            "createNamespace": release.flag("createNamespace", True),
            "sources": [self._source()],
        }
        if seconds := release.take("timeout", int):
            spec["timeout"] = f"{seconds}s"
        if release.flag("atomic") | release.flag("rollbackOnFailure"):
            spec["rollout"] = {"onFailure": "rollback"}
        if release.flag("force"):
            spec["objects"] = [{"updateStrategy": "update"}]
        if release.flag("takeOwnership"):
            spec["adopt"] = True
        if limit := release.take("historyMax", int):
            spec["revisionHistoryLimit"] = limit
        for key, value in release.value.items():
            if value is False:
                release.ignore(key)
            elif key in _REMEDIES and value:
                self.findings.append(release.finding(key, "It was left out.", _REMEDIES[key]))
        self.findings += release.leftovers()
        return spec

    def _source(self) -> Json:
        release, values = self.fields, self.values
        chart = release.text("chart") or release.text("directory") or self.state.listed.get("chart")
        if not chart:
            raise release.error("chart", "is missing")
        folder = Path(os.path.normpath(self.state.file.parent / chart))
        helm: Json = {
            "releaseName": self.name,
            "valuesFiles": values.files,
            "values": values.values,
        }
        source: Json = {"helm": helm}
        if folder.exists() and self.helmfile.is_remote(folder):
            raise release.error("chart", "it is in a remote helmfile", "Import a checkout of that.")
        if folder.is_dir() and not (folder / "Chart.yaml").exists():
            return self._manifests(folder)
        if folder.exists():
            release.ignore("version", "devel")  # Helm disregards them for a local chart.
            helm["chart"] = folder
        elif found := _GO_GETTER.fullmatch(chart):
            source["git"] = self._git(found)
            helm |= {"chart": found[2] or ".", "valuesFiles": [], "values": values.merged}
        else:
            helm |= self._remote_chart(chart)
        for key in ("skipCRDs", "skipSchemaValidation"):
            helm |= {key: True} if release.flag(key) else {}
        edits = self._edits()
        # helmfile patches a chart's hooks too.
        return source | {
            "helm": helm | ({"postRenderers": [edits | {"hooks": True}]} if edits else {})
        }

    def _git(self, address: re.Match[str]) -> Json:
        if ciphertext.in_value(self.values.merged):
            remedy = "Publish the chart in a repository, or check it out beside the helmfile."
            raise self.fields.error("chart", "a chart from Git cannot read local secrets", remedy)
        self.fields.ignore("version")
        ref = parse_qs(address[3] or "").get("ref", [""])[0]
        kind = "commit" if re.fullmatch("[0-9a-f]{40}", ref) else "branch"
        return {"url": address[1]} | (
            {"tag" if re.match(r"v?\d+\.", ref) else kind: ref} if ref else {}
        )

    def _remote_chart(self, chart: str) -> Json:
        release = self.fields
        version = release.text("version") or (">0.0.0-0" if release.flag("devel") else "")
        release.ignore("devel")
        helm: Json = {"chart": chart} | ({"version": version} if version else {})
        if not re.match(r"=?v?\d+\.\d+\.\d+\S*\Z", version) and "://" not in chart:
            problem = "It names no exact version, so the newest may not be the one that runs."
            remedy = "Write the version that `helm list` shows."
            self.findings.append(
                release.finding("version", problem, remedy, severity=Severity.NOTE)
            )
        alias, _, name = chart.partition("/")
        known = [each for each in maps(self.state.listed, "repositories") if each["name"] == alias]
        if "://" not in chart and (not name or alias in ("", ".", "..")):
            raise release.error("chart", "there is no such chart", "Check the path.")
        if release.flag("plainHttp") | bool(known and known[-1].get("plainHttp")):
            helm["insecure"] = True
        if not known:
            return helm
        repository = Fields(known[-1], release.file, self._line_of(alias), ("repositories",))
        repository.ignore("name", "plainHttp", "keyring")
        url = repository.required("url")
        url = f"oci://{url.removeprefix('oci://')}" if repository.flag("oci") else url
        if not re.match(r"(?:https?|oci)://", url):
            remedy = "Fetch the chart with `helm pull`, and name the package."
            raise release.error("chart", "its repository needs a Helm plugin", remedy)
        prefix = alias.upper().replace("-", "_")
        user = repository.text("username") or os.environ.get(f"{prefix}_USERNAME", "")
        password = repository.text("password") or os.environ.get(f"{prefix}_PASSWORD", "")
        if user and password:  # The writer moves a URL's login to a Secret.
            url = url.replace("://", f"://{quote(user, safe='')}:{quote(password, safe='')}@", 1)
        remedy = "Give it to `helm repo add`, whose settings flotil uses, or use a `secretRef`."
        self.findings += [replace(each, remedy=remedy) for each in repository.leftovers()]
        if url.startswith("oci://"):
            return helm | {"chart": f"{url.rstrip('/')}/{name}"}
        return helm | {"chart": name, "repo": url}

    def _manifests(self, folder: Path) -> Json:
        """helmfile makes a chart of a kustomization, or of a folder of manifests."""
        release, build = self.fields, self._edits()
        release.ignore("version", "skipCRDs", "skipSchemaValidation")
        if build.pop("transformers", None):
            remedy = "Add them to a kustomization."
            self.findings.append(release.finding("transformers", "They were left out.", remedy))
        if self.values.files or self.values.values:
            problem = "The folder is no chart, so its values were left out."
            self.findings.append(release.finding("values", problem, "Write them under `build`."))
        if not any((folder / name).exists() for name in _KUSTOMIZATIONS):
            if not build:
                return {"path": folder}
            build["generate"] = True
        return {"kustomize": folder} | ({"build": build} if build else {})

    def _edits(self) -> Json:
        patches: list[Json] = [{"patch": each} for each in self._documents("strategicMergePatches")]
        for each in self._documents("jsonPatches"):
            operations = each.get("patch") or self._file(str(each.get("path")))[0]
            patches.append({"target": each.get("target"), "patch": operations})
        edits = {
            "namespace": self.fields.text("forceNamespace"),
            "patches": patches,
            "transformers": list(self._documents("transformers")),
        }
        return {key: value for key, value in edits.items() if value}

    def _documents(self, key: str) -> Iterator[Json]:
        for entry in self.fields.take(key, list) or ():
            if isinstance(entry, str) and entry.endswith(".gotmpl"):
                problem = f"{entry} is a template that helmfile renders only to deploy."
                remedy = "Write it inline in the state file, and import again."
                self.findings.append(self.fields.finding(key, problem, remedy))
                continue
            for each in self._file(entry) if isinstance(entry, str) else [entry]:
                if not isinstance(each, dict):
                    raise self.fields.error(key, "an entry is not a map")
                yield each

    def _file(self, name: str) -> list[Any]:
        path = self.state.file.parent / name
        shown = self.helmfile.name(path)
        return [value for value, _ in parse_documents(read_content(path, shown), shown)] or [None]
