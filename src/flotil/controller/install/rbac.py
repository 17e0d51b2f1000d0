"""The controller's ServiceAccount with its rights on the hub, and the roles for the hub's users.

The account can write only flotil's own kinds, Events, its Leases, and one Secret and one ConfigMap
of its own. But it can read every Secret and impersonate any ServiceAccount, so it must be guarded
like an administrator's.
"""

from flotil.controller.install.admission import ADMISSION_GROUP, BINDINGS, USERS_POLICY
from flotil.controller.install.crds import APPROVAL, BUNDLE, BUNDLE_TARGET, CRDS, GROUP, KINDS
from flotil.fleet.registry.hub_info import HUB_INFO_NAME, HUB_INFO_NAMESPACE
from flotil.fleet.registry.kinds import REGISTRATION_KINDS as REGISTRATIONS
from flotil.manifests import Json

ACCOUNT = "flotil-controller"
DIGEST_KEY = "flotil-digest-key"
"""The Secret in the controller's namespace that holds the HMAC key for digests in a status."""
DASHBOARD = "flotil-ui"
MEMBER_DATA = "bundletargets/objects"
"""No server has this subresource. The right to get it lets the dashboard show members' objects."""
REGISTRAR = "flotil-registrar"
"""The account that writes to Argo CD's namespace. It is only impersonated, and need not exist."""
CLUSTER_API_GROUPS = tuple(
    f"{part}cluster.x-k8s.io" for part in ("", "bootstrap.", "controlplane.", "infrastructure.")
)

_RBAC = "rbac.authorization.k8s.io"
_READ = "get list watch"


def access(namespace: str, *, separate_approvers: bool = False) -> list[Json]:
    """Build the controller's account with its rights, and the roles for the hub's users."""
    meta = {"name": ACCOUNT, "namespace": namespace}
    account = {"kind": "ServiceAccount", **meta}
    leases = _rule("coordination.k8s.io", "leases", f"{_READ} create update patch delete")
    key = _rule("", "secrets", "create patch", DIGEST_KEY)
    write_info = _rule("", "configmaps", "create patch", HUB_INFO_NAME)
    read_info = _rule("", "configmaps", "get", HUB_INFO_NAME)
    everyone = {"apiGroup": _RBAC, "kind": "Group", "name": "system:authenticated"}
    return [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": meta},
        *_grant(ACCOUNT, None, account, *_controller_rules()),
        *_grant(ACCOUNT, namespace, account, leases, key),
        *_grant(ACCOUNT, HUB_INFO_NAMESPACE, account, write_info),
        *_user_roles(separate_approvers),
        # Every authenticated user may read which namespaces are shared, because the CLI needs to.
        *_grant(HUB_INFO_NAME, HUB_INFO_NAMESPACE, everyone, read_info),
    ]


def registrar(namespace: str) -> list[Json]:
    """Grant the rights to register ClusterDefs with Argo CD. ConfigMaps hold the inventories."""
    account = {"kind": "ServiceAccount", "name": REGISTRAR, "namespace": namespace}
    verbs = f"{_READ} create update patch delete"
    rules = _rule("", "configmaps secrets", verbs), _rule("argoproj.io", "applications", verbs)
    projects = _rule("argoproj.io", "appprojects", "get")  # A pivot copies its AppProject.
    return _grant(REGISTRAR, namespace, account, *rules, projects)


def dashboard_access(namespace: str) -> list[Json]:
    """Build the dashboard's account, which writes nothing. People act with their own tokens."""
    meta = {"name": DASHBOARD, "namespace": namespace}
    rules = (
        _rule(GROUP, " ".join(k.resource.plural for k in KINDS if k is not APPROVAL), _READ),
        # These hold the credentials of clusters, and the journals of moves and pivots.
        _rule("", "configmaps secrets", "get list"),
        *(_rule(k.group, f"{k.kind.lower()}s", "list") for k in REGISTRATIONS if k.group),
        _rule("", "namespaces", "get", "kube-system"),
        _rule("coordination.k8s.io", "leases", "list"),
        # The hub itself is read as a member only as a tenant's ServiceAccount.
        _rule("", "serviceaccounts", "impersonate"),
    )
    return [
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": meta},
        *_grant(DASHBOARD, None, {"kind": "ServiceAccount", **meta}, *rules),
    ]


def _controller_rules() -> list[Json]:
    rules = []
    definitions = [f"{kind.resource.plural}.{GROUP}" for kind in KINDS]
    for kind in KINDS:
        plural = kind.resource.plural
        if kind is APPROVAL:
            rules.append(_rule(GROUP, plural, f"{_READ} delete"))
            continue
        writes = "create patch delete" if kind in (BUNDLE, BUNDLE_TARGET) else "patch"
        rules += [
            _rule(GROUP, plural, f"{_READ} {writes}"),
            _rule(GROUP, f"{plural}/status", "patch"),
        ]
    return [
        *rules,
        # These hold sources and the credentials of clusters.
        _rule("", "configmaps secrets", _READ),
        *(_rule(k.group, f"{k.kind.lower()}s", "list watch") for k in REGISTRATIONS if k.group),
        # A ClusterDef's cluster is watched, whichever kinds its providers bring.
        *(_rule(group, "*", "list watch") for group in CLUSTER_API_GROUPS),
        _rule("", "events", "create"),
        # The UID of kube-system tells one hub from another. Whether a resource's namespace or CRD
        # is being deleted tells an uninstall from a request to destroy.
        _rule("", "namespaces", "get"),
        _rule(CRDS.group, CRDS.plural, "get", *definitions),
        # A user's name in a request counts only if this policy has checked it.
        _rule(ADMISSION_GROUP, BINDINGS, "get", USERS_POLICY),
        # The controller applies to the hub itself only as a tenant's ServiceAccount.
        _rule("", "serviceaccounts", "impersonate"),
    ]


def _user_roles(separate_approvers: bool) -> list[Json]:
    def role(name: str, joins: tuple[str, ...], *rules: Json) -> Json:
        labels = {f"{_RBAC}/aggregate-to-{each}": "true" for each in joins}
        return _object("ClusterRole", {"name": name, "labels": labels}, rules=list(rules))

    read = _rule(GROUP, " ".join(kind.resource.plural for kind in KINDS), _READ)
    theirs = " ".join(kind.resource.plural for kind in KINDS if kind.written_by_users)
    write = _rule(GROUP, theirs, "create update patch delete deletecollection")
    approve = _rule(GROUP, APPROVAL.resource.plural, "create")
    inspect = _rule(GROUP, MEMBER_DATA, "get")
    edit = read, write, inspect, *[approve] * (not separate_approvers)
    return [
        role("flotil-view", ("view",), read),
        role("flotil-inspect", ("admin",), read, inspect),
        role("flotil-edit", ("edit", "admin"), *edit),
        role("flotil-approve", ("admin",), read, approve),
    ]


def _grant(name: str, namespace: str | None, subject: Json, *rules: Json) -> list[Json]:
    """Build a Role and its binding, or a ClusterRole and its binding if there is no namespace."""
    kind = "ClusterRole" if namespace is None else "Role"
    meta = {"name": name} if namespace is None else {"name": name, "namespace": namespace}
    role = {"apiGroup": _RBAC, "kind": kind, "name": name}
    binding = _object(f"{kind}Binding", meta, roleRef=role, subjects=[subject])
    return [_object(kind, meta, rules=list(rules)), binding]


def _rule(group: str, resources: str, verbs: str, *names: str) -> Json:
    rule = {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}
    return {**rule, "resourceNames": list(names)} if names else rule


def _object(kind: str, meta: Json, **fields: object) -> Json:
    return {"apiVersion": f"{_RBAC}/v1", "kind": kind, "metadata": meta, **fields}
