"""The verbs `history` and `check` on a project."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from flotil.engine import Cluster, DiffRequest, Options, as_tuple, check_diff_request
from flotil.errors import InputError, Suggestion
from flotil.fleet.history_api import FleetHistory, read_histories
from flotil.fleet.hub_state import read_hub_states
from flotil.fleet.registry.fleet import Fleet
from flotil.fleet.request import FleetRequest
from flotil.fleet.status_check import FleetCheck, find_problems
from flotil.project import api
from flotil.project.loader import Project
from flotil.project.model import ProjectReport, ProjectStatus
from flotil.project.preparation import place_bundles
from flotil.project.run import not_selected
from flotil.util.tasks import gather


@dataclass(frozen=True, kw_only=True)
class ProjectHistory(ProjectReport[FleetHistory]):
    """Each bundle's past runs on each cluster that it selects."""


async def history(
    project: Project,
    target: Fleet | Cluster,
    *,
    only: Iterable[str] | None = None,
    diff: DiffRequest | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> ProjectHistory:
    """Read each bundle's past runs. For several bundles, `diff` can only be "latest"."""
    check_diff_request(diff)
    options = Options(timeout=timeout)
    request = FleetRequest(bundle=project.name, options=options, max_parallel=max_parallel)
    async with api._open(project, target, only, request) as session:
        if diff not in (None, "latest") and len(session.chosen) > 1:
            raise InputError(
                "each bundle has its own records, so a diff of named records is for one bundle",
                remedy=Suggestion("Choose it with --only, or use --diff latest."),
            )
        placements = place_bundles(session, staged=False)

        async def read(name: str) -> FleetHistory:
            if (placement := placements.get(name)) is None:
                return not_selected(FleetHistory, name)
            dispatcher = session.dispatcher(session.runner(name), fleet=placement.fleet)
            return await read_histories(dispatcher, placement.selection.selected, diff)

        bundles = await gather(map(read, session.chosen))
    return ProjectHistory(project=project.name, bundles=tuple(bundles))


async def check(
    project: Project,
    target: Fleet | Cluster,
    *,
    only: Iterable[str] | None = None,
    vars: Mapping[str, str] | None = None,
    max_parallel: int | None = None,
    timeout: float | None = None,
) -> FleetCheck[ProjectStatus]:
    """Read the status, and judge whether every bundle is healthy and nothing has drifted."""
    only = None if only is None else as_tuple(only)
    found = await api.status(
        project, target, only=only, vars=vars, max_parallel=max_parallel, timeout=timeout
    )
    every = *found.bundles, *found.departed
    names, whole = {each.bundle for each in every}, project.name if only is None else ""
    hub = await read_hub_states(target, names, whole) if isinstance(target, Fleet) else ()
    problems = find_problems(every, hub, has_manifests=True)
    return FleetCheck(status=found, hub=hub, problems=problems)
