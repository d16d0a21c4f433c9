"""Regions, in functions, coroutines and generators.

The library keeps a stack of regions for each thread, and charges the thread's counters and samples to
it. A coroutine or a generator shares its thread, so its regions are on that stack only while it is known
to run. A decorator sees each of its steps. A `with` block that awaits or yields sees none, so it is on the
stack only around the regions inside it, and has a wall time but no counters.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from threading import get_ident
from types import FrameType
from typing import Any, Union, cast

from . import _frames
from ._decorating import Function, unchanged, wrap_resumable
from ._library import encode, region_discard, region_enter, region_leave, region_resume, region_suspend

# Why a region is suspended, as perftap.h numbers it.
_WAITING, _YIELDED, _UNOBSERVED = range(3)


class _Block:
    """An open `with` block that awaits or yields."""

    __slots__ = ("code", "frame_id", "handle", "is_open", "name", "token")

    def __init__(self, name: bytes | None, frame: FrameType) -> None:
        # Holding the frame itself would keep an abandoned generator from being collected.
        self.frame_id, self.code = id(frame), frame.f_code
        self.name, self.is_open = name, True
        self.token: int | None = None
        outer = _resume(_blocks_around(frame))
        self.handle = region_suspend(region_enter(name), _UNOBSERVED)
        _suspend(outer)
        _blocks.setdefault(self.frame_id, []).append(self)

    def end(self) -> None:
        self.is_open = False
        if self.token is None:
            region_discard(self.handle)
        else:
            region_leave(self.token)
        siblings = _blocks.get(self.frame_id, [])
        if self in siblings:
            siblings.remove(self)
            if not siblings:
                del _blocks[self.frame_id]


# By the id of the frame that has them, outermost first. A forked child begins outside all regions.
_blocks: dict[int, list[_Block]] = {}
os.register_at_fork(after_in_child=_blocks.clear)


def _blocks_around(frame: FrameType | None) -> list[_Block]:
    """Those of the frame and its callers that are not on the thread's stack, innermost first."""
    found: list[_Block] = []
    while _blocks and frame is not None:
        for block in reversed(_blocks.get(id(frame), ())):
            if block.code is frame.f_code:
                if block.token is not None:
                    return found
                found.append(block)
        frame = frame.f_back
    return found


def _resume(blocks: list[_Block]) -> list[_Block]:
    """Returns those that it has put on the thread's stack."""
    resumed = [block for block in blocks if block.is_open and block.token is None]
    for block in reversed(resumed):
        block.token = region_resume(block.handle, block.name)
    return resumed


def _suspend(blocks: Sequence[_Block]) -> None:
    for block in blocks:
        if block.is_open:
            block.handle, block.token = region_suspend(block.token, _UNOBSERVED), None


class _Call:
    """One call of a decorated coroutine or generator."""

    __slots__ = ("handle", "name")

    def __init__(self, name: bytes | None) -> None:
        self.name = name
        self.handle: int | None = None

    def __enter__(self) -> Callable[[Any, bool], Any]:
        return functools.partial(_Steps, self)

    def __exit__(self, *_: object) -> None:
        if self.handle is not None:
            region_discard(self.handle)


class _Steps:
    """Stands in for a generator or a coroutine, and has the region on the stack during each of its steps."""

    __slots__ = ("_blocks", "_call", "_is_awaited", "_steps")

    def __init__(self, call: _Call, steps: Any, is_awaited: bool) -> None:
        self._call, self._steps, self._is_awaited = call, steps, is_awaited
        # What awaits a coroutine never changes, and is not among its callers while it is being cancelled.
        self._blocks = _blocks_around(sys._getframe()) if is_awaited else None

    def __iter__(self) -> Iterator[Any]:
        return self

    __await__ = __iter__

    def __next__(self) -> Any:
        return self._step(self._steps.send, None)

    def send(self, value: Any) -> Any:
        return self._step(self._steps.send, value)

    def throw(self, *error: Any) -> Any:
        return self._step(self._steps.throw, *error)

    def close(self) -> None:
        # The collector may call this from anywhere, so the region is not put inside those that are open there.
        self._steps.close()

    def _step(self, method: Callable[..., Any], *arguments: Any) -> Any:
        call, reason = self._call, _YIELDED
        outer = _resume(_blocks_around(sys._getframe(1)) if self._blocks is None else self._blocks)
        handle, call.handle = call.handle, None
        token = region_enter(call.name) if handle is None else region_resume(handle, call.name)
        try:
            yielded = method(*arguments)
            if self._is_awaited:
                reason = _WAITING
            return yielded
        finally:
            call.handle = region_suspend(token, reason)
            _suspend(outer)


# A block that may be suspended, or else a region's token with the blocks that were resumed around it.
_Entry = Union[_Block, tuple[int, Sequence[_Block]]]


class region:
    """A named part of the program: a context manager, or a decorator.

    Each asyncio task and each generator has its own regions. As a decorator of a coroutine or a
    generator, it counts and samples only while that runs. A `with` block that awaits or yields has
    calls and wall time, but no counters or samples of its own.
    """

    __slots__ = ("_by_frame", "_by_thread", "_name")

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError('a region needs a name, as in perftap.region("step")')
        self._name = encode(name)
        # The open entries of plain functions, and those of coroutines and generators by their frame's id.
        self._by_thread: dict[int, list[_Entry]] = {}
        self._by_frame: dict[int, list[_Entry]] = {}

    def __enter__(self) -> None:
        caller = sys._getframe(1)
        owner = _frames.resumable_owner(caller)
        if owner is None:
            entries = self._by_thread.setdefault(get_ident(), [])
        else:
            entries = self._by_frame.setdefault(id(owner), [])
            if _frames.may_suspend(caller) and _frames.may_suspend(owner):
                entries.append(_Block(self._name, owner))
                return
        outer = _resume(_blocks_around(caller)) if _blocks else ()
        entries.append((region_enter(self._name), outer))

    def __exit__(self, *_: object) -> None:
        entry = self._pop_frames_entry(sys._getframe().f_back) if self._by_frame else None
        if entry is None:
            entries = self._by_thread.get(get_ident())
            if not entries:
                return
            entry = entries.pop()
        if isinstance(entry, _Block):
            entry.end()
            return
        token, outer = entry
        region_leave(token)
        if outer:
            _suspend(outer)

    def _pop_frames_entry(self, caller: FrameType | None) -> _Entry | None:
        """Returns None if the entry to end is the thread's."""
        key = id(_frames.resumable_owner(caller))
        if key not in self._by_frame:
            if self._by_thread.get(get_ident()):
                return None
            # One function has entered it by hand, and another leaves it.
            key = next(reversed(list(self._by_frame)), key)
        entries = self._by_frame.get(key)
        entry = entries.pop() if entries else None
        if not entries:
            self._by_frame.pop(key, None)
        return entry

    def __call__(self, function: Function) -> Function:
        name = self._name

        def scope(wrapper: FrameType) -> AbstractContextManager[Callable[[Any, bool], Any]]:
            return _WholeCall(self) if _frames.is_context_manager(wrapper) else _Call(name)

        def call(*arguments: Any, **keywords: Any) -> Any:
            outer = _resume(_blocks_around(sys._getframe())) if _blocks else None
            token = region_enter(name)
            try:
                return function(*arguments, **keywords)
            finally:
                region_leave(token)
                if outer:
                    _suspend(outer)

        return wrap_resumable(function, scope) or cast(Function, functools.wraps(function)(call))


class _WholeCall:
    """For a generator that contextlib has made a context manager: the region includes its user's block."""

    def __init__(self, whole: region) -> None:
        self._region = whole

    def __enter__(self) -> Callable[[Any, bool], Any]:
        self._region.__enter__()
        return unchanged

    def __exit__(self, *_: object) -> None:
        self._region.__exit__()
