"""Run one command, and turn every way that it can end into a report and an exit status."""

import copy
import gc
import re
import sys
from typing import Any

from flotil.cli import signals
from flotil.cli.errors import InternalError, InterruptedRunError, OutOfMemoryError, UsageError
from flotil.cli.report import CommandReport
from flotil.cli.terminal import OutputStream
from flotil.errors import FlotilError


def main() -> int:
    # A run makes many objects and few cycles, so collecting at the usual rate only costs time.
    gc.set_threshold(300_000)
    args = sys.argv[1:]
    report = CommandReport(
        OutputStream(sys.stdout, must_succeed=True),
        OutputStream(sys.stderr),
        json=_asks_for_json(args),
    )

    def on_forced_exit() -> None:
        report.fail(InterruptedRunError(cleaned_up=False, at=report.stopped_at))
        report.finish()

    out_of_memory = False
    try:
        with signals.handled(on_forced_exit):
            _dispatch(args, report)
    except KeyboardInterrupt:
        pass
    except FlotilError as error:
        report.fail(error)
    except MemoryError:
        out_of_memory = True  # Its traceback holds the memory until this block ends.
    except Exception as error:
        report.fail(InternalError(error))
    if out_of_memory:
        report.fail(OutOfMemoryError())
    # A signal is the usual way to end the dashboard.
    if signals.received() and report.command != "ui":
        report.fail(InterruptedRunError(cleaned_up=True, at=report.stopped_at))
    gc.freeze()  # Otherwise Python searches all those objects for cycles as it exits.
    return report.finish()


def _dispatch(args: list[str], report: CommandReport) -> None:
    import typer

    from flotil.cli.app import app

    # Building every command's flags takes much of a short run, so only the one named is built.
    if named := [each for each in app.registered_commands if [each.name] == args[:1]]:
        app = copy.copy(app)
        app.registered_commands, app.registered_groups = named, []
    try:
        typer.main.get_command(app).main(
            args or ["--help"], prog_name="flotil", standalone_mode=False, obj=report
        )
    except typer.TyperException as error:
        raise _usage_error(error) from None
    except SystemExit as exit_:
        # Typer exits this way after completion, and with 1 if `--help` meets a closed pipe.
        if exit_.code and not isinstance(exit_.__context__, BrokenPipeError):
            raise UsageError("cannot set up completion for this shell") from None


def _usage_error(error: Any) -> UsageError:
    message = error.format_message()
    context = getattr(error, "ctx", None)
    command = context.command_path if context else "flotil"
    if message.startswith("Usage:"):
        return UsageError(f"{command} needs a command\n{message}")
    remedy = f"See `{command} --help`."
    if "unexpected extra argument" in message:
        # A stray argument may be a URL with a token in it.
        message = re.sub(r"://\S+", "://...", message)
        remedy = "Each value needs its flag, as in `--name shop -f a.yaml -f b.yaml`."
    return UsageError(message, remedy=remedy)


def _asks_for_json(args: list[str]) -> bool:
    """Look for `-o json` before parsing, so that a usage error is a JSON document too."""
    pairs = zip(["", *args], args, strict=False)
    return any(
        arg in ("-ojson", "-o=json", "--output=json")
        or (flag in ("-o", "--output") and arg == "json")
        for flag, arg in pairs
    )
