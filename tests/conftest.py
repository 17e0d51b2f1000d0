import gc

import pytest

from flotil.sandbox.probes import Probe

pytest_plugins = ["flotil.testing"]

_SAMPLE = 7


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="run the costly tests too, and sweeps whole"
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    # What is loaded by now stays, so searching it for cycles would only cost time.
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def full(pytestconfig):
    return pytestconfig.getoption("full")


@pytest.fixture(scope="session")
def sweep(full):
    """Of a sequence of cases, every seventh, or with --full all. The last is always among them."""
    return lambda cases: cases if full else cases[::-_SAMPLE]


@pytest.fixture(scope="session", autouse=True)
def namespaces_go_with_the_sandbox():
    """Deleting a test's namespace costs the servers more than most tests do."""

    async def leave(probe, name):
        pass

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Probe, "delete_namespace", leave)
        yield
