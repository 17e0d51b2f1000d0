"""The Prometheus metrics. Series go with their cluster or Bundle, so churn leaks none."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics import MetricWrapperBase

_M = TypeVar("_M", bound=MetricWrapperBase)
_Series: TypeAlias = tuple[MetricWrapperBase, tuple[str, ...]]

# There are few buckets, because each cluster and operation has a set of them.
_BUCKETS = (0.25, 1, 5, 15, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def new(kind: type[_M], name: str, text: str, *labels: str, **options: Any) -> _M:
            return kind(f"flotil_{name}", text, labels, registry=registry, **options)

        by_operation, by_bundle = ("cluster", "operation"), ("namespace", "bundle")
        self.queue_depth = new(Gauge, "queue_depth", "Requests that wait for a worker.")
        self.leader = new(Gauge, "leader", "1 on the replica that leads.")
        self.replicas = new(Gauge, "replicas", "The live replicas that this one sees.")
        self._seconds = new(
            Histogram, "operation_seconds", "Time per operation.", *by_operation, buckets=_BUCKETS
        )
        self._errors = new(Counter, "operation_errors", "Operations that failed.", *by_operation)
        self._repairs = new(Counter, "drift_repairs", "Objects repaired.", "cluster", *by_bundle)
        self._state = new(Gauge, "rollout_state", "1 for a Bundle's state.", *by_bundle, "state")
        self._counts = new(Gauge, "rollout_clusters", "Clusters by state.", *by_bundle, "state")
        self._held = new(Gauge, "rollout_held", "1 while a rollback holds a Bundle.", *by_bundle)
        self._rollbacks = new(Counter, "rollbacks", "Rollbacks begun.", *by_bundle, "trigger")
        self._series: defaultdict[tuple[str, ...], set[_Series]] = defaultdict(set)
        """The series of each subject, which is a cluster, a Bundle or a Bundle's rollout."""

    def operation(self, cluster: str, operation: str, seconds: float, failed: bool) -> None:
        labels, subject = (cluster, operation), ("cluster", cluster)
        self._of(self._seconds, labels, subject).observe(seconds)
        # The series starts at 0, because rate() misses the step from no series to 1.
        self._of(self._errors, labels, subject).inc(failed)

    def drift_repaired(self, cluster: str, namespace: str, bundle: str, objects: int) -> None:
        subjects = ("cluster", cluster), ("bundle", namespace, bundle)
        self._of(self._repairs, (cluster, namespace, bundle), *subjects).inc(objects)

    def rollback(self, namespace: str, bundle: str, trigger: str) -> None:
        """Count a rollback, whose trigger is `request` or `failure`."""
        self._of(self._rollbacks, (namespace, bundle, trigger), ("bundle", namespace, bundle)).inc()

    def rollout(
        self, namespace: str, bundle: str, state: str, counts: Mapping[str, int], *, held: bool
    ) -> None:
        """Replace all the series of this Bundle's rollout."""
        subject = ("rollout", namespace, bundle)
        self._forget(subject)
        self._of(self._state, (namespace, bundle, state), subject).set(1)
        self._of(self._held, (namespace, bundle), subject).set(held)
        for trigger in ("request", "failure"):  # They start at 0, as the errors do.
            self._of(self._rollbacks, (namespace, bundle, trigger), ("bundle", namespace, bundle))
        for name, count in counts.items():
            self._of(self._counts, (namespace, bundle, name), subject).set(count)

    def forget_rollout(self, namespace: str, bundle: str) -> None:
        """Remove the series that would go stale on a replica that no longer leads."""
        self._forget(("rollout", namespace, bundle))

    def forget_bundle(self, namespace: str, bundle: str) -> None:
        self._forget(("rollout", namespace, bundle))
        self._forget(("bundle", namespace, bundle))

    def forget_cluster(self, cluster: str) -> None:
        self._forget(("cluster", cluster))

    def _of(self, metric: _M, labels: tuple[str, ...], *subjects: tuple[str, ...]) -> _M:
        for subject in subjects:
            self._series[subject].add((metric, labels))
        return metric.labels(*labels)

    def _forget(self, subject: tuple[str, ...]) -> None:
        for metric, labels in self._series.pop(subject, ()):
            with contextlib.suppress(KeyError):  # It was removed with its other subject.
                metric.remove(*labels)
