"""Says where every thread of a job is now."""

from __future__ import annotations

import os

from . import _command
from ._source import Row


def dump(pid: int | None = None, **options: object) -> Dump:
    """Returns a dump of a process and its descendants, by default of this one. It needs no agent."""
    return Dump(_command.run("dump", str(os.getpid() if pid is None else pid), **options))


class Dump:
    """The output of `perftap dump --json`, which is in `json`. Its text is the summary and the warnings."""

    def __init__(self, json: Row) -> None:
        self.json = json

    def __repr__(self) -> str:
        return f"<Dump of {len(self.json['threads'])} threads>"

    def __str__(self) -> str:
        notes = [f"Not seen: {warning}" for warning in self.json["warnings"]]
        return "\n".join([*self.json["summary"], *notes])

    def threads(self) -> list[Row]:
        """Returns a row for each thread. Its `stack` has the frames, innermost first."""
        return list(self.json["threads"])

    def deadlocks(self) -> list[list[Row]]:
        """Returns the threads of each deadlock. Each waits for the next, and the last for the first."""
        return [[self.json["threads"][index] for index in cycle] for cycle in self.json["deadlocks"]]
