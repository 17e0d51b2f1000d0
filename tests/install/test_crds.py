import subprocess

import msgspec
import pytest

from flotil.controller.install.crds import BUNDLE, BUNDLE_TARGET
from flotil.errors import InputError
from flotil.kube import ApiError
from flotil.manifests import dump_yaml, parse_documents
from flotil.spec import read_bundle_file, spec_from_mapping
from flotil.spec.status import BundleResourceStatus, ClusterRef, StatusCondition, TargetSpec
from tests.spec.files import FULL, GOOD, WRONG_SHAPE, bundle

pytestmark = pytest.mark.usefixtures("account_kubeconfig")
BUNDLES, TARGETS = BUNDLE.resource, BUNDLE_TARGET.resource


def for_hub(data):
    body = parse_documents(data, "b.yaml")[0][0]
    body["metadata"] = {"name": "shop"}
    body["spec"].setdefault("clusters", {"selector": {}})
    return body


async def test_the_server_keeps_what_a_file_may_say_and_no_mistake_gets_through(
    admin, flotil_namespace
):
    async def stored(data):
        body = for_hub(data)
        kept = await admin.apply(BUNDLES, flotil_namespace, "shop", body, manager="t", dry_run=True)
        return kept["spec"]

    async def created(data):
        query = {"dryRun": "All", "fieldValidation": "Strict"}
        path = BUNDLES.path(flotil_namespace)
        return (await admin.request("POST", path, query=query, body=for_hub(data)))["spec"]

    for data in [FULL.read_bytes(), *(bundle(spec.replace("A: 3", "A: '3'")) for spec in GOOD)]:
        meant = spec_from_mapping(for_hub(data)["spec"])
        assert spec_from_mapping(await created(data)) == meant
    assert await stored(FULL.read_bytes()) == for_hub(FULL.read_bytes())["spec"]

    left_to_the_controller = []
    for spec, *_ in WRONG_SHAPE:
        try:
            kept = await created(bundle(spec))
        except ApiError as error:
            assert error.status in (400, 422), spec  # noqa: PT017 (either may refuse it)
            continue
        left_to_the_controller.append(spec)
        with pytest.raises(InputError):
            spec_from_mapping(kept)
    assert "clusters: {selector: {matchLabels: }}" in left_to_the_controller
    assert len(left_to_the_controller) < len(WRONG_SHAPE) / 3


async def test_status_columns_and_what_cannot_change(
    admin, account, flotil_sandbox, flotil_namespace
):
    def kubectl(*arguments, stdin=None):
        command = [flotil_sandbox.kubectl, "--kubeconfig", flotil_sandbox.kubeconfig]
        command += ["-n", flotil_namespace, *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, check=True).stdout

    async def refusal(resource, spec):
        with pytest.raises(ApiError) as caught:
            await admin.patch(resource, flotil_namespace, "shop", {"spec": spec})
        return caught.value.message

    body = for_hub(bundle("overrides: [{target: {kind: Pod}, patch: {spec: {paused: null}}}]"))
    # As the manual warns, only a server-side apply keeps the null in a merge patch.
    text = dump_yaml([body]).encode()
    dropped = kubectl("apply", "--dry-run=server", "-ojsonpath={.spec}", "-f", "-", stdin=text)
    assert b'"patch":{"spec":{}}' in dropped
    kubectl("apply", "--server-side", "-f", "-", stdin=text)
    printed = read_bundle_file(kubectl("get", "bundle/shop", "-oyaml", "--show-managed-fields"), "")
    assert printed.spec == spec_from_mapping(body["spec"])
    assert (await admin.get(BUNDLES, flotil_namespace, "shop"))["status"] == {
        "observedGeneration": -1
    }
    assert "cannot be set, changed or removed" in await refusal(BUNDLES, {"namespace": "a"})
    assert "spec.clusters: Required" in await refusal(BUNDLES, {"clusters": None})
    assert "spec.interval" in await refusal(BUNDLES, {"interval": "1d"})

    ready = StatusCondition(type="Ready", status="True", reason="Ready", message="fine")
    status = BundleResourceStatus(
        observed_generation=1, conditions=(ready,), ready="2/3", revision="abc", stage="canary"
    )
    patch = {"status": msgspec.to_builtins(status)}
    await account.patch(BUNDLES, flotil_namespace, "shop", patch, subresource="status")
    cluster = ClusterRef(type="capi", namespace="a", name="paris")
    spec = msgspec.to_builtins(TargetSpec(bundle="shop", cluster=cluster, action="Deploy"))
    await account.create(TARGETS, flotil_namespace, body | {"kind": "BundleTarget", "spec": spec})
    assert "cannot be changed" in await refusal(TARGETS, {"cluster": {"name": "oslo"}})

    kubectl("wait", "--for=condition=Ready", "bundle/shop", "--timeout=60s")
    table = " ".join(kubectl("get", "flotil").decode().split())
    assert "shop True 2/3 abc canary fine" in table
    assert "shop shop paris Deploy" in table
    kubectl("delete", "flotil", "--all")
