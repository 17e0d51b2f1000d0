"""The `flotil` command: arguments in, events out.

Start-up is most of an unchanged run, so nothing that `--help` loads may import the engine,
asyncio or rich. Commands import what they need when they run.
"""

from flotil.cli.entry import main

__all__ = ["main"]
