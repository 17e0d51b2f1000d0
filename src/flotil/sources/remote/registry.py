"""Pull from an OCI registry. Every manifest and layer is checked against its digest."""

import re
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlencode

from flotil.errors import InputError
from flotil.manifests import Json, dig, limits, maps
from flotil.sources.content import printable
from flotil.sources.inputs import UrlSource
from flotil.sources.model import SourceAccess
from flotil.sources.remote import http
from flotil.sources.remote.credentials import SourceCredentials
from flotil.sources.remote.digests import DIGEST, digest_of, verify
from flotil.sources.remote.oci_manifests import Layer, children, parse_object
from flotil.sources.remote.registry_logins import (
    IDENTITY_TOKEN,
    canonical_host,
    login_for,
    with_docker_ca,
)
from flotil.sources.remote.retries import AccessRefusedError
from flotil.spec.addresses import OCI_TAG, OCI_URL

_MAX_PAGES = 100
_MAX_MANIFESTS = 32
_MANIFESTS = (
    "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.v2+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json"
)
_CHECK = "Check the address and the version."


class RegistryClient:
    """Reads one repository. `logins` are files like Docker's config.json, and are tried first."""

    def __init__(
        self,
        url: str,
        access: SourceAccess,
        credentials: SourceCredentials,
        *,
        insecure: bool = False,
        logins: Sequence[Path] = (),
    ) -> None:
        self.name = UrlSource(url).name.rstrip("/")
        if not (address := re.fullmatch(OCI_URL, url)):
            raise InputError(
                f"{self.name}: not a valid address", remedy="Write oci://HOST/REPOSITORY."
            )
        self._host = canonical_host(address[1])
        self._base = f"{'http' if insecure else 'https'}://{self._host}/v2/{address[2]}/"
        self._repository = address[2]
        self._access, self._logins = access, logins
        self._given = with_docker_ca(credentials, address[1], access)
        # The password is held back until the challenge, since it usually goes to a token service.
        self._sent = replace(self._given, username="", password="")

    @property
    def key(self) -> Hashable:
        """It is equal for the same repository and login. It must stay in memory."""
        return self._base, self._given, tuple(self._logins)

    async def tags(self) -> list[str]:
        if (pages := await self._pages("tags/list", "tags")) is None:
            raise AccessRefusedError(f"{self.name}: no such repository", remedy=_CHECK)
        lists = [page["tags"] for page in pages if isinstance(page.get("tags"), list)]
        return [tag for each in lists for tag in each if isinstance(tag, str)]

    async def referrers(self, digest: str) -> list[Json]:
        """List what is attached to a digest. A registry without that API keeps it under a tag."""
        pages = await self._pages(
            f"referrers/{digest}", "referrers", (400, 403, 404, 405, 406, 501)
        )
        pages = pages or [await self.find_manifest(digest.replace(":", "-")[:71])]
        return [each for page in pages for each in maps(page, "manifests")]

    async def manifests(self, reference: str) -> tuple[str, dict[str, bytes]]:
        """Resolve a tag or digest. Return the digest, and its manifest and those that it lists."""
        found: dict[str, bytes] = {}
        wanted = [reference]
        for each in wanted:
            if not (manifest := await self._manifest(each)):
                raise InputError(f"{self.name}: {each} was not found", remedy=_CHECK)
            digest, found[digest] = manifest
            wanted += [
                x for x in children(parse_object(found[digest], self.name)) if x not in wanted
            ]
            if len(wanted) > _MAX_MANIFESTS:
                raise InputError(f"{self.name}: {reference} has over {_MAX_MANIFESTS} manifests")
        return next(iter(found)), found

    async def find_manifest(self, reference: str) -> Json:
        """Return a manifest, or an empty map if there is none."""
        valid = DIGEST.fullmatch(reference) or re.fullmatch(OCI_TAG, reference)
        found = await self._manifest(reference) if valid else None
        return parse_object(found[1], self.name) if found else {}

    async def blob(self, layer: Layer) -> bytes:
        limits.check_size(layer.size, self.name)
        reply = await self._get(f"{self._base}blobs/{layer.digest}", archive=layer.is_archive)
        if reply is None:
            raise InputError(f"{self.name}: a layer is missing", remedy=_CHECK)
        verify(reply.body, layer.digest, self.name)
        return reply.body

    async def _manifest(self, reference: str) -> tuple[str, bytes] | None:
        pinned = DIGEST.fullmatch(reference)
        if not (pinned or re.fullmatch(OCI_TAG, reference)):
            raise InputError(f"{self.name}: {printable(reference)} is not a tag or a digest")
        if not (reply := await self._get(f"{self._base}manifests/{reference}", _MANIFESTS)):
            return None
        if claimed := reference if pinned else reply.headers.get("Docker-Content-Digest"):
            verify(reply.body, claimed, self.name)
        return claimed or digest_of(reply.body), reply.body

    async def _pages(
        self, path: str, noun: str, absent: Collection[int] = (404,)
    ) -> list[Json] | None:
        pages, url = [], self._base + path
        for _ in range(_MAX_PAGES):
            if not (reply := await self._get(url, absent=absent)):
                return None
            pages.append(self._json(reply))
            if not (more := re.search(r'<([^>]*)>; *rel="?next', reply.headers.get("Link", ""))):
                return pages
            url = http.resolve_url(url, more[1], self.name)
            if not http.same_origin(url, self._base):
                raise InputError(f"{self.name}: the list of {noun} goes on at another host")
        raise InputError(f"{self.name}: the list of {noun} has more than {_MAX_PAGES} pages")

    async def _get(
        self, url: str, accept: str = "*/*", absent: Collection[int] = (404,), archive: bool = False
    ) -> http.Response | None:
        async def send() -> http.Response:
            return await http.get(
                url,
                name=self.name,
                access=self._access,
                credentials=self._sent,
                headers={"Accept": accept},
                tolerate=(401, 403, *absent),
                archive=archive,
            )

        reply = await send()
        if reply.status == 401 and http.same_origin(reply.url, self._base):
            self._sent = await self._authenticate(reply.headers.get("WWW-Authenticate", ""))
            reply = await send()
        return None if reply.status in absent else self._require_ok(reply)

    async def _authenticate(self, challenge: str) -> SourceCredentials:
        login = await login_for(
            self._host, self._repository, self._given, self._access, self._logins, self.name
        )
        if not challenge.lower().startswith("bearer ") or login.bearer_token:
            return login
        pairs = re.findall(r'(\w+)=(?:"([^"]*)"|([^,\s]*))', challenge)
        asked = {key.lower(): quoted or bare for key, quoted, bare in pairs}
        realm = asked.get("realm", "")
        if not realm.startswith(("https://", self._base.partition("//")[0])):
            raise InputError(f"{self.name}: the registry's token service is not at an https URL")
        scope = f"repository:{self._repository}:pull"
        query, form = {"service": asked.get("service", ""), "scope": scope}, None
        if login.username == IDENTITY_TOKEN:
            grant = {"grant_type": "refresh_token", "refresh_token": login.password}
            form, login = {**query, **grant, "client_id": "flotil"}, self._given
        else:
            realm += ("&" if "?" in realm else "?") + urlencode(query)
        reply = await http.get(
            realm,
            name=self.name,
            access=self._access,
            credentials=login,
            form=form,
            tolerate=(401, 403),
        )
        granted = self._json(self._require_ok(reply))
        token = dig(granted, "token") or dig(granted, "access_token")
        if not (isinstance(token, str) and token and token.isprintable()):
            raise InputError(f"{self.name}: the registry's token service gave no token")
        return replace(self._given, bearer_token=token)

    def _require_ok(self, reply: http.Response) -> http.Response:
        if reply.status == 200:
            return reply
        login = "`docker login` or the secretRef" if self._access.local else "the secretRef"
        raise AccessRefusedError(
            f"{self.name}: the registry refused access, with HTTP status {reply.status}",
            remedy=f"Check the address, and the login from {login}.",
        )

    def _json(self, reply: http.Response) -> Json:
        return parse_object(reply.body, self.name)
