import subprocess
import sys

import pytest

from flotil.sources.process_usage import usage_of

MEGABYTES = 64
CHILD = f"held = b'x' * ({MEGABYTES} << 20); print(flush=True); input()"
PARENT = f"""
import subprocess, sys, threading
threading.Thread(target=subprocess.run, args=([sys.executable, "-c", {CHILD!r}],)).start()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /proc")
def test_a_child_counts_whichever_thread_started_it():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT], **pipes) as parent:
        parent.stdout.readline()
        memory, _ = usage_of(parent.pid)
        parent.communicate(b"\n")
    assert memory > MEGABYTES << 20
