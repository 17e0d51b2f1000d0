"""Find the checksums in Pod templates that no later render of a chart can repeat.

A chart that includes its Secret's template for a checksum draws another password to do so at the
install, and finds the real one with `lookup` afterwards. Its first upgrade then restarts the Pods.
An adoption must not, so the live checksum stands in for the rendered one until that changes.
"""

import json
import re
from collections.abc import Iterator

from flotil.manifests import Json, ObjectRef, kinds
from flotil.sources.helm import output
from flotil.sources.helm.cluster_render import ChartResult
from flotil.sources.helm.features import TemplateFeature
from flotil.sources.helm.generated_fields import GeneratedField
from flotil.util.derivation import scalars

_DIGEST = re.compile(r"[0-9a-f]{32,128}")


def find_checksums(result: ChartResult, values: Json) -> Iterator[GeneratedField]:
    """Each key includes the rendered checksum, so that a stored value lapses with it."""
    is_random = any(TemplateFeature.RANDOM in given.features for given, _ in result.renders)
    if not (result.looked_up and is_random):
        return
    given = set(scalars(values))
    for manifest in result.manifests:
        ref = ObjectRef.of(manifest.body)
        if ref.group_kind not in kinds.POD_TEMPLATES or output.is_hook(manifest):
            continue
        place = (*kinds.POD_TEMPLATES[ref.group_kind], "metadata", "annotations")
        annotations = output.value_at(manifest.body, place)
        for name, text in annotations.items() if isinstance(annotations, dict) else ():
            path = (*place, name)
            if is_digest(text) and text not in given and path not in manifest.origin.generated:
                key = f"{'/'.join(filter(None, ref))} {json.dumps(path)} in place of {text}"
                yield GeneratedField(key=key, manifest=manifest, path=path)


def is_digest(value: object) -> bool:
    return isinstance(value, str) and _DIGEST.fullmatch(value) is not None
