"""Counting events with no agent."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass

from . import _library
from ._errors import Unavailable, UsageError


@dataclass(frozen=True)
class Count:
    """One event's count. Clocks count nanoseconds."""

    value: int | None
    why: str | None
    """Why there is no value."""
    share_of_time: float
    """Below 1 if the value is an estimate, because the event took turns on the PMU."""
    user_only: bool
    """The kernel's share is left out, because this user may not see it."""


class Counts(Mapping[str, int]):
    """The events that were counted, by name. Asking for one that could not be raises `Unavailable`."""

    def __init__(self) -> None:
        self.details: dict[str, Count] = {}

    def __getitem__(self, name: str) -> int:
        if not self.details:
            raise UsageError("the counts are not there until the `with` block has ended")
        found = self.details[name]
        if found.value is None:
            raise Unavailable(found.why)
        return found.value

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return (name for name, found in self.details.items() if found.value is not None)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        shown = {name: found.why or found.value for name, found in self.details.items()}
        return f"Counts({shown})"


class Counters:
    """A set of events, counted between `enable` and `disable`. The pairs nest, and each gives its own counts.

    It counts the thread that makes it, or with `process` every thread of this process.
    """

    def __init__(self, *events: str, process: bool = False) -> None:
        self._events = events
        self._handle = ctypes.c_void_p()
        self._raw = (_library.RawCount * len(events))()
        names = (ctypes.c_char_p * len(events))(*map(_library.encode, events))
        _library.counters_open(names, len(events), process, self._handle)
        self._release = weakref.finalize(self, _library.counters_close, self._handle.value)

    def enable(self) -> None:
        """Begins a pair."""
        _library.counters_enable(self._checked())

    def disable(self) -> Counts:
        """Ends the innermost pair, and returns what was counted since it began."""
        _library.counters_disable(self._checked(), self._raw, len(self._events))
        counts = Counts()
        for name, raw in zip(self._events, self._raw):
            why = raw.why.decode() if raw.why else None
            counts.details[name] = Count(
                None if why else raw.value, why, raw.share_of_time, bool(raw.is_user_only)
            )
        return counts

    def close(self) -> None:
        """Gives the events back to the kernel, as collecting the set also does."""
        self._release()

    def _checked(self) -> ctypes.c_void_p:
        if not self._release.alive:
            raise UsageError("these counters are closed; make a new set")
        return self._handle


@contextmanager
def count(*events: str, process: bool = False) -> Iterator[Counts]:
    """Counts events over a block: in this thread, or with `process` in every thread of this process."""
    counts = Counts()
    with closing(Counters(*events, process=process)) as counters:
        counters.enable()
        try:
            yield counts
        finally:
            counts.details = counters.disable().details
