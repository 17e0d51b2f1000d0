"""Ask the API server who the current account is and what it may do, as `kubectl auth` does."""

from flotil.kube.client import Client
from flotil.kube.errors import ApiError
from flotil.kube.resource import Resource
from flotil.manifests import dig

_REVIEWS = Resource(
    "authorization.k8s.io", "v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews", False
)
_WHO_AM_I = Resource(
    "authentication.k8s.io", "v1", "SelfSubjectReview", "selfsubjectreviews", False
)


async def is_allowed(client: Client, verb: str, group: str, resource: str, namespace: str) -> bool:
    """`resource` is a plural name, perhaps with a subresource after a slash."""
    plural, _, subresource = resource.partition("/")
    asked = {"namespace": namespace, "group": group, "resource": plural, "verb": verb}
    body = {"spec": {"resourceAttributes": asked | {"subresource": subresource}}}
    return bool((await client.create(_REVIEWS, "", body))["status"]["allowed"])


async def current_user(client: Client) -> str:
    """Return the account's user name, or "" if the server does not tell, as before 1.28."""
    identity = client.identity
    async with identity.asking:
        if identity.user is None:
            try:
                reply = await client.request("POST", _WHO_AM_I.path(""), body={})
            except ApiError as error:
                if error.status not in (403, 404):
                    raise
                reply = {}
            identity.user = str(dig(reply, "status", "userInfo", "username") or "")[:256]
    return identity.user
