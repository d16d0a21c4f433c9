"""The shared library, as perftap.h declares it."""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, c_char_p, c_double, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from ._errors import Error, NoAnswer, NoSession, Unavailable, UsageError

_NAME = "libperftap.so"

_ERRORS: dict[int, type[Error]] = {
    -2: UsageError,
    -3: NoSession,
    -4: NoAnswer,
    -5: Unavailable,
    -6: UsageError,
}


class RawCount(ctypes.Structure):
    _fields_ = [("why", c_char_p), ("value", c_uint64), ("share_of_time", c_double), ("is_user_only", c_int)]


def _load() -> ctypes.CDLL:
    try:
        # The one that `perftap run` has preloaded, so that the process has one agent.
        return ctypes.CDLL(_NAME, mode=os.RTLD_NOLOAD)
    except OSError:
        return ctypes.CDLL(str(Path(__file__).with_name(_NAME)))


_releasing = _load()
# Letting go of the GIL would cost a region more than its own work, and let other threads in.
_holding = ctypes.PyDLL(_NAME, handle=_releasing._handle)


def _check(status: Any, *_: Any) -> Any:
    if status < 0:
        raise _ERRORS.get(status, Error)(_last_error().decode())


def _declare(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = library[f"perftap_{name}"]
    function.restype, function.argtypes = result, arguments
    if result is c_int:
        function.errcheck = _check
    return function


def encode(text: str | None) -> bytes | None:
    return None if text is None else text.replace("\0", "\\0").encode(errors="replace")


_last_error = _declare(_holding, "last_error", c_char_p)
init = _declare(_releasing, "init", c_int, c_char_p)
shutdown = _declare(_releasing, "shutdown", None)
start = _declare(_releasing, "start", c_int, c_char_p)
stop = _declare(_releasing, "stop", c_int)
window_open = _declare(_releasing, "window_open", c_int, c_char_p, POINTER(c_uint64))
window_close = _declare(_releasing, "window_close", c_int, c_uint64)
region_enter = _declare(_holding, "region_enter", c_uint64, c_char_p)
region_leave = _declare(_holding, "region_leave", None, c_uint64)
if hasattr(_holding, "perftap_region_suspend"):
    region_suspend = _declare(_holding, "region_suspend", c_uint64, c_uint64, c_int)
    region_resume = _declare(_holding, "region_resume", c_uint64, c_uint64, c_char_p)
    region_discard = _declare(_holding, "region_discard", None, c_uint64)
else:
    # An older `perftap run` has preloaded its library, in which a region stays on its thread's stack.
    def _keep(token: int, _: object) -> int:
        return token

    region_suspend = region_resume = _keep
    region_discard = region_leave
counters_open = _declare(
    _holding, "counters_open", c_int, POINTER(c_char_p), c_size_t, c_int, POINTER(c_void_p)
)
counters_enable = _declare(_holding, "counters_enable", c_int, c_void_p)
counters_disable = _declare(_holding, "counters_disable", c_int, c_void_p, POINTER(RawCount), c_size_t)
counters_close = _declare(_holding, "counters_close", None, c_void_p)
instructions_start = _declare(_holding, "instructions_start", c_int, POINTER(c_void_p))
instructions_end = _declare(_holding, "instructions_end", c_int, c_void_p, POINTER(c_uint64))
