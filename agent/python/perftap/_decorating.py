"""Wraps a coroutine or a generator, so that a scope lasts while its body runs, and not only while it is made."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# It is given the wrapper's frame. Entering it gives a function that is handed each generator to yield
# from or object to await, with whether it is awaited, and returns the one to use in its place.
Scope = Callable[[FrameType], AbstractContextManager[Callable[[Any, bool], Any]]]


def unchanged(steps: Any, _is_awaited: bool) -> Any:
    return steps


def wrap_resumable(function: Function, scope: Scope) -> Function | None:
    """Returns a function of the same kind, or None for a plain function."""

    def generate(*arguments: Any, **keywords: Any) -> Any:
        with scope(sys._getframe()) as follow:
            return (yield from follow(function(*arguments, **keywords), False))

    async def wait(*arguments: Any, **keywords: Any) -> Any:
        with scope(sys._getframe()) as follow:
            return await follow(function(*arguments, **keywords), True)

    async def stream(*arguments: Any, **keywords: Any) -> Any:
        with scope(sys._getframe()) as follow:
            generator = function(*arguments, **keywords)
            step = _first_step(generator)
            while True:
                try:
                    # The list lets go of the item as it is yielded, so that its consumer can free it.
                    item = [await follow(step, True)]
                except StopAsyncIteration:
                    return
                try:
                    step = generator.asend((yield item.pop()))
                except GeneratorExit:
                    await generator.aclose()
                    raise
                except BaseException as error:  # noqa: BLE001 - It is passed on.
                    step = generator.athrow(error)

    wrappers: list[tuple[Callable[[Any], bool], Callable[..., Any]]] = [
        (inspect.isgeneratorfunction, generate),
        (inspect.iscoroutinefunction, wait),
        (inspect.isasyncgenfunction, stream),
    ]
    for is_of_kind, wrapper in wrappers:
        if is_of_kind(function):
            return cast(Function, functools.wraps(function)(wrapper))
    return None


def _first_step(generator: AsyncGenerator[Any, Any]) -> Any:
    """Hides the generator from the event loop, which would else close it at the same time as its wrapper does."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
