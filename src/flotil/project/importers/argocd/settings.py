"""Record the objects that configure an Argo CD, and leave out every credential in them."""

import base64
import binascii

from flotil.manifests import Json, dig
from flotil.project.importers.argocd.model import (
    PROJECT,
    SECRET_TYPE,
    Destination,
    Installation,
    argo_kind,
    text_map,
)
from flotil.project.importers.argocd.repositories import without_login
from flotil.project.importers.fields import Fields

SETTINGS = "argocd-cm"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_LOGIN_KEYS = {
    "password",
    "sshPrivateKey",
    "bearerToken",
    "githubAppPrivateKey",
    "tlsClientCertKey",
}


def is_setting(body: Json) -> bool:
    return (
        argo_kind(body) == PROJECT
        or (body.get("kind"), dig(body, "metadata", "name")) == ("ConfigMap", SETTINGS)
        or (body.get("kind") == "Secret" and bool(dig(body, "metadata", "labels", SECRET_TYPE)))
    )


def record(argo: Installation, fields: Fields) -> None:
    """Take in an object for which `is_setting` holds."""
    meta = fields.section("metadata")
    argo.has_project_secrets |= fields.text("kind") == "Secret" and bool(_text(fields, "project"))
    if argo_kind(fields.value):
        argo.projects[meta.required("name")] = fields
    elif fields.text("kind") == "ConfigMap":
        argo.settings = fields.section("data")
    elif (labels := text_map(meta, "labels"))[SECRET_TYPE] == "cluster":
        server = without_login(_text(fields, "server")).rstrip("/")
        # kubectl's annotation holds the whole Secret.
        notes = {k: v for k, v in text_map(meta, "annotations").items() if k != _LAST_APPLIED}
        name = _text(fields, "name") or server
        argo.destinations[:] = [each for each in argo.destinations if each.name != name]
        argo.destinations.append(Destination(name, server, labels, notes, _text(fields, "project")))
    elif _LOGIN_KEYS & {*fields.section("data").value, *fields.section("stringData").value}:
        argo.logins += filter(None, [without_login(_text(fields, "url"))])


def _text(secret: Fields, key: str) -> str:
    data = secret.section("data")
    if (plain := secret.section("stringData").text(key)) or data.text(key).startswith("ENC["):
        return plain
    try:
        return base64.b64decode(data.text(key)).decode(errors="replace").strip()
    except (binascii.Error, ValueError):
        raise data.error(key, "is not base64") from None
