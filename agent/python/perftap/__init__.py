"""Open and close measured windows on a running job.

Inside the job::

    perftap.init("train")
    with perftap.region("step"):
        ...

From anywhere else::

    recording = perftap.Session("train").record(seconds=10)
    pandas.DataFrame(recording.functions())
"""

from . import instruction_counter
from ._counters import Count, Counters, Counts, count
from ._errors import Error, NoAnswer, NoSession, Unavailable, UsageError
from ._inside import init, shutdown, start, stop, window
from ._recording import Recording, read
from ._regions import region
from ._session import Session, sessions

__all__ = [
    "Count",
    "Counters",
    "Counts",
    "Error",
    "NoAnswer",
    "NoSession",
    "Recording",
    "Session",
    "Unavailable",
    "UsageError",
    "count",
    "init",
    "instruction_counter",
    "read",
    "region",
    "sessions",
    "shutdown",
    "start",
    "stop",
    "window",
]
