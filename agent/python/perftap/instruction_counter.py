"""Counts the instructions that the calling thread retires in user space."""

from __future__ import annotations

import ctypes
import itertools

from . import _library
from ._errors import UsageError

__all__ = ["end", "start"]

# Callers get a number instead of the library's pointer, so that a wrong handle raises an error and cannot
# crash.
_handles = itertools.count(1)
_running: dict[int, ctypes.c_void_p] = {}


def start() -> int:
    """Starts to count, and returns a handle for `end`. Raises `Unavailable` if the machine has no PMU."""
    handle, pointer = next(_handles), ctypes.c_void_p()
    _library.instructions_start(pointer)
    _running[handle] = pointer
    return handle


def end(handle: int) -> int:
    """Returns the number of instructions since `start`. It raises an error rather than give an estimate."""
    if handle not in _running:
        raise UsageError(f"{handle!r} is not a running count; pass what start() returned, once")
    counted = ctypes.c_uint64()
    _library.instructions_end(_running.pop(handle), counted)
    return counted.value
