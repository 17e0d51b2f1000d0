"""The functions of `flotil.hub`, for callers that have no event loop.

Pass a cluster from `flotil.connect` that is not open, because the call opens and closes it.
"""

from flotil import hub
from flotil.blocking import _blocking

approve = _blocking(hub.approve)
find = _blocking(hub.find)
plan_approve = _blocking(hub.plan_approve)
plan_reconcile = _blocking(hub.plan_reconcile)
plan_resume = _blocking(hub.plan_resume)
plan_rollback = _blocking(hub.plan_rollback)
plan_suspend = _blocking(hub.plan_suspend)
reconcile = _blocking(hub.reconcile)
resume = _blocking(hub.resume)
rollback = _blocking(hub.rollback)
suspend = _blocking(hub.suspend)
wait = _blocking(hub.wait)
