"""Find the Pods that a workload can be blamed for.

A Pod counts only if the workload controls it and it comes from the present template. In doubt it
is left out: that costs a wait its explanation, whereas a wrong Pod would fail a good rollout.
"""

from flotil.manifests.objects import Json, dig, maps
from flotil.readiness.fields import generation_lags, group_kind, integer, is_terminating
from flotil.readiness.workloads import OBSERVING_KINDS, reports_generation

_JOB = ("batch", "Job")


def pod_selector(workload: Json) -> str | None:
    """The workload's selector as a `labelSelector` query, or None if it has none."""
    key = group_kind(workload)
    if key not in OBSERVING_KINDS and key != _JOB:
        return None
    selector = dig(workload, "spec", "selector")
    labels = selector if key == ("", "ReplicationController") else dig(selector, "matchLabels")
    terms = [f"{name}={value}" for name, value in sorted((labels or {}).items())]
    terms += [_term(expression) for expression in maps(selector, "matchExpressions")]
    return ",".join(terms) or None


def current_pods(workload: Json, pods: list[Json], replica_sets: list[Json]) -> list[Json]:
    """The workload's own Pods of its present template, without those that are being deleted."""
    key = group_kind(workload)
    if key == _JOB:  # Its containers cannot change.
        return _controlled(pods, [workload])
    if key not in OBSERVING_KINDS or not reports_generation(workload) or generation_lags(workload):
        return []
    match key[1]:
        case "Deployment":
            # The revision annotation will not do: while paused, or while Recreate stops the old
            # Pods, the generation is observed but the annotation still names the old ReplicaSet.
            owned = _controlled(replica_sets, [workload])
            return _controlled(pods, [r for r in owned if _template(r) == _template(workload)])
        case "StatefulSet":
            revision = dig(workload, "status", "updateRevision")
            return _labelled(_controlled(pods, [workload]), "controller-revision-hash", revision)
        case "DaemonSet":
            revision = dig(
                workload, "metadata", "annotations", "deprecated.daemonset.template.generation"
            )
            return _labelled(_controlled(pods, [workload]), "pod-template-generation", revision)
        case _:
            # These keep no revisions and leave old Pods running, so after an edit the images are
            # the best evidence. Before one they could only mislead: webhooks rewrite them.
            own = _controlled(pods, [workload])
            if integer(workload, "metadata", "generation") == 1:
                return own
            images = _images(dig(workload, "spec", "template"))
            return [pod for pod in own if images <= _images(pod)]


def _term(expression: Json) -> str:
    key, operator = expression["key"], expression["operator"]
    if operator == "Exists":
        return f"{key}"
    if operator == "DoesNotExist":
        return f"!{key}"
    return f"{key} {operator.lower()} ({','.join(expression['values'])})"


def _controlled(objects: list[Json], owners: list[Json]) -> list[Json]:
    uids = {dig(owner, "metadata", "uid") for owner in owners}
    return [
        obj
        for obj in objects
        if not is_terminating(obj)
        and any(
            ref.get("controller") and ref.get("uid") in uids
            for ref in maps(obj, "metadata", "ownerReferences")
        )
    ]


def _labelled(pods: list[Json], label: str, value: str | None) -> list[Json]:
    return [pod for pod in pods if value and dig(pod, "metadata", "labels", label) == value]


def _template(owner: Json) -> Json:
    """A Pod template as the Deployment controller compares it: without its hash label."""
    template = dig(owner, "spec", "template") or {}
    metadata = template.get("metadata") or {}
    labels = {k: v for k, v in (metadata.get("labels") or {}).items() if k != "pod-template-hash"}
    return {**template, "metadata": {**metadata, "labels": labels}}


def _images(pod: Json) -> set[tuple[str, str]]:
    containers = maps(pod, "spec", "initContainers") + maps(pod, "spec", "containers")
    return {(container["name"], container.get("image", "")) for container in containers}
