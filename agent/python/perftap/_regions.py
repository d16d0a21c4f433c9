"""Implements `region` for functions, coroutines and generators.

The shared library keeps a stack of regions for each thread, and charges the thread's counters and samples to
that stack. Coroutines and generators share their thread, so their regions must be on the stack only while
they are known to be running. At other times such a region is *suspended*. The library identifies a region on
the stack by a *token*, and a suspended one by a *handle*.

There are three cases:

- A plain function, or a `with` block that never awaits or yields, stays on the stack from beginning to end.
- A decorator sees each step of its coroutine or generator, and resumes the region for just that step.
- A `with` block that awaits or yields cannot see the steps. It stays suspended, except while a region inside
  it is running, so it has a wall time but no counters.

In code that `torch.compile` turns into a graph, a region does nothing. `_compiling` says why.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from threading import get_ident
from types import FrameType
from typing import Any, Union

from . import _frames
from ._compiling import is_being_compiled
from ._decorating import Function, Interceptor, finish_wrapper, pass_through, wrap_resumable
from ._frames import find_resumable_owner
from ._library import encode, region_discard, region_enter, region_leave, region_resume, region_suspend

# The reasons for suspending a region. They match the PERFTAP_SUSPEND_ constants of perftap.h.
_WAITING, _YIELDED, _UNOBSERVED = range(3)

# A `with` statement makes a new region each time, mostly under a name that has been used before.
_encode_name = functools.lru_cache(maxsize=1024)(encode)


class _SuspendingBlock:
    """An open `with` block that awaits or yields. `token` is None while its region is suspended."""

    __slots__ = ("code", "frame_id", "handle", "is_open", "name", "token")

    def __init__(self, name: bytes | None, frame: FrameType) -> None:
        # A reference to the frame itself would keep an abandoned generator from being collected.
        self.frame_id = id(frame)
        self.code = frame.f_code
        self.name = name
        self.is_open = True
        self.token: int | None = None
        # The enclosing blocks must be on the stack when the region is entered, since they determine its path.
        enclosing = _resume_blocks(_find_enclosing_blocks(frame))
        self.handle = region_suspend(region_enter(name), _UNOBSERVED)
        _suspend_blocks(enclosing)
        _open_blocks.setdefault(self.frame_id, []).append(self)

    def end(self) -> None:
        """Ends the block's region, and removes the block from `_open_blocks`."""
        self.is_open = False
        if self.token is None:
            region_discard(self.handle)
        else:
            region_leave(self.token)
        blocks_of_frame = _open_blocks.get(self.frame_id, [])
        if self in blocks_of_frame:
            blocks_of_frame.remove(self)
            if not blocks_of_frame:
                del _open_blocks[self.frame_id]


# The open blocks of each frame, outermost first, keyed by the frame's id.
_open_blocks: dict[int, list[_SuspendingBlock]] = {}
# A forked child begins outside all regions.
os.register_at_fork(after_in_child=_open_blocks.clear)


def _find_enclosing_blocks(frame: FrameType | None) -> list[_SuspendingBlock]:
    """Returns the suspended blocks of a frame and its callers, innermost first.

    The search stops at the first block that is already on the thread's stack.
    """
    found: list[_SuspendingBlock] = []
    while _open_blocks and frame is not None:
        for block in reversed(_open_blocks.get(id(frame), ())):
            # Another frame may have reused the id of the block's frame.
            if block.code is frame.f_code:
                if block.token is not None:
                    return found
                found.append(block)
        frame = frame.f_back
    return found


def _resume_blocks(blocks: list[_SuspendingBlock]) -> list[_SuspendingBlock]:
    """Puts the blocks that are suspended on the thread's stack, and returns those, innermost first."""
    resumed = [block for block in blocks if block.is_open and block.token is None]
    for block in reversed(resumed):
        block.token = region_resume(block.handle, block.name)
    return resumed


def _suspend_blocks(blocks: Sequence[_SuspendingBlock]) -> None:
    """Takes the blocks that `_resume_blocks` returned off the thread's stack again."""
    for block in blocks:
        if block.is_open:
            block.handle, block.token = region_suspend(block.token, _UNOBSERVED), None


class _ResumableCall:
    """The scope of one call of a decorated coroutine or generator. `handle` is set between its steps."""

    __slots__ = ("handle", "name")

    def __init__(self, name: bytes | None) -> None:
        self.name = name
        self.handle: int | None = None

    def __enter__(self) -> Interceptor:
        return functools.partial(_StepProxy, self)

    def __exit__(self, *_: object) -> None:
        if self.handle is not None:
            region_discard(self.handle)


class _StepProxy:
    """A proxy for a generator or a coroutine, which puts the call's region on the stack during each step."""

    __slots__ = ("_call", "_enclosing", "_is_awaited", "_target")

    def __init__(self, call: _ResumableCall, target: Any, is_awaited: bool) -> None:
        self._call = call
        self._target = target
        self._is_awaited = is_awaited
        # A coroutine's enclosing blocks are found once, here. The frame that awaits it never changes, and is
        # not among its callers while it is being cancelled. Anyone may resume a generator, so each step looks
        # again.
        self._enclosing = _find_enclosing_blocks(sys._getframe()) if is_awaited else None

    def __iter__(self) -> Iterator[Any]:
        return self

    __await__ = __iter__

    def __next__(self) -> Any:
        return self._run_step(self._target.send, None)

    def send(self, value: Any) -> Any:
        return self._run_step(self._target.send, value)

    def throw(self, *error: Any) -> Any:
        return self._run_step(self._target.throw, *error)

    def close(self) -> None:
        # This does not resume the region. The garbage collector may call it from anywhere, and the region
        # would then appear inside whichever regions are open there.
        self._target.close()

    def _run_step(self, method: Callable[..., Any], *arguments: Any) -> Any:
        call, reason = self._call, _YIELDED
        blocks = _find_enclosing_blocks(sys._getframe(1)) if self._enclosing is None else self._enclosing
        enclosing = _resume_blocks(blocks)
        handle, call.handle = call.handle, None
        token = region_enter(call.name) if handle is None else region_resume(handle, call.name)
        try:
            yielded = method(*arguments)
            if self._is_awaited:
                reason = _WAITING
            return yielded
        finally:
            call.handle = region_suspend(token, reason)
            _suspend_blocks(enclosing)


# What `__enter__` leaves for `__exit__`. For a block that cannot be suspended, this is the region's token and
# the enclosing blocks that were resumed for it. That is a plain tuple because most `with` statements create
# one.
_Entry = Union[_SuspendingBlock, tuple[int, Sequence[_SuspendingBlock]]]


class region:
    """A named part of the program, for use as a context manager or as a decorator.

    Each asyncio task and each generator has its own regions. When it decorates a coroutine or a generator,
    a region is counted and sampled only while that is running. A `with` block that awaits or yields has
    calls and wall time, but no counters or samples of its own.

    A region does nothing inside code that `torch.compile` compiles. Put it around the compiled call instead.
    """

    __slots__ = ("_entries_by_frame", "_entries_by_thread", "_name")

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError('a region needs a name, as in perftap.region("step")')
        self._name = name
        # One object may be entered by many threads and tasks at once. The open entries of plain functions are
        # keyed by the thread's id, and those of coroutines and generators by the id of their frame.
        self._entries_by_thread: dict[int, list[_Entry]] = {}
        self._entries_by_frame: dict[int, list[_Entry]] = {}

    def __enter__(self) -> None:
        if is_being_compiled():
            return
        name = _encode_name(self._name)
        caller = sys._getframe(1)
        owner = find_resumable_owner(caller)
        if owner is None:
            entries = self._entries_by_thread.setdefault(get_ident(), [])
        else:
            entries = self._entries_by_frame.setdefault(id(owner), [])
            if _frames.may_suspend(caller) and _frames.may_suspend(owner):
                entries.append(_SuspendingBlock(name, owner))
                return
        enclosing = _resume_blocks(_find_enclosing_blocks(caller)) if _open_blocks else ()
        entries.append((region_enter(name), enclosing))

    def __exit__(self, *_: object) -> None:
        if is_being_compiled():
            return
        entry = self._pop_frame_entry(sys._getframe().f_back) if self._entries_by_frame else None
        if entry is None:
            entries = self._entries_by_thread.get(get_ident())
            if not entries:
                return
            entry = entries.pop()
        # `isinstance` is faster when its answer is yes, so it asks for the common case.
        if not isinstance(entry, tuple):
            entry.end()
            return
        token, enclosing = entry
        region_leave(token)
        if enclosing:
            _suspend_blocks(enclosing)

    def _pop_frame_entry(self, caller: FrameType | None) -> _Entry | None:
        """Pops the entry of the caller's frame. Returns None if the entry to end is the thread's instead."""
        frame_id = id(find_resumable_owner(caller))
        if frame_id not in self._entries_by_frame:
            if self._entries_by_thread.get(get_ident()):
                return None
            # One function has called `__enter__` by hand and another is calling `__exit__`, so the best guess
            # is the frame that was added last.
            frame_id = next(reversed(list(self._entries_by_frame)), frame_id)
        entries = self._entries_by_frame.get(frame_id)
        entry = entries.pop() if entries else None
        if not entries:
            self._entries_by_frame.pop(frame_id, None)
        return entry

    def __call__(self, function: Function) -> Function:
        if is_being_compiled():
            return function
        name = _encode_name(self._name)

        def make_scope() -> AbstractContextManager[Interceptor]:
            if is_being_compiled():
                return nullcontext(pass_through)
            if _frames.is_context_manager(sys._getframe(1)):
                return _ContextManagerCall(self)
            return _ResumableCall(name)

        def function_wrapper(*arguments: Any, **keywords: Any) -> Any:
            if is_being_compiled():
                return function(*arguments, **keywords)
            enclosing = _resume_blocks(_find_enclosing_blocks(sys._getframe())) if _open_blocks else None
            token = region_enter(name)
            try:
                return function(*arguments, **keywords)
            finally:
                region_leave(token)
                if enclosing:
                    _suspend_blocks(enclosing)

        return wrap_resumable(function, make_scope) or finish_wrapper(function_wrapper, function)


class _ContextManagerCall:
    """The scope of a decorated generator that contextlib runs as a context manager.

    The region stays open across the generator's `yield`, so that it includes its user's `with` block.
    """

    def __init__(self, decorator: region) -> None:
        self._region = decorator

    def __enter__(self) -> Interceptor:
        self._region.__enter__()
        return pass_through

    def __exit__(self, *_: object) -> None:
        self._region.__exit__()
