"""Record what a run created after it had lost its lock.

A process can freeze between its last look at the lock and a write. The run that takes over finds
no such object and unlists it, and then the write lands.
"""

import contextlib
from dataclasses import replace

from flotil.engine.planning.observe import observe
from flotil.engine.planning.scene import Scene
from flotil.engine.rules.entries import Entries
from flotil.engine.runtime.inventory import ContendedError, Inventory
from flotil.engine.runtime.lock import read_when_free
from flotil.engine.runtime.run import Run
from flotil.kube import ApiError
from flotil.manifests import Json


async def record_strays(run: Run, scene: Scene, entries: Entries, header: Json) -> None:
    """`entries` and `header` are the run's own. The caller sets the deadline."""
    if not await _unlisted(run, scene, entries, await run.store.read()):
        return
    while True:
        # A run that holds the lock would write its own list over ours.
        current = await read_when_free(run.store, lambda _: None)
        strays = await _unlisted(run, scene, entries, current)
        with contextlib.suppress(ContendedError):
            if strays:
                listed = current.entries | strays
                await run.store.write(current, listed, current.header or header, None)
            return


async def _unlisted(run: Run, scene: Scene, entries: Entries, current: Inventory) -> Entries:
    missing = {ref: entries[ref] for ref in entries.keys() - current.entries.keys()}
    _, observed = await observe(run, replace(scene, entries=missing), {})
    return {
        ref: missing[ref]
        for ref, live in observed.items()
        if not isinstance(live, ApiError)
        and run.me.has_marked(live)
        and missing[ref].uid in ("", live["uid"])
        and "deletionTimestamp" not in live
    }
