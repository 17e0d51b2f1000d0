"""Run one fleet command, in this process or as a process of its own, and collect all it says."""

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


class Process:
    """The command line, which can be killed or frozen."""

    def __init__(self, said):
        self._said = said

    async def start(self, verb, bundle_file, fleet_file, timeout):
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-c", CHILD, *verb.split(), "-b", bundle_file, "--fleet", fleet_file),
            *("--yes", "--timeout", f"{timeout}s"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self.ended = asyncio.ensure_future(self._process.communicate())

    def send(self, number):
        # `send_signal` may reap a process that has just died, and asyncio then reports status 255.
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    async def finish(self):
        self.send(signal.SIGCONT)
        output = (await self.ended)[0].decode()
        self._said.append(output)
        status = self._process.returncode
        assert status in (0, 3, -signal.SIGKILL), f"status {status}: {output}"
        assert "a fault in flotil" not in output, output
