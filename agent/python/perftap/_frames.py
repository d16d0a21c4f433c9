"""Finds out whether a coroutine or a generator can be suspended while a `with` block is open.

Python does not tell a context manager about an `await` or a `yield` in its block, so this module inspects the
caller's frame and reads its bytecode. A frame is *resumable* if it belongs to a coroutine or a generator.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from types import CodeType, FrameType

_RESUMABLE_FLAGS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR

# Functions with these names enter or exit a context manager on behalf of their caller, as wrappers and
# contextlib do. The `with` block is then the caller's.
_DELEGATING_FUNCTIONS = frozenset(
    ["__enter__", "__exit__", "__aenter__", "__aexit__", "enter_context", "enter_async_context"]
)


def is_context_manager(frame: FrameType) -> bool:
    """Returns whether the frame is a generator that contextlib runs as a context manager.

    The `yield` of such a generator stands for its user's `with` block, and is not a real suspension.
    """
    caller = frame.f_back
    return (
        bool(frame.f_code.co_flags & _GENERATOR_FLAGS)
        and caller is not None
        and caller.f_code.co_name in _DELEGATING_FUNCTIONS
        and caller.f_globals.get("__name__") == "contextlib"
    )


def find_resumable_owner(frame: FrameType | None) -> FrameType | None:
    """Returns the resumable frame that contains a `with` block, or None if a plain function contains it.

    `frame` is the caller of `__enter__` or `__exit__`.
    """
    while frame is not None:
        code = frame.f_code
        if code.co_name not in _DELEGATING_FUNCTIONS:
            if not code.co_flags & _RESUMABLE_FLAGS:
                return None
            if not is_context_manager(frame):
                return frame
        frame = frame.f_back
    return None


def may_suspend(frame: FrameType) -> bool:
    """Returns False only if the frame is entering a `with` block that has no `await` and no `yield`."""
    return frame.f_lasti not in _find_nonsuspending_blocks(frame.f_code)


@functools.lru_cache(maxsize=1024)
def _find_nonsuspending_blocks(code: CodeType) -> frozenset[int]:
    """Returns the offsets of the instructions that enter a `with` block with no `await` and no `yield`."""
    instructions = list(dis.get_instructions(code))
    # An `await` compiles to one of these instructions too.
    yield_offsets = [
        instruction.offset
        for instruction in instructions
        if instruction.opname in ("YIELD_VALUE", "YIELD_FROM")
    ]
    if sys.version_info < (3, 11):
        return _find_by_setup_with(instructions, yield_offsets)
    return _find_by_exception_table(code, instructions, yield_offsets)


def _find_by_setup_with(instructions: list[dis.Instruction], yield_offsets: list[int]) -> frozenset[int]:
    """Finds the blocks before Python 3.11, where the argument of `SETUP_WITH` is the end of its block."""
    entries = set()
    for instruction in instructions:
        if instruction.opname == "SETUP_WITH":
            start, end = instruction.offset, instruction.argval
            if not any(start < offset < end for offset in yield_offsets):
                entries.add(start)
    return frozenset(entries)


def _find_by_exception_table(
    code: CodeType, instructions: list[dis.Instruction], yield_offsets: list[int]
) -> frozenset[int]:
    """Finds the blocks in Python 3.11 and later, where only the exception table shows their extent.

    A block is all the code whose exceptions reach the block's handler, directly or through other handlers.
    """
    table = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]

    def find_handler(offset: int) -> int | None:
        return next((row.target for row in table if row.start <= offset < row.end), None)

    handlers_around_yields: set[int] = set()
    for offset in yield_offsets:
        handler = find_handler(offset)
        while handler is not None and handler not in handlers_around_yields:
            handlers_around_yields.add(handler)
            handler = find_handler(handler)

    entries = set()
    for previous, instruction, following in zip(instructions, instructions[1:], instructions[2:]):
        # Python 3.14 has no `BEFORE_WITH`. It loads `__enter__`, and the next instruction calls it.
        calls_enter = (previous.opname, previous.argrepr) == ("LOAD_SPECIAL", "__enter__")
        enters_block = instruction.opname == "BEFORE_WITH" or calls_enter
        if enters_block and find_handler(following.offset) not in handlers_around_yields:
            entries.add(instruction.offset)
    return frozenset(entries)
