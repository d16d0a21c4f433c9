"""The value of `with perftap.window() as w`."""

from __future__ import annotations

import logging
import os
import time

from . import _command, _compiling
from ._errors import Error, Unavailable, UsageError
from ._recording import Recording
from ._source import Row, Source

# A window is longer than its block. One that is shorter by more than this was closed by somebody else.
_CLOCK_TOLERANCE_NS = 1_000_000


class BlockRecording(Recording):
    """The window of a `with` block. It is read on first use, so a program that ignores it pays nothing.

    `number` is 0 if the library did not say where the window is.
    """

    def __init__(self, directory: bytes, number: int, was_open_already: bool) -> None:
        self._directory = os.fsdecode(directory)
        self._number = number
        self._was_open_already = was_open_already
        self._source = Source(self._directory) if number else None
        self._began_ns = time.monotonic_ns()
        self._duration_ns: int | None = None
        self._ended_unix_ns = 0
        self._complete_report: Row | None = None

    def _end_block(self) -> None:
        self._duration_ns = time.monotonic_ns() - self._began_ns
        self._ended_unix_ns = time.time_ns()

    @property
    def json(self) -> Row:  # type: ignore[override]
        if self._complete_report is not None:
            return self._complete_report
        if self._source is None:
            raise Unavailable(
                "the `perftap run` that launched this program does not say where a window is; "
                "upgrade it, or use perftap.read"
            )
        if self._duration_ns is None:
            raise UsageError("the window is still measuring its `with` block; read it after the block")
        report: Row = _command.run("report", self._directory, window=self._number)
        window = report["windows"][0]
        if window["index"] != self._number or (window["start_unix_ns"] or 0) > self._ended_unix_ns:
            raise Error(self._source.describe_loss(self._number))

        caveats = self._compare_with_block(window, self._duration_ns)
        for caveat in caveats:
            if caveat not in self._caveats:
                logging.getLogger("perftap").warning("perftap: %s", caveat)
        if _compiling.has_dropped_regions():
            caveats.append(_compiling.DROPPED_REGIONS)
        self._caveats = tuple(caveats)
        window["warnings"] += caveats
        # A window that somebody else keeps open is read again each time, since it still grows.
        if window["complete"]:
            self._complete_report = report
        return report

    def _compare_with_block(self, window: Row, block_ns: int) -> list[str]:
        """Returns a sentence for each way in which the window's figures are not those of the block."""
        caveats = []
        if self._was_open_already:
            caveats.append(f"window {self._number} was open before the block began, and covers more than it")
        if window["complete"] and window["duration_ns"] + _CLOCK_TOLERANCE_NS < block_ns:
            caveats.append(f"window {self._number} was closed before the block ended, and lacks the rest")
        return caveats

    def _describe(self) -> str:
        return f"{self._directory}: windows [{self._number}]" if self._number else "an unknown window"
