"""Run one command, in this process or as a process of its own, and collect all it says."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys

import flotil
import flotil.fleet

# A holder that is frozen for longer than HOLD stops; the others take its lock after EXPIRY.
HOLD, EXPIRY = 1.5, 2.0
CHILD = (
    "import sys; from flotil.kube import lock; "
    f"lock.HOLD, lock.RENEW = {HOLD}, {HOLD / 5}; "
    "from flotil.cli import main; sys.exit(main())"
)


async def call(verb, bundle_file, fleet_file, said, timeout):
    """Gives the run's errors. All that it says goes in `said`. `verb` may be followed by flags."""
    verb, *flags = verb.split()
    options = {flag.removeprefix("--").replace("-", "_"): True for flag in flags}
    bundle = flotil.Bundle.from_file(bundle_file)
    try:
        async with flotil.fleet.Fleet.from_file(fleet_file) as fleet:
            result = await getattr(flotil.fleet, verb)(
                bundle,
                fleet,
                timeout=timeout,
                on_event=lambda e: said.append(f"{e} {e!r}"),
                **options,
            )
    except flotil.fleet.FleetError as error:
        result = error.result
    said += [repr(outcome.result) for outcome in result.clusters]
    said += [f"{error} {error.remedy}" for error in result.errors]
    return result.errors


async def run_here(work, weather, reached):
    """Gives the run's errors. Once `reached` is set, the run is cut off."""
    run = asyncio.create_task(work)
    if await _until(reached, run):
        weather.cut = True  # Not even its cleaning up gets through.
        run.cancel()
    await asyncio.wait([run])
    return () if run.cancelled() else run.result()


async def run_apart(command, weather, reached, meanwhile=None):
    """Gives the output. Once `reached` is set, it is killed, or frozen for `meanwhile`."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", CHILD, *command, "--yes"),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    ended = asyncio.ensure_future(process.communicate())
    try:
        if await _until(reached, ended):
            send(process, signal.SIGSTOP if meanwhile else signal.SIGKILL)
            if meanwhile:
                weather.overtaken = True
                await meanwhile()
                # The writes that it had begun land only now, as if it had frozen before them.
                weather.thawed.set()
                await asyncio.sleep(0.1)
                await weather.settled()
    except BaseException:
        send(process, signal.SIGKILL)
        raise
    send(process, signal.SIGCONT)
    output = (await ended)[0].decode()
    assert process.returncode in (0, 3, -signal.SIGKILL), f"status {process.returncode}: {output}"
    assert "a fault in flotil" not in output, output
    return output


def send(process, number):
    # `send_signal` may reap a process that has just died, and asyncio then reports status 255.
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


async def _until(event, task):
    """Whether the event is set before the task ends."""
    waiting = asyncio.ensure_future(event.wait())
    try:
        await asyncio.wait([waiting, task], return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await waiting
    return event.is_set()
