"""Find the server and the path of a Git repository, and the page of one of its commits."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from flotil.spec.addresses import GIT_SCP, GIT_URL

_COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


class Repository(NamedTuple):
    scheme: str
    host: str
    port: str
    path: str
    """It has no slash at either end, and no `.git`."""

    @property
    def address(self) -> str:
        """A URL with no login, from which `parse_repository` gives this repository again."""
        return f"{self.scheme}://{self.host}{self.port and ':'}{self.port}/{self.path}"


class Commit(NamedTuple):
    repository: Repository
    sha: str

    @property
    def link(self) -> str:
        """GitHub, GitLab and Gitea all serve this path."""
        found = self.repository
        web = found._replace(scheme="https", port="") if found.scheme == "ssh" else found
        return f"{web.address}/commit/{self.sha}"


class _Source(Protocol):
    @property
    def source(self) -> str: ...
    @property
    def revision(self) -> str: ...


def parse_repository(url: str) -> Repository | None:
    """Return None for a local folder, and for what is not a Git address."""
    if found := re.fullmatch(GIT_URL, url):
        scheme, server, path = found[1], found[3], found[4]
    elif found := re.fullmatch(GIT_SCP, url):
        scheme, server, path = "ssh", found[2], found[3]
    else:
        return None
    host, port = re.findall(r"^(.*?)(?::(\d+))?$", server.lower())[0]
    return Repository(scheme, host, port, path.strip("/").removesuffix(".git"))


def commits_in(sources: Iterable[_Source]) -> list[Commit]:
    """Return the commits of the remote Git sources, whose names begin with their addresses."""
    found = (
        Commit(repository, each.revision)
        for each in sources
        if _COMMIT.fullmatch(each.revision)
        and (repository := parse_repository(each.source.partition(" ")[0]))
    )
    return list(dict.fromkeys(found))
