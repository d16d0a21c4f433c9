"""Reads a recording's windows from disk again, for what `report --json` does not have."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from . import _command
from ._errors import Error

Row = dict[str, Any]

# These options of `report` choose what it prints, and not what it reads.
_DISPLAY_OPTIONS = ("by", "function", "html", "sort", "top")


def _numbers_of(window: Row) -> list[int]:
    """Returns the numbers of the windows on disk that a report's window stands for."""
    return list(window.get("merged") or [window["index"]])


def _identify(window: Row) -> tuple[int | None, list[int]]:
    return window["start_unix_ns"], _numbers_of(window)


class Source:
    """A recording's directory, and the options that chose its windows and samples."""

    def __init__(self, directory: str | os.PathLike[str], **options: object) -> None:
        # The program may change its directory before it reads again.
        self.directory = Path(directory).absolute()
        self.options = {name: value for name, value in options.items() if name not in _DISPLAY_OPTIONS}

    def read_stacks(self, windows: list[Row], options: dict[str, object]) -> list[Row]:
        """Returns the windows as `export --format json` has them, which is with their stacks."""
        options = {**self._select(windows), **options, "metric": None, "format": "json"}
        exported = json.loads(self._read("export", options))["windows"]
        return self._find_again(windows, exported)

    def read_text(self, windows: list[Row], options: dict[str, object]) -> str:
        """Returns what `perftap report` prints about the windows."""
        selection = self._select(windows)
        on_disk = json.loads(self._read("report", {**selection, "json": True}))["windows"]
        self._find_again(windows, on_disk)
        if len(on_disk) == len(windows):
            return self._read("report", {**selection, **options})
        # The selection has other windows too, which the overview would show.
        texts = [self._read("report", {**self._select([window]), **options}) for window in windows]
        return "\n".join(texts)

    def describe_loss(self, number: int) -> str:
        return f"window {number} of {self.directory} has been removed or replaced; read the recording again"

    def _select(self, windows: list[Row]) -> dict[str, object]:
        """Returns options that choose the windows. If there are several, they may choose others too."""
        if len(windows) != 1:
            return self.options
        numbers = ",".join(map(str, _numbers_of(windows[0])))
        # A time such as "2h" has come to mean another period since the windows were read.
        return {**self.options, "window": numbers, "since": None, "until": None}

    def _read(self, verb: str, options: dict[str, object]) -> str:
        return _command.read_output(verb, os.fspath(self.directory), **options)

    def _find_again(self, windows: list[Row], on_disk: list[Row]) -> list[Row]:
        """Returns the same windows out of `on_disk`. A later job may have reused their numbers."""
        by_number = {window["index"]: window for window in on_disk}
        found = []
        for window in windows:
            again = by_number.get(window["index"])
            if again is None or _identify(again) != _identify(window):
                raise Error(self.describe_loss(window["index"]))
            found.append(again)
        return found
