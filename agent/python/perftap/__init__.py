"""Open and close measured windows on a running job.

A *window* is one measured period of a job. An *agent* is the thread that does the measuring, and a *session*
is a named group of agents that obey the same commands. A *region* is a part of the program that has its own
figures.

Inside the job, start an agent and name the program's parts::

    perftap.init("train")
    with perftap.region("step"):
        ...

Measure a block, and read its window, which a notebook also displays::

    with perftap.window() as w:
        ...
    pandas.DataFrame(w.lines())

From any other process, take a window and read it::

    recording = perftap.Session("train").record(seconds=10)
    pandas.DataFrame(recording.functions())

See where a job is stuck, which needs no agent::

    print(perftap.dump(pid))
"""

from . import instruction_counter
from ._counters import Count, Counters, Counts, count
from ._dump import Dump, dump
from ._errors import Error, NoAnswer, NoSession, Unavailable, UsageError
from ._inside import init, shutdown, start, stop, window
from ._recording import Recording, read
from ._regions import region
from ._session import Session, sessions

__all__ = [
    "Count",
    "Counters",
    "Counts",
    "Dump",
    "Error",
    "NoAnswer",
    "NoSession",
    "Recording",
    "Session",
    "Unavailable",
    "UsageError",
    "count",
    "dump",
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
