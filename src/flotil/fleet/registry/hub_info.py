"""The settings of a hub's controller that a client needs, to see the hub as the controller does.

The controller publishes them in a ConfigMap of `kube-public`, as kubeadm does its `cluster-info`.
"""

from dataclasses import dataclass

from flotil.kube import CONFIG_MAPS, ApiError, Client

HUB_INFO_NAMESPACE = "kube-public"
HUB_INFO_NAME = "flotil-hub"


@dataclass(frozen=True, kw_only=True)
class HubInfo:
    """The defaults are those of a controller that was given no flags."""

    shared_namespaces: frozenset[str] = frozenset()
    default_service_account: str | None = None
    controller_namespace: str | None = None
    """Where its Leases are, if it has said so."""

    def as_data(self) -> dict[str, str]:
        """Return the ConfigMap's `data`."""
        return {
            "sharedNamespaces": ",".join(sorted(self.shared_namespaces)),
            "defaultServiceAccount": self.default_service_account or "",
            "controllerNamespace": self.controller_namespace or "",
        }


async def read_hub_info(client: Client) -> HubInfo:
    """Read the settings. If the ConfigMap is absent or forbidden, no namespace counts as shared."""
    try:
        found = await client.get(CONFIG_MAPS, HUB_INFO_NAMESPACE, HUB_INFO_NAME)
    except ApiError as error:
        if error.status != 403:
            raise
        found = None
    data = (found or {}).get("data") or {}
    names = data.get("sharedNamespaces", "").split(",")
    return HubInfo(
        shared_namespaces=frozenset(filter(None, names)),
        default_service_account=data.get("defaultServiceAccount") or None,
        controller_namespace=data.get("controllerNamespace") or None,
    )
