"""Windows as flat records."""

from __future__ import annotations

import os
from typing import Any

from . import _command

Row = dict[str, Any]


def _scalars(record: Row) -> Row:
    return {name: value for name, value in record.items() if not isinstance(value, (dict, list))}


def _values(counters: Row, prefix: str = "") -> Row:
    return {prefix + name: counter["value"] for name, counter in counters.items()}


def _samples(window: Row, **counts: int | None) -> Row:
    samples = window["samples"]
    was_sampled = samples["count"] > 0 or (samples["status"] == "ok" and not samples["filtered"])
    return {name: count if was_sampled else None for name, count in counts.items()}


def _key(window: Row) -> Row:
    return {"window": window["index"], "label": window["label"]}


def _task(window: Row, task: Row) -> Row:
    return {**_scalars(task), **_samples(window, samples=task["samples"]), **_values(task["counters"])}


def _thread_key(window: Row, process: Row, thread: Row) -> Row:
    return {**_key(window), "host": process["host"], "pid": process["pid"], "tid": thread["tid"]}


class Recording:
    """Some windows. Each method gives a list of flat dicts, as `pandas.DataFrame` takes.

    What was not measured is None. `json` is all that `perftap report --json` says.
    """

    def __init__(self, json: Row) -> None:
        self.json = json

    def __repr__(self) -> str:
        return f"<Recording of {self.json['session']}: windows {[w['index'] for w in self.json['windows']]}>"

    def windows(self) -> list[Row]:
        """A row for each window, with a column for each counter and metric."""
        return [
            {
                **_key(window),
                **{name: value for name, value in _scalars(window).items() if name != "index"},
                **_samples(window, samples=window["samples"]["count"]),
                **_values(window["counters"]),
                **window["metrics"],
                **{f"{name}_margin": margin for name, margin in window["metric_margins"].items()},
                "warnings": "\n".join(window["warnings"]),
            }
            for window in self.json["windows"]
        ]

    def counters(self) -> list[Row]:
        """A row for each counter of each window, with its status and why it has no value."""
        return [
            {**_key(window), "counter": name, "unit": None, "why": None, **counter}
            for window in self.json["windows"]
            for name, counter in window["counters"].items()
        ]

    def functions(self) -> list[Row]:
        """A row for each function of each window, the hottest first.

        `self` is the time in its own machine code. For Python or JavaScript, use `script_functions`.
        """
        return [{**_key(window), **function} for window, function in self._each("functions")]

    def script_functions(self) -> list[Row]:
        """A row for each function of Python, JavaScript or the like, the hottest first.

        `self` includes the native code that the function calls.
        """
        return [{**_key(window), **function} for window, function in self._each("script_functions")]

    def processes(self) -> list[Row]:
        """A row for each process of each window."""
        return [{**_key(window), **_task(window, own)} for window, own in self._each("processes")]

    def threads(self) -> list[Row]:
        """A row for each thread of each window, under its last name. See `thread_names` for the others."""
        return [
            {**_thread_key(window, own, thread), **_task(window, thread)}
            for window, own in self._each("processes")
            for thread in own["threads"]
        ]

    def thread_names(self) -> list[Row]:
        """A row for each name that each thread was sampled under, with its samples under that name."""
        return [
            {**_thread_key(window, own, thread), **named}
            for window, own in self._each("processes")
            for thread in own["threads"]
            for named in thread["names"]
        ]

    def regions(self) -> list[Row]:
        """A row for each region of each window. The columns without `self_` include its children."""
        return [
            {
                **_key(window),
                "path": "/".join(own["path"]),
                "name": own["path"][-1],
                "depth": len(own["path"]) - 1,
                **_scalars(own),
                **_samples(window, samples=own["samples"], self_samples=own["self_samples"]),
                **({} if own.get("has_all_samples", True) else {"samples": None, "self_samples": None}),
                **_values(own["counters"]),
                **_values(own["self_counters"], "self_"),
            }
            for window, own in self._each("regions")
        ]

    def _each(self, table: str) -> list[tuple[Row, Row]]:
        return [(window, row) for window in self.json["windows"] for row in window[table]]


def read(directory: str | os.PathLike[str], window: int | str | None = None, **options: object) -> Recording:
    """Reads a recording, or the windows with one number or label. Options are those of `perftap report`."""
    return Recording(_command.run("report", os.fspath(directory), window=window, **options))
