"""Set the status of a commit on GitHub, GitLab or Gitea.

The Secret names the server, so a source cannot lead its token anywhere else.
"""

from collections.abc import Iterable
from urllib.parse import quote, unquote

import msgspec

from flotil.errors import InputError
from flotil.notify.errors import RejectedError
from flotil.notify.http import Endpoint
from flotil.notify.messages import shorten
from flotil.notify.repositories import Repository, parse_repository
from flotil.sources.model import SourceAccess
from flotil.sources.remote.credentials import SourceCredentials
from flotil.spec.notify import Provider
from flotil.spec.notify_status import CommitState, CommitStatus

_STATES: dict[Provider, dict[CommitState, str]] = {
    "github": {"superseded": "error"},
    "gitlab": {"pending": "running", "failure": "failed", "superseded": "canceled"},
    "gitea": {"superseded": "warning"},
}
_API_PATHS = {"github": "api/v3", "gitlab": "api/v4", "gitea": "api/v1"}
MAX_DESCRIPTION = 140  # GitHub refuses more.
# GitLab refuses the state that a status has already, which a repeated request asks for.
_ALREADY_SET = b"Cannot transition status"


class GitServer:
    def __init__(
        self,
        provider: Provider,
        url: str,
        name: str,
        access: SourceAccess,
        credentials: SourceCredentials,
    ) -> None:
        server = parse_repository(f"{url}/")
        if server is None or server.scheme == "ssh" or "@" in url:
            raise InputError(
                f"{name}: url is not the address of a Git server",
                remedy="Write it like https://git.example.com, with no login.",
            )
        self._provider, self._server, self._name = provider, server, name
        api = f"{server.address.rstrip('/')}/{_API_PATHS[provider]}"
        if provider == "github" and f".{server.host}".endswith((".github.com", ".ghe.com")):
            api = f"https://api.{server.host.removeprefix('api.').removeprefix('www.')}"
        self._api = Endpoint(api, name, access, credentials)

    def check_has_any(self, repositories: Iterable[Repository]) -> None:
        if not any(map(self.path_of, repositories)):
            raise InputError(
                f"{self._name}: no Git repository that is rolled out is on the server at its url",
                remedy="Give the server's address, without a repository's path, or remove "
                "commitStatus.",
            )

    def path_of(self, repository: Repository | None) -> str:
        """Return the repository's path in the API, or "" if it is on another server."""
        if repository is None:
            return ""
        server, path = self._server, unquote(repository.path)
        if repository.scheme == "ssh":  # Such as ssh.github.com, on any port.
            if not f".{repository.host}".endswith(f".{server.host}"):
                return ""
        elif _origin(repository) != _origin(server):
            return ""
        elif server.path:
            prefix = f"{unquote(server.path)}/"
            path = path.removeprefix(prefix) if path.startswith(prefix) else ""
        parts = path.split("/")
        fits = len(parts) == 2 or (len(parts) > 2 and self._provider == "gitlab")
        return path if fits and {"", ".", ".."}.isdisjoint(parts) else ""

    async def set(self, status: CommitStatus) -> None:
        """Do nothing for a repository on another server."""
        if not (path := self.path_of(parse_repository(status.repository))):
            return
        if not status.commit.isalnum():
            raise RejectedError(f"{self._name}: the commit is not a hash")
        is_gitlab = self._provider == "gitlab"
        body = {
            "state": _STATES[self._provider].get(status.state, status.state),
            "name" if is_gitlab else "context": status.context,
            # GitHub also refuses characters that take four bytes.
            "description": shorten(_basic_plane(status.description), MAX_DESCRIPTION),
            **({"target_url": status.link} if status.link else {}),
        }
        where = f"projects/{quote(path, safe='')}" if is_gitlab else f"repos/{quote(path)}"
        await self._api.post(
            msgspec.json.encode(body),
            {"Content-Type": "application/json", "Accept": "application/json"},
            path=f"/{where}/statuses/{status.commit}",
            unless=_ALREADY_SET if is_gitlab else b"",
        )


def _origin(repository: Repository) -> tuple[str, str]:
    return repository.host, repository.port or ("443" if repository.scheme == "https" else "80")


def _basic_plane(text: str) -> str:
    return "".join(each if each <= "\uffff" else "?" for each in text)
