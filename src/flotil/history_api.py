"""The verbs `history` and `check` on one cluster."""

from collections.abc import Mapping

from flotil import api
from flotil.engine import (
    Bundle,
    BundleHistory,
    BundleStatus,
    Cluster,
    DiffRequest,
    Options,
    Request,
    StatusCheck,
    check_diff_request,
    read_history,
)
from flotil.errors import ClusterError


async def history(
    bundle: Bundle | str,
    cluster: Cluster,
    *,
    namespace: str | None = None,
    diff: DiffRequest | None = None,
    timeout: float | None = None,
) -> BundleHistory:
    """Read a bundle's past runs, newest first. No source is read, and nothing is written.

    `diff` names two records to compare, or one to compare with what came before it. A record is
    named by its number, revision or commit, or as "latest".
    """
    check_diff_request(diff)
    request = Request(bundle=bundle, namespace=namespace, options=Options(timeout=timeout))
    async with api._open_run(request, cluster) as run, run:
        return await read_history(run, diff)


async def check(
    bundle: Bundle | str,
    cluster: Cluster,
    *,
    vars: Mapping[str, str] | None = None,
    namespace: str | None = None,
    timeout: float | None = None,
) -> StatusCheck[BundleStatus | None]:
    """Read the status, and judge whether all is healthy and nothing has drifted.

    A cluster that cannot be read, or lacks the bundle, fails the check and raises nothing.
    """
    try:
        found = await api.status(bundle, cluster, vars=vars, namespace=namespace, timeout=timeout)
    except ClusterError as error:
        return StatusCheck(status=None, problems=(error.message,))
    problems = tuple(f"{cluster.name}: {problem}" for problem in found.problems())
    return StatusCheck(status=found, problems=problems)
