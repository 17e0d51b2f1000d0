import io
import json
import logging
from pathlib import Path

import aiohttp
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from flotil.controller.runtime import logs
from flotil.controller.runtime.metrics import Metrics
from flotil.controller.runtime.server import parse_address, serve
from flotil.errors import InputError


def samples(page):
    return {
        (sample.name.removeprefix("flotil_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(page.decode())
        for sample in family.samples
        if sample.name.startswith("flotil_")
    }


async def test_probes_and_metrics_are_served():
    metrics, why = Metrics(), ["no Lease"]
    metrics.replicas.set_function(lambda: 7)
    async with (
        serve("127.0.0.1:0", lambda: why[0], metrics) as address,
        aiohttp.ClientSession(f"http://{address}") as session,
    ):

        async def get(path):
            async with session.get(path) as response:
                return response.status, await response.read()

        assert await get("/healthz") == (200, b"ok\n")
        assert await get("/readyz") == (503, b"no Lease\n")
        why[0] = None
        assert await get("/readyz") == (200, b"ok\n")
        assert samples((await get("/metrics"))[1])["replicas",] == 7
        with pytest.raises(InputError, match=f"cannot listen on {address}: .*in use"):
            await serve(address, lambda: None, metrics).__aenter__()


def test_a_listen_address_needs_a_valid_port():
    assert parse_address(":8080") == ("", 8080)
    assert parse_address("[::1]:0") == ("::1", 0)
    for text in ("", "8080", "host", "::1:80", "http://a:1", ":65536"):
        with pytest.raises(InputError, match="is not an address"):
            parse_address(text)


def test_series_go_with_their_subject():
    metrics = Metrics()
    empty = samples(generate_latest(metrics.registry))
    for cluster in ("oslo", "paris"):
        metrics.operation(cluster, "deploy", 2, failed=cluster == "oslo")
        metrics.drift_repaired(cluster, "ns", "shop", 3)
    metrics.rollout("ns", "shop", "Reconciling", {"ready": 1, "pending": 1}, held=True)
    metrics.rollout("ns", "shop", "Ready", {"ready": 2}, held=False)

    found = samples(generate_latest(metrics.registry))
    assert found["operation_seconds_sum", "deploy", "oslo"] == 2
    assert [found["operation_errors_total", "deploy", c] for c in ("oslo", "paris")] == [1, 0]
    assert found["drift_repairs_total", "ns", "oslo", "shop"] == 3
    assert {key: value for key, value in found.items() if key[0].startswith("rollout")} == {
        ("rollout_held", "ns", "shop"): 0,
        ("rollout_state", "Ready", "ns", "shop"): 1,
        ("rollout_clusters", "ns", "ready", "shop"): 2,
        ("rollout_stalled", "ns", "shop"): 0,
    }
    page = (Path(__file__).parents[2] / "docs/guides/install-controller.md").read_text("utf-8")
    assert all(f"`{m.name}" in page for m in metrics.registry.collect() if "flotil" in m.name)

    metrics.forget_cluster("oslo")
    assert set(samples(generate_latest(metrics.registry))) == {
        key for key in found if "oslo" not in key
    }
    metrics.forget_bundle("ns", "shop")
    assert not any("shop" in key for key in samples(generate_latest(metrics.registry)))
    metrics.forget_cluster("paris")
    assert samples(generate_latest(metrics.registry)) == empty


@pytest.fixture
def logged(monkeypatch):
    """Gives the lines that a format writes for a few records."""
    root, ours = logging.getLogger(), logging.getLogger("flotil")
    levels = root.level, ours.level
    monkeypatch.setattr(root, "handlers", [])

    def lines(format):
        stream, log = io.StringIO(), logging.getLogger("flotil.controller.test")
        logs.configure(format, "info", stream)
        log.debug("unheard")
        logging.getLogger("aiohttp").info("unheard")
        log.info("two\nlines of %s", "text", extra={"cluster": "paris", "bundle": "a b"})
        try:
            raise ValueError("hidden")
        except ValueError:
            log.exception("failed")
        logging.getLogger("asyncio").error("Task exception\nfuture: <Task ValueError('hidden')>")
        assert "hidden" not in stream.getvalue()
        return stream.getvalue().splitlines()

    yield lines
    logging.captureWarnings(False)
    root.setLevel(levels[0])
    ours.setLevel(levels[1])


def test_a_record_is_one_json_line_with_no_exception_text(logged):
    first, second, third = map(json.loads, logged("json"))
    assert first.pop("time").endswith("Z")
    assert first == {
        "level": "info",
        "logger": "flotil.controller.test",
        "message": "two\nlines of text",
        "cluster": "paris",
        "bundle": "a b",
    }
    assert second["exception"] == "ValueError"
    assert second["frames"][0].endswith(" lines")
    assert third["message"] == "Task exception"


def test_a_record_is_one_line_of_text(logged):
    first, _, _ = logged("text")
    assert first.endswith(' info    "two\\nlines of text" cluster=paris bundle="a b"')
    with pytest.raises(InputError, match="--log-level 'loud' is unknown"):
        logs.configure("text", "loud")
