"""Find the Bundles and Projects that read a repository, and have the leader poll them at once."""

from collections.abc import Collection, Iterable

from flotil.controller.hub import HubContext
from flotil.controller.runtime.client import ObjectMeta
from flotil.sources.remote.hosts import repository_of
from flotil.spec.git import GitSpec
from flotil.spec.sources import SourceSpec


def poll_now(
    hub: HubContext, urls: Iterable[str], refs: Collection[str] = (), namespace: str | None = None
) -> list[ObjectMeta]:
    """Ask for a poll of what follows one of these refs, or any ref, and return those resources.

    `urls` are spellings of one repository, and `refs` are whole, as in refs/heads/main. Only the
    leader polls, and it makes one request for each tenant and login.
    """
    wanted = set(map(repository_of, urls))
    users: list[tuple[ObjectMeta, Iterable[SourceSpec]]] = [
        (each.meta, each.spec.sources) for each in hub.cache.bundles.items.values()
    ]
    for project in hub.projects.items.values():
        users += [(project.meta, [project.spec.source.as_source()])] if project.spec.source else []
    found = [
        meta
        for meta, sources in users
        if namespace in (None, meta.key.namespace)
        and any(follows(source, wanted, refs) for source in sources)
    ]
    for meta in found:
        for notify in hub.on_push:
            notify(meta)
    return found


def follows(source: SourceSpec, repositories: Collection[str], refs: Collection[str]) -> bool:
    """Whether a push to one of these repositories can change what the source gives."""
    urls = [source.url, source.oci and source.oci.url]
    if (git := source.git) and _may_move(git, refs):
        urls.append(git.url)
    if helm := source.helm:
        urls += [helm.repo, f"{helm.repo.rstrip('/')}/{helm.chart}"] if helm.repo else [helm.chart]
    return any(repository_of(url) in repositories for url in urls if url)


def _may_move(git: GitSpec, refs: Collection[str]) -> bool:
    if git.commit or not refs:
        return not git.commit
    start, name = "refs/tags/" if git.tag or git.semver else "refs/heads/", git.branch or git.tag
    if name and "$" not in name:
        return start + name in refs
    # The default branch, a range and a variable may each stand for any name.
    return any(ref.startswith(start) for ref in refs)
