"""The agent, windows and regions, from inside the job."""

from __future__ import annotations

import ctypes
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, TypeVar, cast

from . import _library
from ._library import encode, region_enter, region_leave

_Function = TypeVar("_Function", bound=Callable[..., Any])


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


@contextmanager
def window(label: str | None = None) -> Iterator[None]:
    """A window around a block or a function. One that was open already is left open."""
    opened = ctypes.c_uint64()
    _library.window_open(encode(label), opened)
    try:
        yield
    finally:
        _library.window_close(opened)


class region:
    """A named part of the program: a context manager, or a decorator.

    Regions belong to threads. One that ends also ends those that were opened inside it, such as
    another coroutine's.
    """

    __slots__ = ("_name", "_tokens")

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError('a region needs a name, as in perftap.region("step")')
        self._name = encode(name)
        self._tokens: dict[int, list[int]] = {}

    def __enter__(self) -> None:
        self._tokens.setdefault(get_ident(), []).append(region_enter(self._name))

    def __exit__(self, *_: object) -> None:
        # A generator can be resumed by a thread that never entered.
        if tokens := self._tokens.get(get_ident()):
            region_leave(tokens.pop())

    def __call__(self, function: _Function) -> _Function:
        if inspect.isasyncgenfunction(function):
            raise TypeError(
                f"{function.__name__} is an asynchronous generator; put `with perftap.region(...)` inside it"
            )
        name = self._name

        def call(*arguments: Any, **keywords: Any) -> Any:
            token = region_enter(name)
            try:
                return function(*arguments, **keywords)
            finally:
                region_leave(token)

        def generate(*arguments: Any, **keywords: Any) -> Any:
            token = region_enter(name)
            try:
                return (yield from function(*arguments, **keywords))
            finally:
                region_leave(token)

        async def wait(*arguments: Any, **keywords: Any) -> Any:
            token = region_enter(name)
            try:
                return await function(*arguments, **keywords)
            finally:
                region_leave(token)

        if inspect.iscoroutinefunction(function):
            return cast(_Function, functools.wraps(function)(wait))
        return cast(
            _Function, functools.wraps(function)(generate if inspect.isgeneratorfunction(function) else call)
        )
