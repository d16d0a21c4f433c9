"""Wraps coroutine and generator functions for the decorators `region` and `window`.

Calling such a function only creates an object, and its body runs later, in steps. A *step* lasts from one
resumption of the body to its next suspension. An ordinary wrapper would cover only the creation, so the
wrappers here are themselves coroutines or generators, which hold a scope open until the body has finished.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

# An interceptor lets a scope observe the steps. It receives the generator or the awaitable that the wrapper
# is about to run, and whether that will be awaited. It returns the object to run instead.
Interceptor = Callable[[Any, bool], Any]

# A scope is called by the wrapper's own frame, and returns a context manager that stays open while the body
# runs.
Scope = Callable[[], AbstractContextManager[Interceptor]]


def pass_through(resumable: Any, _is_awaited: bool) -> Any:
    """Returns its argument. This is the interceptor of a scope that does not observe steps."""
    return resumable


def wrap_resumable(function: Function, scope: Scope) -> Function | None:
    """Returns a wrapper of the same kind that runs `function` in `scope`, or None for a plain function."""

    def generator_wrapper(*arguments: Any, **keywords: Any) -> Any:
        with scope() as intercept:
            return (yield from intercept(function(*arguments, **keywords), False))

    async def coroutine_wrapper(*arguments: Any, **keywords: Any) -> Any:
        with scope() as intercept:
            return await intercept(function(*arguments, **keywords), True)

    # Python has no `yield from` for asynchronous generators, so this forwards each operation itself.
    async def async_generator_wrapper(*arguments: Any, **keywords: Any) -> Any:
        with scope() as intercept:
            generator = function(*arguments, **keywords)
            next_item = _start_without_hooks(generator)
            while True:
                try:
                    # The item is popped from a list as it is yielded. A variable would keep a reference to
                    # it, and its consumer could not free it.
                    holder = [await intercept(next_item, True)]
                except StopAsyncIteration:
                    return
                try:
                    next_item = generator.asend((yield holder.pop()))
                except GeneratorExit:
                    await generator.aclose()
                    raise
                except BaseException as error:  # noqa: BLE001 - The wrapped generator receives the exception.
                    next_item = generator.athrow(error)

    wrapper: Callable[..., Any]
    if inspect.isgeneratorfunction(function):
        wrapper = generator_wrapper
    elif inspect.iscoroutinefunction(function):
        wrapper = coroutine_wrapper
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator_wrapper
    else:
        return None
    return finish_wrapper(wrapper, function)


def finish_wrapper(wrapper: Callable[..., Any], function: Function) -> Function:
    """Gives a wrapper the name and documentation of `function`, and a code object of its own.

    `torch.compile` keeps at most eight graphs for a code object, so wrappers must not share one.
    """
    wrapper.__code__ = wrapper.__code__.replace()
    return cast(Function, functools.wraps(function)(wrapper))


def _start_without_hooks(generator: AsyncGenerator[Any, Any]) -> Any:
    """Returns the awaitable for the generator's first item, and hides the generator from the event loop.

    The event loop would otherwise close the generator at the same time as its wrapper does.
    """
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(firstiter=None, finalizer=lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
