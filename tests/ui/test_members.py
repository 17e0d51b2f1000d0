"""How the dashboard follows members that leave or refuse it, and as whom it reads them."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from flotil import ui
from flotil.errors import InputError
from flotil.fleet import Fleet
from flotil.fleet.registry.hub_info import HubInfo
from flotil.fleet.registry.member import CONTEXT, ClusterId
from flotil.kube import Config, CredentialError
from flotil.ui.documents import Cell
from flotil.ui.sources import members
from flotil.ui.sources.hub import HubSource
from tests.ui.support import dead_address, kubeconfig_for

ONE = ClusterId(CONTEXT, "", "one")


async def test_a_member_may_leave_while_it_is_being_asked(monkeypatch):
    registered, closed = [[SimpleNamespace(id=ONE)]], asyncio.Queue()

    async def probe(_):
        return members.Probe("Reachable")

    @contextlib.asynccontextmanager
    async def open_fleet():
        found = registered.pop() if registered else []
        registry = SimpleNamespace(info=HubInfo())
        yield SimpleNamespace(members=found, _narrowed=found, _registry=registry)
        for _ in range(20):  # The member's task runs while the hub's connection is closed.
            await asyncio.sleep(0)
        closed.put_nowait(None)

    async def read_thrice():
        for _ in range(3):
            await closed.get()

    monkeypatch.setattr(members, "_probe", probe)
    followed = members.Members(open_fleet, 0, lambda: None)
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(followed.run())
        await read_thrice()
        running.cancel()
    assert followed.probes == {}


def test_a_member_that_refuses_its_credentials_does_not_look_healthy():
    probe = members.Probe(error=CredentialError("refused"))
    source = SimpleNamespace(_members=SimpleNamespace(probes={ONE: probe}))
    cell = HubSource._probed(source, ONE, Cell(state="Ready", severity="ok", health="Current"))
    assert (cell.state, cell.severity) == ("Unreadable", "unknown")


async def test_a_shared_dashboard_takes_no_other_user(tmp_path):
    with dead_address() as address:
        kubeconfig = kubeconfig_for(tmp_path / "config", hub=Config("hub", address))
        fleet = Fleet.from_hub("hub", kubeconfig=kubeconfig, as_user="admin")
        with pytest.raises(InputError, match="the Bundle's own account"):
            async with ui.serve(fleet, sign_in=ui.SignIn()):
                pass
