"""Tell the secret values of an app from the rest, by where they end up, their key or their form.

A value that is wrongly taken for a secret only moves to a Secret, so doubt counts for secrecy.
"""

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from flotil.manifests import Json, ObjectRef, kinds
from flotil.manifests.parsed_document import FieldPath
from flotil.util.derivation import scalars
from flotil.util.masking import is_credential, secret_items
from flotil.util.secret_forms import all_forms

_SECRET_KEY = re.compile(
    r"(?!existing|use(?!r)|create|enable|require|automount)\w*?"
    r"(?:passw(?:or)?ds?|(?<!by)pass|pwd|passphrase|(?<!pull)(?<!tls)(?<!cert)secret|tokens?|dsn|salt"
    r"|credentials?|(?:api|access|secret|private|license|encryption|signing|master|auth|app)keys?)"
    r"(?:base|hash|b64|base64|value|data)?"
)
# Below one of these keys, a value names a Secret or one of its keys.
_REFERENCE_KEY = re.compile(r"existing\w*|\w*(?:ref|refs|from|selector|secretkeys)")
_NO_SECRET = re.compile(
    r"(?is:true|false|none|null|\{\{.*|\$\{.*|\$\(\w+\)|\$__\w+\{.*|ENC\[.*|<[^<>]*>)"
    r"|\$[A-Z_]+|(?:/[-a-z_.]+)+"
)
_SECRET_FORM = re.compile(
    r"://[^/\s:@]*:(?![$%{<])[^/\s@]+@|https?://\w{16,}@|PRIVATE KEY(?: BLOCK)?-----"
    r"|LS0tLS1CRUdJTiB(?:QUklW|SU0Eg|FQyBQ|PUEVO)|AGE-SECRET-KEY-1|\bAKIA[A-Z0-9]{16}\b"
    r"|\b(?:gh[pousr]_|github_pat_|glpat-|xox[abpr]-)[-\w]{16}|\beyJ[-\w]{8,}\.eyJ[-\w]{8,}\."
    r"|/(?:services/T\w+/B\w+|api/webhooks/\d+)/\w|\$2[aby]\$\d\d\$|\b(?:Bearer|Basic) [\w+/]{12}"
)
_ASSIGNMENT = re.compile(
    r"""(?<![-\w.])([-\w.]{1,80})["']?[ \t]*[:=](?=[ \t]*["']?([^\s"',;&]{4,200}))"""
)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@$]+)@")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?:[A-Za-z0-9+/]{20,}={0,2}|[0-9a-f-]{36})")
_PUBLIC_HASH_KEY = re.compile(r"\w*(?:tag|digest|sha|sha256|checksum|commit|id|bundle|image|path)")
_NAME_KEYS = ("name", "key", "secretName", "secretKey")
_HASHES = ("sha1", "sha256", "sha512")
_SHORTEST_PART = 6


class SecretFinder:
    """Judges the values of one app. `rendered` has its objects, or is None if they are unknown."""

    def __init__(
        self,
        known: Collection[str] = (),
        rendered: Sequence[Json] | None = (),
        *,
        has_variables: bool = False,
    ) -> None:
        self._known, self._has_variables = set(known) - {""}, has_variables
        self._is_blind = rendered is None
        secrets = [each for each in rendered or () if is_secret_object(each)]
        public = [each["metadata"] if is_secret_object(each) else each for each in rendered or ()]
        self._entries = [item for each in secrets for item in secret_items(each)]
        self._secret_text = "\n".join(text for _, text, _ in self._entries)
        self._known.update(_URL_PASSWORD.findall(self._secret_text))
        self._public = set(scalars(public, keys=True))
        self._public_text = "\n".join(self._public)
        self._names = {key for key, _, _ in self._entries}
        for path, key, text in _leaves(public):
            self._known.update(_URL_PASSWORD.findall(text))
            if path[-1] in _NAME_KEYS:
                self._names.add(text)
            elif path[-3:-2] == ("env",) and _is_password(key, text):
                self._known.add(text)

    @property
    def credentials(self) -> set[str]:
        """The secrets in the objects that are distinctive enough to search other text for."""
        found = {text for text in self._known if len(text) >= _SHORTEST_PART}
        for key, text, _ in self._entries:
            pairs = [(key, text), *_assigned_passwords(text)]
            found |= {value for key, value in pairs if is_credential(key, value)}
        return found - self._names

    def paths(self, value: Any) -> list[FieldPath]:
        """Return the path of each secret string or number."""
        return [path for path, key, text in _leaves(value) if self._is_secret(path, key, text)]

    def texts(self, value: Any) -> set[str]:
        return {text for path, key, text in _leaves(value) if self._is_secret(path, key, text)}

    def _is_secret(self, path: FieldPath, key: str, text: str) -> bool:
        if self._has_variables and "${" in text.replace("$$", ""):
            return has_secret_form(text)  # Its value is elsewhere, and a Secret's is not replaced.
        if text in self._known or has_secret_form(text) or self._ends_in_a_secret(text):
            return True
        if any(len(each) >= _SHORTEST_PART and each in text for each in self._known):
            return True
        parents = [_folded(step) for step in path[:-1] if isinstance(step, str)]
        if text in self._names or any(map(_REFERENCE_KEY.fullmatch, parents[-1:])):
            return False
        if _is_password(key, text):
            return True
        may_be_random = self._is_blind or _folded(key).endswith("key")
        is_hash = _PUBLIC_HASH_KEY.fullmatch(_folded(key))
        return bool(may_be_random and _RANDOM.fullmatch(text) and not is_hash)

    def _ends_in_a_secret(self, text: str) -> bool:
        for key, plain, encoded in self._entries:
            if text.strip() in (plain.strip(), encoded):
                is_public = text in self._public and not is_credential(key, text)
                if not (is_public or text in self._names):
                    return True
        if not self._entries or len(text) < (_SHORTEST_PART if text.isdigit() else 4):
            return False
        # A template may indent a text of several lines.
        longest = max(text.splitlines(), key=len).strip() or text
        if longest in self._public_text:
            return False
        hashes = (hashlib.new(name, text.encode(errors="replace")).hexdigest() for name in _HASHES)
        return any(form in self._secret_text for form in {longest, *all_forms(text), *hashes})


def is_secret_object(body: Json) -> bool:
    return ObjectRef.of(body).group_kind == kinds.SECRET


def has_secret_form(text: str) -> bool:
    """Whether a text holds a private key, a token, a URL with a login, or `password=...`."""
    return bool(_SECRET_FORM.search(text) or _assigned_passwords(text))


def split_values(values: Json, paths: Collection[FieldPath]) -> tuple[Json, Json]:
    """Return the values without these paths, and with only these. Helm cannot split a list."""
    plain: Json = {}
    secret: Json = {}
    for key, item in values.items():
        below = [path[1:] for path in paths if path[0] == key]
        if not below:
            plain[key] = item
        elif isinstance(item, dict):
            rest, secret[key] = split_values(item, below)
            plain |= {key: rest} if rest else {}
        else:
            secret[key] = item
    return plain, secret


def names_a_secret(key: str) -> bool:
    return _SECRET_KEY.fullmatch(_folded(key)) is not None


def _is_password(key: str, text: str) -> bool:
    return names_a_secret(key) and not _NO_SECRET.fullmatch(text)


def _assigned_passwords(text: str) -> list[tuple[str, str]]:
    found = _ASSIGNMENT.findall(text)
    return [pair for pair in found if _is_password(*pair) and not pair[1].startswith("//")]


def _folded(key: str) -> str:
    return re.sub(r"[\W_]", "", key[-200:]).lower()


def _leaves(
    value: Any, path: FieldPath = (), key: str = ""
) -> Iterator[tuple[FieldPath, str, str]]:
    """Yield the path, key and text of each scalar. A `value` has the `name` beside it for a key."""
    if isinstance(value, dict):
        for name, item in value.items():
            meant = value.get("name") or value.get("path") or key if name == "value" else name
            yield from _leaves(item, (*path, name), str(meant))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index), key)
    elif isinstance(value, str | int | float) and not isinstance(value, bool) and value != "":
        yield path, key, str(value)
