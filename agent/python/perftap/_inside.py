"""The agent and windows, from inside the job."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast, overload

from . import _library
from ._decorating import Function, unchanged, wrap_resumable
from ._library import encode


def init(session: str | None = None) -> None:
    """Gives this process an agent, unless it has one.

    By default the session is PERFTAP_SESSION, or else is named after the interpreter.
    """
    _library.init(encode(session))


def shutdown() -> None:
    """Closes an open window, and ends the agent that `init` started. The program's end does too."""
    _library.shutdown()


def start(label: str | None = None) -> None:
    """Opens a window, as `perftap start` does. If one is open already, that goes on."""
    _library.start(encode(label))


def stop() -> None:
    """Closes the open window, if there is one, and returns once it is on disk."""
    _library.stop()


def _open(label: str | None) -> int:
    """Returns what closes the window, or 0 if it was open already."""
    opened = ctypes.c_uint64()
    _library.window_open(encode(label), opened)
    return opened.value


class _SharedWindow:
    """The window of decorated coroutines and generators. Their calls overlap, and the last one closes it."""

    def __init__(self) -> None:
        # The collector may close a generator while this thread holds the lock.
        self._lock = threading.RLock()
        self._calls = self._opened = 0

    @contextmanager
    def held(self, label: str | None) -> Iterator[Callable[[Any, bool], Any]]:
        try:
            with self._lock:
                self._calls += 1
                self._opened = _open(label) or self._opened
            yield unchanged
        finally:
            with self._lock:
                self._calls -= 1
                if self._calls == 0:
                    opened, self._opened = self._opened, 0
                    _library.window_close(opened)


_shared = _SharedWindow()


def _forget_parents_window() -> None:
    global _shared
    _shared = _SharedWindow()


os.register_at_fork(after_in_child=_forget_parents_window)


class Window:
    """What `window` returns: a context manager, and a decorator."""

    def __init__(self, label: str | None) -> None:
        self._label = label
        self._opened: list[int] = []

    def __enter__(self) -> None:
        self._opened.append(_open(self._label))

    def __exit__(self, *_: object) -> None:
        _library.window_close(self._opened.pop())

    def __call__(self, function: Function) -> Function:
        def call(*arguments: Any, **keywords: Any) -> Any:
            with Window(self._label):
                return function(*arguments, **keywords)

        resumable = wrap_resumable(function, lambda _: _shared.held(self._label))
        return resumable or cast(Function, functools.wraps(function)(call))


@overload
def window(label: str | None = None) -> Window: ...
@overload
def window(label: Function) -> Function: ...
def window(label: str | Callable[..., Any] | None = None) -> Window | Callable[..., Any]:
    """A window around a block or a function. One that was open already is left open.

    Around a coroutine or a generator it lasts from the first step to the last, and calls that overlap
    share one window.
    """
    return Window(None)(label) if callable(label) else Window(label)
