"""Loads the shared library, and declares the functions of perftap.h for ctypes."""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, c_char, c_char_p, c_double, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ._errors import Error, NoAnswer, NoSession, Unavailable, UsageError

_FILE_NAME = "libperftap.so"

# The keys are the PERFTAP_ERROR_ codes. Any other negative result raises a plain `Error`.
_ERRORS_BY_CODE: dict[int, type[Error]] = {
    -2: UsageError,
    -3: NoSession,
    -4: NoAnswer,
    -5: Unavailable,
    -6: UsageError,
}


class RawCount(ctypes.Structure):
    """The `perftap_count` of perftap.h."""

    _fields_ = [("why", c_char_p), ("value", c_uint64), ("share_of_time", c_double), ("is_user_only", c_int)]


class WindowLocation(ctypes.Structure):
    """The `perftap_window_location` of perftap.h."""

    _fields_ = [("number", c_uint32), ("directory", c_char * 4096)]


def _load() -> ctypes.CDLL:
    try:
        # If `perftap run` has preloaded the library, use that copy, so that the process has only one agent.
        return ctypes.CDLL(_FILE_NAME, mode=os.RTLD_NOLOAD)
    except OSError:
        return ctypes.CDLL(str(Path(__file__).with_name(_FILE_NAME)))


_releasing_gil = _load()
# Calls that do not block keep the GIL. Releasing it would cost more than a region does, and would let other
# threads run.
_holding_gil = ctypes.PyDLL(_FILE_NAME, handle=_releasing_gil._handle)


def _raise_on_error(status: Any, *_: Any) -> Any:
    if status < 0:
        raise _ERRORS_BY_CODE.get(status, Error)(_last_error().decode())


def _declare(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    """Returns the function `perftap_NAME`. If its result is an int, a negative one raises an exception."""
    function = library[f"perftap_{name}"]
    function.restype, function.argtypes = result, arguments
    if result is c_int:
        function.errcheck = _raise_on_error
    return function


def encode(text: str | None) -> bytes | None:
    """Converts text to a C string. A NUL is escaped, since it would end the string."""
    return None if text is None else text.replace("\0", "\\0").encode(errors="replace")


_last_error = _declare(_holding_gil, "last_error", c_char_p)
init = _declare(_releasing_gil, "init", c_int, c_char_p)
shutdown = _declare(_releasing_gil, "shutdown", None)
start = _declare(_releasing_gil, "start", c_int, c_char_p)
stop = _declare(_releasing_gil, "stop", c_int)
if hasattr(_releasing_gil, "perftap_window_open_located"):
    window_open = _declare(
        _releasing_gil, "window_open_located", c_int, c_char_p, POINTER(c_uint64), POINTER(WindowLocation)
    )
else:
    # An older `perftap run` has preloaded a library that cannot say where a window is. Its number stays 0.
    _window_open = _declare(_releasing_gil, "window_open", c_int, c_char_p, POINTER(c_uint64))

    def _open_without_location(label: bytes | None, window_id: c_uint64, _: object) -> None:
        _window_open(label, window_id)

    window_open = _open_without_location
window_close = _declare(_releasing_gil, "window_close", c_int, c_uint64)
region_enter = _declare(_holding_gil, "region_enter", c_uint64, c_char_p)
# ctypes passes bytes as a C string anyway, and is faster if it need not check the argument.
region_enter.argtypes = None
# The token is passed like a pointer on both architectures, and ctypes converts a pointer faster.
region_leave = _declare(_holding_gil, "region_leave", None, c_void_p)
if hasattr(_holding_gil, "perftap_region_suspend"):
    region_suspend = _declare(_holding_gil, "region_suspend", c_uint64, c_uint64, c_int)
    region_resume = _declare(_holding_gil, "region_resume", c_uint64, c_uint64, c_char_p)
    region_discard = _declare(_holding_gil, "region_discard", None, c_uint64)
else:
    # An older `perftap run` has preloaded a library that cannot suspend regions. They stay on the thread's
    # stack.
    def _keep_token(token: int, _: object) -> int:
        return token

    region_suspend = region_resume = _keep_token
    region_discard = region_leave
counters_open = _declare(
    _holding_gil, "counters_open", c_int, POINTER(c_char_p), c_size_t, c_int, POINTER(c_void_p)
)
if hasattr(_holding_gil, "perftap_counters_open_cpu"):
    counters_open_cpu = _declare(
        _holding_gil, "counters_open_cpu", c_int, POINTER(c_char_p), c_size_t, c_uint, POINTER(c_void_p)
    )
else:

    def _refuse_cpu(*_: object) -> None:
        raise Unavailable("the `perftap run` that launched this program cannot count a whole CPU; upgrade it")

    counters_open_cpu = _refuse_cpu
counters_enable = _declare(_holding_gil, "counters_enable", c_int, c_void_p)
counters_disable = _declare(_holding_gil, "counters_disable", c_int, c_void_p, POINTER(RawCount), c_size_t)
counters_close = _declare(_holding_gil, "counters_close", None, c_void_p)
instructions_start = _declare(_holding_gil, "instructions_start", c_int, POINTER(c_void_p))
instructions_end = _declare(_holding_gil, "instructions_end", c_int, c_void_p, POINTER(c_uint64))
