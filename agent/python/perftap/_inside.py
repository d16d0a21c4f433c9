"""Starts the agent and opens windows from inside the job."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, overload

from . import _library
from ._block import BlockRecording
from ._decorating import Function, Interceptor, finish_wrapper, pass_through, wrap_resumable
from ._library import encode
from ._recording import Recording


def init(session: str | None = None) -> None:
    """Starts an agent for this process, unless it already has one.

    By default the session's name is that in PERFTAP_SESSION, or else the interpreter's.
    """
    _library.init(encode(session))


def shutdown() -> None:
    """Closes an open window, and ends the agent that `init` started. Ending the program does the same."""
    _library.shutdown()


def start(label: str | None = None) -> None:
    """Opens a window, as `perftap start` does. If a window is already open, it stays open."""
    _library.start(encode(label))


def stop() -> None:
    """Closes the open window, if there is one, and returns once it is on disk."""
    _library.stop()


def _open_window(label: str | None, location: _library.WindowLocation | None = None) -> int:
    """Opens a window, and returns its id for `window_close`. Returns 0 if a window was already open."""
    window_id = ctypes.c_uint64()
    _library.window_open(encode(label), window_id, location)
    return window_id.value


class _SharedWindow:
    """The window that overlapping calls of decorated coroutines and generators share. The last closes it."""

    def __init__(self) -> None:
        # The lock is reentrant because the garbage collector may close a generator while this thread holds
        # it.
        self._lock = threading.RLock()
        self._active_calls = 0
        self._window_id = 0

    @contextmanager
    def hold_open(self, label: str | None) -> Iterator[Interceptor]:
        """Keeps the window open during one call."""
        try:
            with self._lock:
                self._active_calls += 1
                self._window_id = _open_window(label) or self._window_id
            yield pass_through
        finally:
            with self._lock:
                self._active_calls -= 1
                if self._active_calls == 0:
                    window_id, self._window_id = self._window_id, 0
                    _library.window_close(window_id)


_shared_window = _SharedWindow()


def _forget_parents_window() -> None:
    global _shared_window
    _shared_window = _SharedWindow()


os.register_at_fork(after_in_child=_forget_parents_window)


class _OpenBlock(NamedTuple):
    window_id: int
    recording: BlockRecording
    # The `id` of the frame that has the `with` statement.
    frame_id: int


class Window:
    """The context manager and decorator that `window` returns."""

    def __init__(self, label: str | None) -> None:
        self._label = label
        # The same object may be entered again before it has been exited, also by another thread or task.
        self._blocks: list[_OpenBlock] = []

    def __enter__(self) -> Recording:
        location = _library.WindowLocation()
        window_id = _open_window(self._label, location)
        recording = BlockRecording(location.directory, location.number, was_open_already=window_id == 0)
        self._blocks.append(_OpenBlock(window_id, recording, id(sys._getframe(1))))
        return recording

    def __exit__(self, *_: object) -> None:
        frame_id = id(sys._getframe(1))
        # An `ExitStack` exits from another frame than it has entered from.
        blocks = [block for block in self._blocks.copy() if block.frame_id == frame_id] or self._blocks
        block = blocks[-1]
        self._blocks.remove(block)
        block.recording._end_block()
        _library.window_close(block.window_id)

    def __call__(self, function: Function) -> Function:
        def function_wrapper(*arguments: Any, **keywords: Any) -> Any:
            with Window(self._label):
                return function(*arguments, **keywords)

        resumable_wrapper = wrap_resumable(function, lambda: _shared_window.hold_open(self._label))
        return resumable_wrapper or finish_wrapper(function_wrapper, function)


@overload
def window(label: str | None = None) -> Window: ...
@overload
def window(label: Function) -> Function: ...
def window(label: str | Callable[..., Any] | None = None) -> Window | Callable[..., Any]:
    """Opens a window for the length of a `with` block, or of each call of a decorated function.

    `with perftap.window() as w` gives the window as a `Recording`, which can be read after the block.

    If a window is already open, that one is used and left open. For a coroutine or a generator, the window
    opens when the body first runs and closes when it has finished. Calls that overlap share one window.
    """
    return Window(None)(label) if callable(label) else Window(label)
