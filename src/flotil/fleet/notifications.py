"""Honour `notify` in a run: read the destinations before any write, and tell them how it ended.

A destination that fails gives a warning, and never changes the run's result.
"""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar, cast

from flotil.engine import Bundle, Cluster, Event, Planned, Result, Warned
from flotil.errors import FlotilError, InputError
from flotil.fleet import run_news
from flotil.fleet.model import FleetResult
from flotil.fleet.notify_secrets import find_destination
from flotil.fleet.registry.base import FleetRegistry
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.registry.member import context_member
from flotil.notify import destination, messages
from flotil.notify.commit_status import GitServer
from flotil.notify.destination import Destination
from flotil.notify.errors import DeliveryError
from flotil.notify.repositories import Commit, commits_in, parse_repository
from flotil.notify.subscriptions import PROJECT, Subscription, merge
from flotil.notify.work_trees import WorkTreeOrigin
from flotil.spec.notify import Notify
from flotil.spec.notify_status import BundleNews, CommitStatus, Message
from flotil.util.backoff import backoff
from flotil.util.tasks import gather

_R = TypeVar("_R")

_ATTEMPTS = 3
_SECONDS = 30.0


@dataclass(frozen=True, kw_only=True)
class RunSubject:
    """The bundles of a run. For a project, `project_file` and its own `notify` are given too."""

    name: str
    bundles: Mapping[str, Bundle]
    notify: Notify = ()
    project_file: Path | None = None
    reports_in: Callable[[Any], Sequence[FleetResult]] = lambda result: [result]
    """Finds each bundle's result in the run's."""


class RunNotifier:
    """Tells of one run of `verb`, which is apply, rollback or destroy."""

    def __init__(self, subject: RunSubject, fleet: Fleet, verb: str) -> None:
        self._subject, self._fleet, self._verb = subject, fleet, verb
        lists = {name: each._spec.notify for name, each in subject.bundles.items()}
        merged = merge(lists, subject.name, subject.notify).values()
        self._subscriptions = [each for each in merged if verb == "apply" or not each.provider]
        self._destinations: dict[Subscription, Destination] = {}
        self._fetched: dict[str, list[Commit]] = {}
        self._origins = {name: WorkTreeOrigin.of(b._sources) for name, b in subject.bundles.items()}
        if subject.project_file:
            self._origins[PROJECT] = WorkTreeOrigin.of_file(subject.project_file)

    async def run(
        self,
        start: Callable[[Callable[[Event], object]], Awaitable[_R]],
        on_event: Callable[[Event], object] | None,
    ) -> _R:
        """Call `start` with a handler of events. Only an apply is refused for a bad destination."""

        def forward(event: Event) -> None:
            if isinstance(event, Planned) and (commits := commits_in(event.plan.sources)):
                known = self._fetched.setdefault(event.plan.bundle, [])
                known += [each for each in commits if each not in known]
            if on_event:
                on_event(event)

        async def finish(result: Any, error: FlotilError | None) -> Any:
            news = self._news(result, error)
            told = await gather(self._tell(each, news, result) for each in self._subscriptions)
            warnings = tuple(dict.fromkeys(filter(None, told)))
            for warning in warnings:
                forward(Warned(cluster=getattr(result, "cluster", ""), message=warning))
            return result and replace(result, warnings=(*result.warnings, *warnings))

        await gather(map(self._prepare, self._subscriptions))
        try:
            result = await start(forward)
        except FlotilError as error:
            if found := await finish(getattr(error, "result", None), error):
                error.result = found  # type: ignore[attr-defined]
            raise
        return cast(_R, await finish(result, None))

    async def _prepare(self, subscription: Subscription) -> None:
        """A cluster that does not answer is left for the run to report."""
        try:
            await self._destination(subscription, check=True)
        except FlotilError as error:
            if self._verb == "apply" and isinstance(error, InputError):
                raise

    async def _destination(self, subscription: Subscription, *, check: bool = False) -> Destination:
        if subscription not in self._destinations:
            bundles = self._subject.bundles
            covered = [bundles[name] for name in subscription.events if name != PROJECT]
            found = await find_destination(subscription, covered, self._fleet)
            if isinstance(found, GitServer):
                names = self._sources_for(subscription)
                specs = (
                    s for name in names if name != PROJECT for s in bundles[name]._spec.sources
                )
                remotes = [parse_repository(each.git.url) for each in specs if each.git]
                origins = [await self._origins[name].repository() for name in names]
                found.check_has_any(filter(None, (*remotes, *origins)))
            elif check:
                await found.check()
            self._destinations[subscription] = found
        return self._destinations[subscription]

    def _sources_for(self, subscription: Subscription) -> list[str]:
        return [PROJECT] if subscription.is_for_project else list(subscription.events)

    def _reports(self, result: Any) -> Sequence[FleetResult]:
        if isinstance(result, Result):
            return [run_news.as_fleet_result(result)]
        return self._subject.reports_in(result) if result else ()

    def _news(self, result: Any, error: FlotilError | None) -> list[BundleNews]:
        if result is None and error:
            name = PROJECT if self._subject.project_file else self._subject.name
            return [BundleNews(bundle=name, event="failure", cause=str(error))]
        return [each for r in self._reports(result) for each in run_news.news_of(r, self._verb)]

    async def _tell(self, subscription: Subscription, news: list[BundleNews], result: Any) -> str:
        """Return a warning if the destination could not be told."""
        try:
            if not (items := await self._items(subscription, news, result)):
                return ""
            async with asyncio.timeout(_SECONDS):
                found = await self._destination(subscription)
                for item in items:
                    await _send(found, item)
        except TimeoutError:
            return f"notify: Secret {subscription.secret}: nothing was sent in {_SECONDS:g}s"
        except FlotilError as error:
            return f"a notification was not sent: {error.message}. {error.remedy}".rstrip()
        return ""

    async def _items(
        self, subscription: Subscription, news: list[BundleNews], result: Any
    ) -> Sequence[Message | CommitStatus]:
        subject, is_all = self._subject, subscription.is_for_project
        if subscription.provider:
            own = [
                each for each in news if is_all or each.bundle in (PROJECT, *subscription.events)
            ]
            reports = [
                r for r in self._reports(result) if is_all or r.bundle in subscription.events
            ]
            state, description = run_news.commit_state(own, reports)
            return [
                CommitStatus(
                    repository=commit.repository.address,
                    commit=commit.sha,
                    state=state,
                    description=description,
                    context=subscription.context,
                )
                for commit in await self._commits(self._sources_for(subscription), strict=True)
            ]
        if not (wanted := subscription.select(news)):
            return []
        names = [PROJECT] if subject.project_file else [subject.name]
        commit = next(iter(await self._commits(names, strict=False)), None)
        message = messages.compose(
            wanted,
            id=str(uuid.uuid4()),
            kind="Project" if subject.project_file else "Bundle",
            name=subject.name,
            commit=commit.sha if commit else "",
            link=commit.link if commit else "",
        )
        return [message]

    async def _commits(self, names: list[str], *, strict: bool) -> list[Commit]:
        """A work tree with changes is not its commit. That is an error if `strict`."""
        found = [each for name in names for each in self._fetched.get(name, ())]
        for name in names if self._verb == "apply" else ():
            commit, is_dirty = await self._origins[name].commit()
            if commit and is_dirty and strict and not found:
                raise InputError(
                    f"notify: commit {commit.sha[:7]} gets no status, as its work tree has changes",
                    remedy="Commit them, or ignore them in .gitignore.",
                )
            found += [commit] if commit and not is_dirty else []
        return list(dict.fromkeys(found))


async def run_bundle(
    verb: Callable[..., Awaitable[_R]], bundle: Bundle, target: Fleet | Cluster, **options: Any
) -> _R:
    """Call a public verb on a fleet or on one cluster, and tell of its result."""
    on_event = options.pop("on_event", None)
    async with contextlib.AsyncExitStack() as stack:
        if isinstance(fleet := target, Cluster):
            member = context_member(fleet.name, fleet._load_target)
            registry = FleetRegistry([member], user_is_given=fleet._user_is_given)
            fleet = await stack.enter_async_context(Fleet(registry))
        subject = RunSubject(name=bundle.name, bundles={bundle.name: bundle})
        return await RunNotifier(subject, fleet, verb.__name__).run(
            lambda emit: verb(bundle, target, on_event=emit, **options), on_event
        )


async def _send(found: Destination, item: Message | CommitStatus) -> None:
    for failures in range(1, _ATTEMPTS):
        try:
            return await destination.send(found, item)
        except DeliveryError as error:
            if not error.retryable or error.retry_after > _SECONDS / 2:
                raise
            await asyncio.sleep(error.retry_after + backoff(failures, 0.5, 2))
    return await destination.send(found, item)
