"""The admission policies that keep users' names true, and editors from approving.

Kubernetes serves them from 1.30. On 1.29 they are a beta API that is off by default. Without them
the right to approve is still enforced, by RBAC and the controller, but an approver's name
is recorded as unverified.
"""

from flotil.controller.install.crds import GROUP
from flotil.kube import Client, Resource
from flotil.manifests import Json
from flotil.spec.rollback_request import ROLLBACK

USERS_POLICY = "flotil-users"
_APPROVERS_POLICY = "flotil-separate-approvers"
ADMISSION_GROUP = "admissionregistration.k8s.io"
BINDINGS = "validatingadmissionpolicybindings"
_USER = "request.userInfo.username"


async def served_bindings(client: Client) -> Resource | None:
    """Return the resource of the policies' bindings, if the cluster has that API."""
    return (await client.discover()).find(ADMISSION_GROUP, "ValidatingAdmissionPolicyBinding")


def policies(version: str = "v1", *, separate_approvers: bool = False) -> list[Json]:
    users = _policy(version, USERS_POLICY, "approvals bundles projects", _user_rules())
    if not separate_approvers:
        return users
    resources = "bundles clusterdefs projects"
    return users + _policy(version, _APPROVERS_POLICY, resources, _approver_rules())


def _user_rules() -> dict[str, str]:
    clusters, old = (_value(each, "spec", "suspendedClusters", "{}") for each in _BOTH)
    rollback = _annotation("object", ROLLBACK)

    def is_own(record: str) -> str:
        return f"(!has({record}.user) || {record}.user in ['', {_USER}])"

    return {
        "spec.user must be your own name, as `kubectl auth whoami` prints it": (
            f"oldObject != null || {is_own('object.spec')}"
        ),
        "spec.suspension.user must be your own name": (
            f"!has(object.spec.suspension) || {_is_unchanged('spec', 'suspension')} || "
            + is_own("object.spec.suspension")
        ),
        "the user of an entry of spec.suspendedClusters must be your own name": (
            f"{clusters}.all(k, (k in {old} && {old}[k] == {clusters}[k]) || "
            f"{is_own(f'{clusters}[k]')})"
        ),
        # CEL cannot parse JSON. Of two equal keys the last counts, and an escape could hide one.
        f"the annotation {ROLLBACK} must have no user, or your own name as its last key": (
            f"{rollback} == {_annotation('oldObject', ROLLBACK)} || "
            f"""{rollback}.endsWith(',"user":"' + {_USER} + '"}}') || """
            f"""!({rollback}.contains('"user"') || {rollback}.contains('\\\\u'))"""
        ),
    }


def _approver_rules() -> dict[str, str]:
    token, old_token = (_annotation(each, f"{GROUP}/approve") for each in _BOTH)
    ours = f"authorizer.group('{GROUP}')"
    here = "namespace(request.namespace)"
    is_controller = f"{ours}.resource('bundles').subresource('status').{here}.check('patch')"
    return {
        "this hub has separate approvers, so it takes an Approval, as from `flotil approve`": (
            f"{token} in ['', {old_token}]"
        ),
        "only flotil's controller may write spec.project, which holds approvals": (
            f"{_is_unchanged('spec', 'project')} || {is_controller}.allowed()"
        ),
    }


_BOTH = ("object", "oldObject")


def _value(root: str, parent: str, field: str, default: str) -> str:
    """Build the expression for a field, any of whose parents may be absent or null."""
    steps, checks = [root], [f"{root} != null"]
    for step in (*parent.split("."), field):
        steps.append(step)
        checks.append(f"has({'.'.join(steps)}) && {'.'.join(steps)} != null")
    return f"({' && '.join(checks)} ? dyn({'.'.join(steps)}) : dyn({default}))"


def _is_unchanged(parent: str, field: str) -> str:
    return " == ".join(_value(each, parent, field, "null") for each in _BOTH)


def _annotation(root: str, key: str) -> str:
    annotations = _value(root, "metadata", "annotations", "{}")
    return f"('{key}' in {annotations} ? string({annotations}['{key}']) : '')"


def _policy(version: str, name: str, resources: str, rules: dict[str, str]) -> list[Json]:
    match = {
        "apiGroups": [GROUP],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": resources.split(),
    }
    policy = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [match]},
        "validations": [
            {"expression": expression, "message": message, "reason": "Forbidden"}
            for message, expression in rules.items()
        ],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    head = {"apiVersion": f"{ADMISSION_GROUP}/{version}", "metadata": {"name": name}}
    return [
        {**head, "kind": "ValidatingAdmissionPolicy", "spec": policy},
        {**head, "kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    ]
