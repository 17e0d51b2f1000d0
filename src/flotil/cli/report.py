"""All that one command has to say, and its exit status.

Text results are printed as they come. Errors, and the one JSON document, wait for `finish`.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from flotil.cli.errors import Exit, exit_for
from flotil.cli.terminal import Line, Stream
from flotil.errors import FlotilError

if TYPE_CHECKING:
    from flotil.cli.tally import Position

FORMAT_VERSION = 1


def warning_line(message: str) -> Line:
    return Line(f"warning: {message}", "yellow", prose=True)


class Report:
    def __init__(self, out: Stream, err: Stream, *, json: bool = False) -> None:
        self.out, self.err = out, err
        self.json = json
        self.command: str | None = None
        self.status = Exit.DONE
        self.stopped_at: Position | None = None
        self._clusters: dict[str, dict[str, Any]] = {}
        self._errors: list[tuple[FlotilError, str | None]] = []
        self._warnings: dict[tuple[str, str | None], None] = {}

    def include(self, cluster: str) -> None:
        """List a cluster in the document even if nothing comes of it."""
        self._clusters.setdefault(cluster, {})

    def add(
        self, cluster: str, *, text: Callable[[], Iterable[Line]], data: Callable[[], Any]
    ) -> None:
        """One cluster's result. Only the form that was asked for is made."""
        if self.json:
            self._clusters.setdefault(cluster, {}).update(data())
        else:
            self.out.print(text())

    def warn(
        self,
        message: str,
        cluster: str | None = None,
        show: Callable[[list[Line]], None] | None = None,
    ) -> None:
        """Record a warning and, the first time, print it or hand it to `show`."""
        if (message, cluster) not in self._warnings:
            self._warnings[message, cluster] = None
            (show or self.err.print)([warning_line(message)])

    def fail(self, error: FlotilError, cluster: str | None = None) -> None:
        self._errors.append((error, cluster))
        self.status = max(self.status, exit_for(error))

    def finish(self) -> int:
        if self.json and (self._clusters or self._errors):
            from flotil.cli.views.documents import dump

            self.out.write_document(dump(self._document()))
        if self.out.failure:
            self.fail(FlotilError(f"cannot write to standard output: {self.out.failure}"))
        if self._errors:
            from flotil.cli.views.errors import error_lines

            self.err.print(error_lines([error for error, _ in self._errors]))
        return int(self.status)

    def _document(self) -> dict[str, Any]:
        from flotil.cli.views.documents import error_data

        failed = {cluster for _, cluster in self._errors}
        stopped = None in failed
        return {
            "formatVersion": FORMAT_VERSION,
            "command": self.command,
            "ok": not self._errors,
            "exitStatus": int(self.status),
            "clusters": [
                {"name": name, "ok": name not in failed and not stopped, **data}
                for name, data in self._clusters.items()
            ],
            "errors": [error_data(error, cluster) for error, cluster in self._errors],
            "warnings": [
                {"cluster": cluster, "message": message} for message, cluster in self._warnings
            ],
        }
