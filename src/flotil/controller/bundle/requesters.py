"""Find the resources whose annotations can ask for a Bundle's rollback, or end its hold."""

from flotil.controller.bundle.resources import BundleResource, project_keys
from flotil.controller.hub import HubContext
from flotil.controller.runtime.client import ObjectMeta


def requesters_of(hub: HubContext, bundle: BundleResource) -> list[ObjectMeta]:
    """Return the metadata of the Bundle, and of the Project that made it."""
    projects = filter(None, map(hub.projects.items.get, project_keys(bundle)))
    return [bundle.meta, *(each.meta for each in projects if each.meta.uid in bundle.owners)]
