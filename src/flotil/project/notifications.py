"""Honour `notify` in a run of a project, which gives each destination one message."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from flotil.engine import Cluster, as_tuple
from flotil.fleet.registry.fleet import Fleet
from flotil.notify import hook
from flotil.project.checks import chosen_bundles
from flotil.project.loader import Project
from flotil.project.model import ProjectResult
from flotil.project.target import fleet_for
from flotil.spec.notify import Notify


def own_notify(project: Project) -> Notify:
    """Return the list in the Project file itself."""
    return next(iter(project.declared.values()))._project.value.spec.notify


async def _run(
    verb: Callable[..., Awaitable[ProjectResult]],
    project: Project,
    target: Fleet | Cluster,
    **options: Any,
) -> ProjectResult:
    from flotil.fleet.notifications import RunNotifier, RunSubject

    on_event, only = options.pop("on_event", None), options.pop("only", None)
    only = None if only is None else as_tuple(only)
    async with fleet_for(project, target) as fleet:
        chosen = (project.declared[name].bundle for name in chosen_bundles(project, only))
        subject = RunSubject(
            name=project.name,
            bundles={
                each.name: replace(each, _spec=fleet._spec_for(each._spec)) for each in chosen
            },
            notify=own_notify(project),
            project_file=project.path,
            reports_in=lambda result: (*result.bundles, *result.departed),
        )
        return await RunNotifier(subject, fleet, verb.__name__).run(
            lambda emit: verb(project, target, only=only, on_event=emit, **options), on_event
        )


notifying = hook.through(
    _run, lambda project: own_notify(project) or any(map(hook.has_notify, project.bundles))
)
