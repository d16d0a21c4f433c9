"""Counts events over a piece of code, with no agent."""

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
    """The count of one event."""

    value: int | None
    """The number of events, or None if they could not be counted. Clocks count nanoseconds."""
    why: str | None
    """The reason that there is no value."""
    share_of_time: float
    """The share of the time that the event ran. Below 1, it was multiplexed, and `value` is an estimate."""
    user_only: bool
    """Whether the kernel's share is left out, because this user may not measure it."""


class Counts(Mapping[str, int]):
    """A mapping from the names of events to their counts.

    Looking up an event that could not be counted raises `Unavailable`. `details` has a `Count` for every
    event.
    """

    def __init__(self) -> None:
        self.details: dict[str, Count] = {}

    def __getitem__(self, name: str) -> int:
        if not self.details:
            raise UsageError("the counts are not there until the `with` block has ended")
        detail = self.details[name]
        if detail.value is None:
            raise Unavailable(detail.why)
        return detail.value

    def __contains__(self, name: object) -> bool:
        return name in list(self)

    def __iter__(self) -> Iterator[str]:
        return (name for name, detail in self.details.items() if detail.value is not None)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        shown = {name: detail.why or detail.value for name, detail in self.details.items()}
        return f"Counts({shown})"


class Counters:
    """A set of events that are counted between `enable` and `disable`.

    Pairs of those calls can nest, and each pair gives its own counts. The set counts the thread that creates
    it or, with `process=True`, every thread of this process. With `cpu=N` it counts all that runs on that
    CPU, which needs root, CAP_PERFMON, or kernel.perf_event_paranoid at 0.
    """

    def __init__(self, *events: str, process: bool = False, cpu: int | None = None) -> None:
        if cpu is not None and process:
            raise UsageError("a set counts either a process or a CPU; leave out `process` or `cpu`")
        if cpu is not None and not 0 <= cpu < 2**32:
            raise UsageError(f"{cpu} is not the number of a CPU; they are numbered from 0")
        self._events = events
        self._handle = ctypes.c_void_p()
        self._raw_counts = (_library.RawCount * len(events))()
        names = (ctypes.c_char_p * len(events))(*map(_library.encode, events))
        if cpu is None:
            _library.counters_open(names, len(events), process, self._handle)
        else:
            _library.counters_open_cpu(names, len(events), cpu, self._handle)
        self._release = weakref.finalize(self, _library.counters_close, self._handle.value)

    def enable(self) -> None:
        """Begins a pair, which the matching `disable` ends."""
        _library.counters_enable(self._require_open())

    def disable(self) -> Counts:
        """Ends the innermost pair, and returns what was counted since it began."""
        _library.counters_disable(self._require_open(), self._raw_counts, len(self._events))
        counts = Counts()
        for name, raw in zip(self._events, self._raw_counts):
            why = raw.why.decode() if raw.why else None
            counts.details[name] = Count(
                None if why else raw.value, why, raw.share_of_time, bool(raw.is_user_only)
            )
        return counts

    def close(self) -> None:
        """Closes the perf events. This also happens when the set is garbage-collected."""
        self._release()

    def _require_open(self) -> ctypes.c_void_p:
        """Returns the library's handle, or raises `UsageError` if the set has been closed."""
        if not self._release.alive:
            raise UsageError("these counters are closed; make a new set")
        return self._handle


@contextmanager
def count(*events: str, process: bool = False, cpu: int | None = None) -> Iterator[Counts]:
    """Counts events over a `with` block. The counts are available once the block has ended.

    It counts this thread, or with `process=True` every thread of this process, or with `cpu=N` a whole CPU.
    """
    counts = Counts()
    with closing(Counters(*events, process=process, cpu=cpu)) as counters:
        counters.enable()
        try:
            yield counts
        finally:
            counts.details = counters.disable().details
