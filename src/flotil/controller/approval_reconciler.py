"""Report each new Approval in an Event, and delete it once it has served.

It is not kept, since the token for a departed inventory could be asked for again.
"""

import time

from flotil.controller.approvals import APPROVALS, ApprovalResource
from flotil.controller.bundle.resources import BundleResource
from flotil.controller.hub import HubContext
from flotil.controller.project.resources import ProjectResource
from flotil.controller.runtime.informer import ObjectKey
from flotil.kube import delete_record

_KEPT_FOR = 600.0


class ApprovalReconciler:
    def __init__(self, hub: HubContext) -> None:
        self._hub, self._leading = hub, False
        self._unreported: set[ObjectKey] = set()
        self._controller = hub.new_controller(hub.hub_queue, "approval", self._reconcile)
        hub.approvals.on_change.append(self._changed)

    def resync(self) -> None:
        if self._leading != self._hub.sharding.is_leader:
            self._leading = not self._leading
            for key, approval in self._hub.approvals.items.items():
                # One that was given while no replica led has had no Event.
                subject = self._subject_of(approval)
                awaited = {each.token for each in subject.status.awaiting} if subject else ()
                if self._leading and approval.spec and approval.spec.token in awaited:
                    self._unreported.add(key)
                self._controller.enqueue(key)

    def _subject_of(self, approval: ApprovalResource) -> BundleResource | ProjectResource | None:
        """Return a Bundle or a Project. A ClusterDef reports an approval when it uses one."""
        for kind, key in approval.subjects():
            if kind == "Bundle":
                return self._hub.cache.bundles.items.get(key)
            if kind == "Project":
                return self._hub.projects.items.get(key)
        return None

    def _changed(
        self, key: ObjectKey, old: ApprovalResource | None, new: ApprovalResource | None
    ) -> None:
        if new is None:
            self._unreported.discard(key)
        elif old is None and self._leading:
            self._unreported.add(key)
            self._controller.enqueue(key)

    async def _reconcile(self, key: ObjectKey) -> float | None:
        hub = self._hub
        approval = hub.approvals.items.get(key)
        if not (self._leading and approval and approval.spec):
            return None
        [(kind, subject_key)], token = approval.subjects(), approval.spec.token
        client = hub.cache.bundles if kind == "Bundle" else hub.projects
        subject = self._subject_of(approval)
        if subject and key in self._unreported:
            self._unreported.discard(key)
            message = hub.approvals.describe(subject, token)
            await client.record_event(subject.meta, "Approved", message)
        if (left := approval.created + _KEPT_FOR - time.time()) > 0:
            return left
        bundles = hub.cache.by_project.get(subject_key) if kind == "Project" else []
        bundles += [subject] if isinstance(subject, BundleResource) else []
        awaited = {each.token for each in subject.status.awaiting} if subject else set()
        # The history of a cluster that is changed later still has to name the approver.
        if token in awaited or any(token in each.status.approved for each in bundles):
            return _KEPT_FOR
        record = {**key._asdict(), "uid": approval.meta.uid}
        await delete_record(hub.client, APPROVALS, record, even_if_changed=True)
        return None
