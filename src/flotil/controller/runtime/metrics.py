"""The Prometheus metrics. Series go with their cluster or Bundle, so churn leaks none."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.registry import Collector

from flotil.controller.runtime.queue import Priority, PriorityQueue

_M = TypeVar("_M", bound=MetricWrapperBase)
_Series: TypeAlias = tuple[MetricWrapperBase, tuple[str, ...]]

# There are few buckets, because each cluster and operation has a set of them.
_BUCKETS = (0.25, 1, 5, 15, 60, 300)


class _Rollout(NamedTuple):
    state: str
    counts: Mapping[str, int]
    held: bool
    stalled: bool


class Metrics(Collector):
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def new(kind: type[_M], name: str, text: str, *labels: str, **options: Any) -> _M:
            return kind(f"flotil_{name}", text, labels, registry=registry, **options)

        by_operation, by_bundle = ("cluster", "operation"), ("namespace", "bundle")
        by_priority = "queue", "priority"
        self._depth = new(Gauge, "queue_depth", "Requests that wait for a worker.", *by_priority)
        self._oldest = new(Gauge, "queue_oldest_seconds", "The longest wait now.", *by_priority)
        self._waits = new(
            Histogram, "queue_wait_seconds", "Waits for a worker.", *by_priority, buckets=_BUCKETS
        )
        self._limit = new(Gauge, "worker_limit", "The workers that the CPU allows.", "queue")
        self._unreachable = new(Gauge, "cluster_unreachable", "1 during an outage.", "cluster")
        self.leader = new(Gauge, "leader", "1 on the replica that leads.")
        self.replicas = new(Gauge, "replicas", "The live replicas that this one sees.")
        self._seconds = new(
            Histogram, "operation_seconds", "Time per operation.", *by_operation, buckets=_BUCKETS
        )
        self._errors = new(Counter, "operation_errors", "Operations that failed.", *by_operation)
        self._repairs = new(Counter, "drift_repairs", "Objects repaired.", "cluster", *by_bundle)
        self._rollbacks = new(Counter, "rollbacks", "Rollbacks begun.", *by_bundle, "trigger")
        self._series: defaultdict[tuple[str, ...], set[_Series]] = defaultdict(set)
        """The series of each subject, which is a cluster or a Bundle."""
        self._rollouts: dict[tuple[str, str], _Rollout] = {}
        self._lease_losses: Callable[[], int] = lambda: 0
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """Build the series of rollouts only for a scrape, since they change far more often."""
        by_bundle = ["namespace", "bundle"]

        def gauge(name: str, text: str, *more: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"flotil_rollout_{name}", text, labels=[*by_bundle, *more])

        state = gauge("state", "1 for a Bundle's state.", "state")
        clusters = gauge("clusters", "Clusters by state.", "state")
        held = gauge("held", "1 while a rollback holds a Bundle.")
        stalled = gauge("stalled", "1 while a Bundle is stalled.")
        for key, rollout in self._rollouts.items():
            state.add_metric([*key, rollout.state], 1)
            held.add_metric(key, rollout.held)
            stalled.add_metric(key, rollout.stalled)
            for name, count in rollout.counts.items():
                clusters.add_metric([*key, name], count)
        yield from (state, clusters, held, stalled)
        text = "Times that this replica's Lease was not renewed in time."
        yield CounterMetricFamily("flotil_lease_losses", text, self._lease_losses())

    def follow_lease_losses(self, count: Callable[[], int]) -> None:
        self._lease_losses = count

    def follow_queue(self, name: str, queue: PriorityQueue) -> None:
        self._limit.labels(name).set_function(lambda: queue.limit.value)
        for priority in Priority:
            labels = name, priority.name.lower()
            self._depth.labels(*labels).set_function(partial(queue.depth, priority))
            self._oldest.labels(*labels).set_function(partial(queue.longest_wait, priority))
            self._waits.labels(*labels)

    def queue_waited(self, name: str, priority: Priority, seconds: float) -> None:
        self._waits.labels(name, priority.name.lower()).observe(seconds)

    def unreachable(self, cluster: str, is_unreachable: bool) -> None:
        """Add or remove the series, which exists only on the replica that has the cluster."""
        if is_unreachable:
            self._unreachable.labels(cluster).set(1)
        else:
            self._unreachable.remove(cluster)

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
        self,
        namespace: str,
        bundle: str,
        state: str,
        counts: Mapping[str, int],
        *,
        held: bool = False,
        stalled: bool = False,
    ) -> None:
        """Replace all the series of this Bundle's rollout."""
        key = namespace, bundle
        if key not in self._rollouts:
            for trigger in ("request", "failure"):  # They start at 0, as the errors do.
                self._of(self._rollbacks, (*key, trigger), ("bundle", *key))
        self._rollouts[key] = _Rollout(state, counts, held, stalled)

    def forget_rollout(self, namespace: str, bundle: str) -> None:
        """Remove the series that would go stale on a replica that no longer leads."""
        self._rollouts.pop((namespace, bundle), None)

    def forget_bundle(self, namespace: str, bundle: str) -> None:
        self.forget_rollout(namespace, bundle)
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
