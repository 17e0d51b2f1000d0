"""Lint and type-check the pages, with programs from conda-forge, so that nobody needs Node.js.

`python -m tests.ui.browser.test_static_checks` formats them.
"""

import subprocess
from pathlib import Path

import pytest

from flotil.sandbox.binaries import find_program

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[3]


def biome():
    return find_program("biome==2.4.10", "biome")


def passes(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_pages_are_linted_and_formatted():
    passes(biome(), "check", "--error-on-warnings", "--colors=off")


def test_the_pages_types_hold():
    # The package's own launcher works only in an activated conda environment.
    prefix = find_program("typescript==5.9.3", "tsc").parents[1]
    passes(
        prefix / "bin/node", prefix / "lib/node_modules/typescript/bin/tsc", "-p", "jsconfig.json"
    )


if __name__ == "__main__":
    raise SystemExit(subprocess.call([biome(), "check", "--write"], cwd=ROOT))
