"""The administrator's settings, and the controller's timings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from flotil.controller.runtime import sharding
from flotil.engine import check_namespace
from flotil.errors import InputError
from flotil.kube import Timeouts
from flotil.kube.kubeconfig_files import KubeconfigSection
from flotil.lifecycle.clusterdef.model import ClusterDefSettings
from flotil.util.backoff import backoff

_FIRST_RETRY_AFTER_CONFLICT = 0.05


@dataclass(frozen=True, kw_only=True)
class Timing:
    """The controller's intervals and timeouts, in seconds."""

    first_retry: float = 1.0
    last_retry: float = 120.0
    discovery: float = 30.0
    """How often discovery is repeated, to find kinds that were installed since."""
    quiet: float = 60.0
    """How long an object must stay unedited before its repairs are no longer rate-limited."""
    source_wait: float = 20.0
    """How long a repair waits for a source that does not answer, if the manifests are stored."""
    settle: float = 1.0
    """How long a state must last before a notification tells of it."""
    leases: sharding.LeaseTiming = field(default_factory=sharding.LeaseTiming)
    hub: Timeouts = field(default_factory=lambda: Timeouts(outage=10))
    # A thousand members have thousands of watches, so those are renewed rarely. Idle connections
    # are closed early, because they would take as much memory as the watches.
    members: Timeouts = field(default_factory=lambda: Timeouts(outage=10, watch=300, idle=4))

    def retry_delay(self, failures: int, after_conflict: bool = False) -> float:
        """Return the back-off, which starts lower after a conflict, since a new read cures that."""
        first = _FIRST_RETRY_AFTER_CONFLICT if after_conflict else self.first_retry
        return backoff(failures, first, self.last_retry)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `flotil controller`. The defaults allow the least."""

    namespace: str
    """The namespace in which the replicas keep their Leases."""
    listen: str | None = None
    webhook_listen: str | None = None
    dashboard_url: str | None = None
    shared_namespaces: frozenset[str] = frozenset()
    hosts: tuple[str, ...] = ()
    default_service_account: str | None = None
    allow_exec: bool = False
    allow_files: bool = False
    separate_approvers: bool = False
    """Whether only Approvals count, and not the annotation that any editor can set."""
    providers: Mapping[str, KubeconfigSection] = field(default_factory=dict, repr=False)
    workers: int = 16
    definitions: ClusterDefSettings = field(default_factory=ClusterDefSettings)
    resync: float = 300.0
    """The seconds after which a ClusterDef's template is read and applied again."""
    timing: Timing = field(default_factory=Timing)

    def __post_init__(self) -> None:
        for namespace in (self.namespace, *self.shared_namespaces):
            check_namespace(namespace)
        account = self.default_service_account
        if account is not None and not re.fullmatch("[a-z0-9]([-.a-z0-9]*[a-z0-9])?", account):
            raise InputError(f"{account!r} is not the name of a ServiceAccount")
        url = self.dashboard_url
        if url is not None and not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url):
            raise InputError(
                "--dashboard-url is not an http or https URL",
                remedy="Write it like https://flotil.example.com, with no login or query.",
            )
        if not all(re.fullmatch(r"(\*\.)?[-.:\w\[\]]+", host) for host in self.hosts):
            raise InputError(
                "a value of --allow-host is not a host",
                remedy="Give each as HOST, HOST:PORT or *.DOMAIN, with no scheme or path.",
            )
