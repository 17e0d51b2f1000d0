"""Talk to one Kubernetes API server: kubeconfig, credentials, discovery, requests and watches.

aiohttp is slow to import, so it is imported only when the first `Client` is created.
"""

from flotil.kube.access_review import current_user, is_allowed
from flotil.kube.client import Client
from flotil.kube.config import Config, ExecPlugin, OidcProvider
from flotil.kube.discovery import Discovery
from flotil.kube.errors import ApiError, Cause, CredentialError, UnreachableError
from flotil.kube.kubeconfig import context_names, load_config
from flotil.kube.lock import ObservedLock, RecordLock, lock_holder, read_when_unlocked
from flotil.kube.record_store import (
    LOCK_ANNOTATION,
    ContendedError,
    RecordLayout,
    RecordStore,
    StoredRecord,
    decode_payload,
)
from flotil.kube.records import delete_record
from flotil.kube.reflector import Reflector, name_selector
from flotil.kube.resource import CONFIG_MAPS, NAMESPACES, SECRETS, Resource
from flotil.kube.retry import (
    CONFLICT_ATTEMPTS,
    Timeouts,
    is_conflict,
    is_stale_write,
    retry_on_conflict,
)
from flotil.kube.watch import Listing, WatchEvent

__all__ = [
    "CONFIG_MAPS",
    "CONFLICT_ATTEMPTS",
    "LOCK_ANNOTATION",
    "NAMESPACES",
    "SECRETS",
    "ApiError",
    "Cause",
    "Client",
    "Config",
    "ContendedError",
    "CredentialError",
    "Discovery",
    "ExecPlugin",
    "Listing",
    "ObservedLock",
    "OidcProvider",
    "RecordLayout",
    "RecordLock",
    "RecordStore",
    "Reflector",
    "Resource",
    "StoredRecord",
    "Timeouts",
    "UnreachableError",
    "WatchEvent",
    "context_names",
    "current_user",
    "decode_payload",
    "delete_record",
    "is_allowed",
    "is_conflict",
    "is_stale_write",
    "load_config",
    "lock_holder",
    "name_selector",
    "read_when_unlocked",
    "retry_on_conflict",
]
