"""Turns the stacks of `perftap export --format json` into rows."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from ._source import Row


class _Frame(NamedTuple):
    function: str
    module: str | None
    file: str | None


class _Stack(NamedTuple):
    thread: str
    # The frames are innermost first.
    frames: tuple[_Frame, ...]
    is_whole: bool


_UNKNOWN = _Frame("[unknown]", None, None)


def _list_frames(window: Row) -> list[_Frame]:
    """Returns a frame for each of the window's `functions`. A script's function has its name and file."""
    scripts = {}
    for function in window["script_functions"]:
        for symbol in [function["symbol"], *function.get("other_symbols", [])]:
            scripts[symbol] = function
    frames = []
    for function in window["functions"]:
        script = scripts.get(function["name"])
        if script is None:
            frames.append(_Frame(function["name"], function["module"], None))
        else:
            frames.append(_Frame(script["name"], None, script["file"]))
    return frames


def _fold(stack: _Stack) -> str:
    """Returns the stack's names, outermost first, joined as in folded stacks."""
    names = [] if stack.is_whole else ["[truncated]"]
    for frame in reversed(stack.frames):
        names.append(frame.function.replace(";", ":"))
    return ";".join(names)


def list_stacks(window: Row) -> list[Row]:
    """Returns a row for each distinct stack in the threads of one name, the hottest first."""
    frames = _list_frames(window)
    samples: Counter[_Stack] = Counter()
    weights: Counter[_Stack] = Counter()
    # The export keeps apart the stacks that differ only in their source lines.
    for entry in window["stacks"]:
        stack = _Stack(entry["thread"], tuple(frames[index] for index in entry["frames"]), entry["whole"])
        samples[stack] += entry["samples"]
        weights[stack] += entry["weight"]

    total_weight = sum(weights.values())
    rows = []
    for stack, weight in weights.most_common():
        innermost = stack.frames[0] if stack.frames else _UNKNOWN
        rows.append(
            {
                "thread": stack.thread,
                "stack": _fold(stack),
                **innermost._asdict(),
                "whole": stack.is_whole,
                "samples": samples[stack],
                "share": weight / total_weight if total_weight else None,
            }
        )
    return rows
