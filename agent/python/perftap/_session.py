"""Controls a job's session from another process, by running the `perftap` command."""

from __future__ import annotations

from typing import Any

from . import _command
from ._dump import Dump
from ._recording import Recording, read
from ._source import Row


def sessions() -> list[Session]:
    """Returns this user's live sessions on this machine."""
    return [Session(status["session"]) for status in _command.run("ls")["sessions"]]


class Session:
    """A controller for one session. With no name, it uses the one that the command would choose.

    Options are the command's long flags, with underscores for hyphens, such as `label="warm"`,
    `events="page-faults"` or `frequency=0`. Options that are given to the constructor, such as `shm`, `job`
    or `hosts`, apply to every call.
    """

    def __init__(self, name: str | None = None, **options: object) -> None:
        self.name = name
        self._options = options

    def __repr__(self) -> str:
        return f"Session({self.name!r})"

    def status(self) -> Row:
        """Returns the output of `perftap status --json`."""
        return dict(self._run("status", {}))

    def dump(self, **options: object) -> Dump:
        """Returns where every thread of the job is now."""
        return Dump(self._run("dump", options))

    def arm(self, **options: object) -> None:
        """Opens the perf events now, so that the next start is immediate."""
        self._run("arm", options)

    def snapshot(self, label: str | None = None, **options: object) -> Recording:
        """Saves what the flight recorder holds as a window, and returns it."""
        return Recording(self._run("snapshot", {"label": label, **options}))

    def start(self, label: str | None = None, seconds: float | None = None, **options: object) -> int | None:
        """Opens a window, which closes after `seconds` if that is given.

        Returns the window's number once every agent is measuring, or None if the window waits for a trigger.
        """
        number: int | None = self._run("start", {"label": label, "for": seconds, **options})["window"]
        return number

    def stop(self, **options: object) -> Recording:
        """Closes the open window and returns it. If none is open, it returns the last window."""
        return Recording(self._run("stop", options))

    def record(self, seconds: float, label: str | None = None, **options: object) -> Recording:
        """Opens a window, waits until it closes after `seconds`, and returns it."""
        return Recording(self._run("record", {"label": label, "for": seconds, **options}))

    def exit(self, **options: object) -> Recording:
        """Ends the agents, and returns the window that was open. The job keeps running."""
        return Recording(self._run("exit", options))

    def read(self, window: int | str | None = None, **options: object) -> Recording:
        """Returns the windows that the session has recorded. The options are those of `perftap report`."""
        return read(self.status()["output"], window, **options)

    def _run(self, verb: str, options: dict[str, object]) -> Any:
        return _command.run(verb, **{"session": self.name, **self._options, **options})
