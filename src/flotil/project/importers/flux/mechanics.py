"""Report, once for each, the settings that tune how Flux works and change no object."""

from collections.abc import Iterator

from flotil.project.importers.flux.model import FluxObject
from flotil.project.importers.model import Finding, Severity

_SETTINGS = {
    "A hub retries a failed run with back-off, and a command does not retry.": (
        "retryInterval",
        "install.strategy",
        "install.remediation",
        "upgrade.strategy.retryInterval",
    ),
    "flotil keeps no Helm release, and applies on the server with validation.": (
        "persistentClient",
        "waitStrategy",
        "install.replace",
        "upgrade.chartNameChangeStrategy",
        "uninstall.keepHistory",
        *(
            f"{action}.{key}"
            for action in ("install", "upgrade")
            for key in ("disableTakeOwnership", "disableOpenAPIValidation", "serverSideApply")
        ),
    ),
    "A rollback or a destroy follows the Bundle's own settings, and a rollback prunes.": (
        "rollback",
        "upgrade.cleanupOnFail",
        "uninstall.timeout",
        "uninstall.disableWait",
    ),
}


def take_mechanics(owner: FluxObject) -> Iterator[Finding]:
    for problem, paths in _SETTINGS.items():
        for *above, key in (each.split(".") for each in paths):
            fields = owner.spec
            for name in above:
                fields = fields.section(name)
            if key in fields:
                yield fields.finding(key, problem, "Nothing needs to be done.", "", Severity.NOTE)
