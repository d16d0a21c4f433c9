"""Finds out whether a coroutine or a generator can be suspended while a `with` block is open.

Python tells a context manager nothing of an `await` or a `yield` in its block, so this reads the bytecode.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from types import CodeType, FrameType

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

# These enter or leave a context manager for their callers, as wrappers and contextlib do.
_DELEGATES = frozenset(
    ["__enter__", "__exit__", "__aenter__", "__aexit__", "enter_context", "enter_async_context"]
)


def is_context_manager(frame: FrameType) -> bool:
    """Whether this is a generator that contextlib runs, so that its `yield` stands for its user's block."""
    caller = frame.f_back
    return (
        bool(frame.f_code.co_flags & _GENERATOR)
        and caller is not None
        and caller.f_code.co_name in _DELEGATES
        and caller.f_globals.get("__name__") == "contextlib"
    )


def resumable_owner(frame: FrameType | None) -> FrameType | None:
    """The coroutine or generator that has the block, if one does, given the caller of `__enter__` or `__exit__`."""
    while frame is not None:
        code = frame.f_code
        if code.co_name not in _DELEGATES:
            if not code.co_flags & _RESUMABLE:
                return None
            if not is_context_manager(frame):
                return frame
        frame = frame.f_back
    return None


def may_suspend(frame: FrameType) -> bool:
    """False if the frame is at the start of a `with` block that has no `await` and no `yield`."""
    return frame.f_lasti not in _unbroken_blocks(frame.f_code)


@functools.lru_cache(maxsize=1024)
def _unbroken_blocks(code: CodeType) -> frozenset[int]:
    """The offsets of the instructions that call `__enter__` for such blocks."""
    instructions = list(dis.get_instructions(code))
    yields = [each.offset for each in instructions if each.opname in ("YIELD_VALUE", "YIELD_FROM")]
    if sys.version_info < (3, 11):
        blocks = [(each.offset, each.argval) for each in instructions if each.opname == "SETUP_WITH"]
        return frozenset(start for start, end in blocks if not any(start < at < end for at in yields))

    # A block is all the code whose exceptions reach its handler, directly or through other handlers.
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def handler(offset: int) -> int | None:
        return next((entry.target for entry in entries if entry.start <= offset < entry.end), None)

    broken: set[int] = set()
    for offset in yields:
        while (target := handler(offset)) is not None and target not in broken:
            broken.add(target)
            offset = target
    return frozenset(
        each.offset
        for before, each, after in zip(instructions, instructions[1:], instructions[2:])
        # Python 3.14 loads `__enter__`, and then calls it.
        if (each.opname == "BEFORE_WITH" or (before.opname, before.argrepr) == ("LOAD_SPECIAL", "__enter__"))
        and handler(after.offset) not in broken
    )
