"""The types and checks of what a Bundle adds to a kustomization, or does to a chart's output.

The fields are spelt as in a kustomization, and Kustomize itself carries them out.
"""

from typing import Annotated, Any, Literal

from flotil.manifests.parsed_document import FieldPath
from flotil.spec.base import Spec, Text, at_least, doc, not_empty
from flotil.spec.errors import FieldError
from flotil.spec.source_fields import check_source_path


class PatchTarget(Spec, frozen=True, kw_only=True):
    """Selects objects as Kustomize does. All but the selectors are regular expressions."""

    group: Annotated[str | None, doc("Matches the API group.")] = None
    version: Annotated[Text | None, doc("Matches the API version.")] = None
    kind: Annotated[Text | None, doc("Matches the kind.")] = None
    name: Annotated[Text | None, doc("Matches the name.")] = None
    namespace: Annotated[Text | None, doc("Matches the namespace that is written.")] = None
    label_selector: Annotated[Text | None, doc("Selects by label.")] = None
    annotation_selector: Annotated[Text | None, doc("Selects by annotation.")] = None


class PatchOptions(Spec, frozen=True, kw_only=True):
    """Says what a patch may change."""

    allow_name_change: Annotated[bool, doc("Lets it rename the object.")] = False
    allow_kind_change: Annotated[bool, doc("Lets it change the object's kind.")] = False


class KustomizePatch(Spec, frozen=True, kw_only=True):
    """Patches objects with a strategic merge patch or a JSON patch."""

    patch: Annotated[Any, doc("Gives the patch, as a map, a list, or YAML text.")]
    target: Annotated[
        PatchTarget | None, doc("Selects the objects. The default is the one that the patch names.")
    ] = None
    options: Annotated[PatchOptions | None, doc("Says what the patch may change.")] = None


class KustomizeImage(Spec, frozen=True, kw_only=True):
    """Changes the containers that use an image."""

    name: Annotated[Text, doc("Names the image, without a tag.")]
    new_name: Annotated[Text | None, doc("Replaces its name.")] = None
    new_tag: Annotated[Text | None, doc("Replaces its tag.")] = None
    digest: Annotated[Text | None, doc("Pins it to this digest.")] = None


class KustomizeReplicas(Spec, frozen=True, kw_only=True):
    """Sets the replica count of a workload."""

    name: Annotated[Text, doc("Names the workload.")]
    count: Annotated[int, at_least(0), doc("Gives the count.")]


class KustomizeLabels(Spec, frozen=True, kw_only=True):
    """Adds labels to every object."""

    pairs: Annotated[dict[str, str], not_empty("Add a label."), doc("Gives the labels.")]
    include_selectors: Annotated[bool, doc("Adds them to selectors and templates too.")] = False
    include_templates: Annotated[bool, doc("Adds them to Pod templates too.")] = False


class KustomizeEdits(Spec, frozen=True, kw_only=True):
    """The fields of a kustomization that change objects, and need no file."""

    namespace: Annotated[Text | None, doc("Moves every object to this namespace.")] = None
    name_prefix: Annotated[Text | None, doc("Starts every name with this.")] = None
    name_suffix: Annotated[Text | None, doc("Ends every name with this.")] = None
    patches: Annotated[tuple[KustomizePatch, ...], doc("Patches objects, in order.")] = ()
    images: Annotated[tuple[KustomizeImage, ...], doc("Changes images.")] = ()
    replicas: Annotated[tuple[KustomizeReplicas, ...], doc("Sets replica counts.")] = ()
    labels: Annotated[tuple[KustomizeLabels, ...], doc("Adds labels.")] = ()
    common_annotations: Annotated[
        dict[str, str], doc("Annotates every object and Pod template.")
    ] = {}


class BuildSpec(KustomizeEdits, frozen=True, kw_only=True):
    """Edits a private copy of the kustomization, as `kustomize edit` would."""

    components: Annotated[tuple[Text, ...], doc("Adds components, relative to the folder.")] = ()
    generate: Annotated[
        bool, doc("Gives a folder without a kustomization one that lists all that is below it.")
    ] = False
    load_restrictor: Annotated[
        Literal["rootOnly", "none"],
        doc("With none, a kustomization may read files outside its own folder."),
    ] = "rootOnly"
    enable_helm: Annotated[bool, doc("Lets Kustomize render helmCharts. A hub refuses it.")] = False


class PostRenderer(KustomizeEdits, frozen=True, kw_only=True):
    """Runs Kustomize on a chart's output, except for its crds/ folders."""

    transformers: Annotated[
        tuple[dict[str, Any], ...], doc("Configures Kustomize's built-in transformers.")
    ] = ()
    hooks: Annotated[bool, doc("Includes hooks, as Helm 4 does and Helm 3 does not.")] = False


def check_build(build: BuildSpec, path: FieldPath) -> None:
    _check_edits(build, path)
    for index, component in enumerate(build.components):
        check_source_path(component, (*path, "components", index))


def check_post_renderer(step: PostRenderer, path: FieldPath) -> None:
    if step in (PostRenderer(), PostRenderer(hooks=True)):
        raise FieldError(path, "changes nothing", "Add patches or images, with no `- ` before it.")
    _check_edits(step, path)
    for index, each in enumerate(step.transformers):
        if each.get("apiVersion") != "builtin" or not str(each.get("kind")).endswith("Transformer"):
            remedy = "Write `apiVersion: builtin`, and a kind such as LabelTransformer."
            raise FieldError((*path, "transformers", index), "not a built-in transformer", remedy)


def _check_edits(edits: KustomizeEdits, path: FieldPath) -> None:
    for index, each in enumerate(edits.patches):
        at = (*path, "patches", index)
        if not (each.patch and isinstance(each.patch, str | list | dict)):
            raise FieldError((*at, "patch"), "not a patch", "Write a map, a list or YAML text.")
        if isinstance(each.patch, list) and each.target is None:
            raise FieldError(at, "a JSON patch needs a target", "Add `target: {kind: KIND}`.")
    for index, image in enumerate(edits.images):
        if not (image.new_name or image.new_tag or image.digest):
            remedy = "Add newName, newTag or digest."
            raise FieldError((*path, "images", index), "changes nothing", remedy)
