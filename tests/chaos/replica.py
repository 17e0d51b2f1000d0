"""Run a replica of the controller, with short Leases, locks and retries.

Usage: python -m tests.chaos.replica SERVER GIT-HOST LEASE-SECONDS [SAFEGUARD]
"""

import contextlib
import sys

from flotil.controller.install import NAMESPACE
from flotil.controller.manager import run_until_stopped
from flotil.controller.runtime import logs, sharding
from flotil.controller.settings import Settings, Timing
from flotil.kube import Config, Timeouts, lock
from tests.chaos.sabotage import SABOTAGE

if __name__ == "__main__":
    server, host, seconds, *without = sys.argv[1:]
    lease = int(seconds)
    lock.EXPIRY, lock.HOLD, lock.RENEW = lease + 2, lease, lease / 4
    brisk = Timeouts(outage=1, pause=0.02)
    leases = sharding.LeaseTiming(lease)
    timing = Timing(first_retry=0.2, last_retry=2, leases=leases, hub=brisk, members=brisk)
    logs.configure("json", "debug")
    with SABOTAGE[without[0]]() if without else contextlib.nullcontext():
        settings = Settings(namespace=NAMESPACE, hosts=(host,), timing=timing)
        run_until_stopped(Config(name="hub", server=server), settings)
