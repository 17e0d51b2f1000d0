"""Run a replica of the controller, with short Leases, locks and retries.

Usage: python -m tests.chaos.replica SERVER GIT-HOST [SAFEGUARD]
"""

import contextlib
import sys

from flotil.controller.install import NAMESPACE
from flotil.controller.manager import run_until_stopped
from flotil.controller.runtime import logs, sharding
from flotil.controller.settings import Settings, Timing
from flotil.kube import Config, Timeouts, lock
from tests.chaos.sabotage import SABOTAGE

LEASE = 6

if __name__ == "__main__":
    server, host, *without = sys.argv[1:]
    lock.EXPIRY, lock.HOLD, lock.RENEW = LEASE + 2, LEASE, LEASE / 4
    brisk = Timeouts(outage=1, pause=0.02)
    leases = sharding.LeaseTiming(LEASE)
    timing = Timing(first_retry=0.2, last_retry=2, leases=leases, hub=brisk, members=brisk)
    logs.configure("json", "debug")
    with SABOTAGE[without[0]]() if without else contextlib.nullcontext():
        settings = Settings(namespace=NAMESPACE, hosts=(host,), timing=timing)
        run_until_stopped(Config(name="hub", server=server), settings)
