"""Wait for a Bundle's `readinessChecks`. No message shows a Secret's live or expected value."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

from flotil.engine.context import RunContext
from flotil.engine.model.errors import CheckError
from flotil.engine.wait.conditions import Lookup, WaitCondition, await_conditions
from flotil.engine.wait.selection import NOT_READ_YET, ObjectQuery
from flotil.errors import ClusterError, InputError
from flotil.manifests import Json, ObjectRef, dig
from flotil.manifests.paths import locate
from flotil.readiness import Health, Verdict
from flotil.readiness.cel import LIMITS, assess_with_cel, check_expression
from flotil.readiness.requirements import unmet_reason
from flotil.readiness.verdict import current, in_progress
from flotil.spec.bundle import ReadinessCheck
from flotil.util import workers

T = TypeVar("T")

_MANY = 100
_SIMPLIFY = "Write a rule that builds no large strings, lists or maps."
_Verdicts: TypeAlias = dict[ObjectRef, tuple[Json, Verdict]]


async def prepare_checks(run: RunContext, checks: Sequence[ReadinessCheck]) -> None:
    """Raise InputError for invalid CEL, so that a run can stop before its first write."""
    for check in checks:
        for rule, expression in _cel_rules(check).items():
            if expression is not None and not check.disabled:
                where = f"{_title(check)}: cel.{rule}"
                verify = partial(check_expression, expression, where, secret=_is_secret(check))
                try:
                    await _in_worker(run, verify)
                except workers.LimitError as error:
                    message = f"{where}: compiling it {error.message}"
                    raise InputError(message, remedy=_SIMPLIFY, retryable=error.retryable) from None


async def _in_worker(run: RunContext, function: Callable[[], T]) -> T:
    return await workers.call(function, LIMITS, str(run.request.driver.record.get("namespace", "")))


async def await_checks(run: RunContext, checks: Sequence[ReadinessCheck]) -> None:
    """Return when all checks hold at once. Raises CheckError if waiting cannot help."""
    conditions = [
        WaitCondition(_title(check), check.target_name, partial(_why_unmet, run, check, {}))
        for check in checks
        if not check.disabled
    ]
    await await_conditions(run, conditions, CheckError)


async def _why_unmet(
    run: RunContext, check: ReadinessCheck, verdicts: _Verdicts, lookup: Lookup
) -> str | None:
    """`verdicts` has each object's last one, which holds until the watch replaces the object."""
    query = partial(
        ObjectQuery,
        context=check.target_name,
        api_version=check.api_version,
        kind=check.kind,
        namespace="" if check.all_namespaces else check.namespace or run.bundle_id.namespace,
    )
    results = [lookup(query(name=name)) for name in check.names or ()]
    if check.label_selector:
        results.append(lookup(query(labels=check.label_selector)))
    objects = {ref: obj for result in results for ref, obj in result.objects.items()}
    reasons = [result.absence for result in results if not result.objects]
    if len(objects) > _MANY:
        await asyncio.sleep(0)  # Many such checks would otherwise block the event loop.
    for ref in verdicts.keys() - objects.keys():
        del verdicts[ref]
    for ref in sorted(objects):
        if ref not in verdicts or verdicts[ref][0] is not objects[ref]:
            try:
                verdicts[ref] = objects[ref], await _evaluate(run, check, objects[ref])
            except workers.LimitError as error:
                raise ClusterError(f"{ref}: a rule {error.message}", remedy=_SIMPLIFY) from None
        verdict = verdicts[ref][1]
        if verdict.health is Health.FAILED:
            raise ClusterError(f"{ref} failed: {verdict.message}")
        if verdict.health is not Health.CURRENT:
            reasons.append(f"{ref}: {verdict.message}")
    return min(reasons, key=lambda reason: reason == NOT_READ_YET, default=None)


async def _evaluate(run: RunContext, check: ReadinessCheck, obj: Json) -> Verdict:
    if dig(obj, "metadata", "deletionTimestamp"):
        return Verdict(Health.TERMINATING, "Terminating", "it is being deleted")
    secret = _is_secret(check)
    assess = partial(assess_with_cel, obj, _cel_rules(check), secret=secret)
    verdict = await _in_worker(run, assess) if check.cel else current()
    if verdict.health is Health.CURRENT:
        for each in check.requirements:
            found = [value for _, value in locate(obj, each.json_path)]
            if why := unmet_reason(
                each.json_path, each.operator, each.values, found, secret=secret
            ):
                return in_progress("Requirement", why)
    return verdict


def _cel_rules(check: ReadinessCheck) -> dict[str, str | None]:
    if (cel := check.cel) is None:
        return {}
    return {"inProgress": cel.in_progress, "failed": cel.failed, "current": cel.current}


def _title(check: ReadinessCheck) -> str:
    return f"readiness check {check.name!r}"


def _is_secret(check: ReadinessCheck) -> bool:
    # Misspellings count too, because expressions are validated before the kind is.
    return check.kind.lower() in ("secret", "secrets")
