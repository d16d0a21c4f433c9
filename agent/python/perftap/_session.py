"""Controlling a job from another process."""

from __future__ import annotations

from typing import Any

from . import _command
from ._recording import Recording, Row


def sessions() -> list[Session]:
    """This user's live sessions on this machine."""
    return [Session(found["session"]) for found in _command.run("ls")["sessions"]]


class Session:
    """A session, by its name; with none, the one that the `perftap` command would take.

    Options are the command's long flags, with underscores for hyphens: `label="warm"`,
    `events="page-faults"`, `frequency=0`. Those given here, such as `shm`, `job` or `hosts`, go with every call.
    """

    def __init__(self, name: str | None = None, **options: object) -> None:
        self.name = name
        self._options = options

    def __repr__(self) -> str:
        return f"Session({self.name!r})"

    def status(self) -> Row:
        """What `perftap status --json` says."""
        return dict(self._run("status", {}))

    def arm(self, **options: object) -> None:
        """Opens everything now, so that the next start is immediate."""
        self._run("arm", options)

    def snapshot(self, label: str | None = None, **options: object) -> Recording:
        """Saves what the flight recorder holds as a window, and returns it."""
        return Recording(self._run("snapshot", {"label": label, **options}))

    def start(self, label: str | None = None, seconds: float | None = None, **options: object) -> int | None:
        """Returns the window's number once every agent measures, or None if it waits for a trigger."""
        number: int | None = self._run("start", {"label": label, "for": seconds, **options})["window"]
        return number

    def stop(self, **options: object) -> Recording:
        """Closes the open window and returns it. With none open, returns the last one."""
        return Recording(self._run("stop", options))

    def record(self, seconds: float, label: str | None = None, **options: object) -> Recording:
        """Takes one window and returns it."""
        return Recording(self._run("record", {"label": label, "for": seconds, **options}))

    def exit(self, **options: object) -> Recording:
        """Retires the agents, and returns the window that was open. The job goes on."""
        return Recording(self._run("exit", options))

    def read(self, window: int | str | None = None, **options: object) -> Recording:
        """What the session has recorded. Options are those of `perftap report`."""
        return Recording(_command.run("report", self.status()["output"], window=window, **options))

    def _run(self, verb: str, options: dict[str, object]) -> Any:
        return _command.run(verb, **{"session": self.name, **self._options, **options})
