"""Turns the JSON of `perftap report` into flat tables, whose rows are dicts."""

from __future__ import annotations

import os
from typing import Any

from . import _command

Row = dict[str, Any]


def _scalar_columns(record: Row) -> Row:
    """Returns the fields of a JSON object that are neither objects nor lists."""
    return {name: value for name, value in record.items() if not isinstance(value, (dict, list))}


def _counter_columns(counters: Row, prefix: str = "") -> Row:
    """Returns a column for each counter, which holds its value."""
    return {prefix + name: counter["value"] for name, counter in counters.items()}


def _sample_columns(window: Row, **counts: int | None) -> Row:
    """Returns the given sample counts, or None for each if 0 would wrongly say that the job did nothing."""
    samples = window["samples"]
    was_sampled = samples["count"] > 0 or (samples["status"] == "ok" and not samples["filtered"])
    return {name: count if was_sampled else None for name, count in counts.items()}


def _window_columns(window: Row) -> Row:
    """Returns the columns that identify a window."""
    return {"window": window["index"], "label": window["label"]}


def _task_columns(window: Row, task: Row) -> Row:
    """Returns the figures of a process or a thread."""
    return {
        **_scalar_columns(task),
        **_sample_columns(window, samples=task["samples"]),
        **_counter_columns(task["counters"]),
    }


def _thread_columns(window: Row, process: Row, thread: Row) -> Row:
    """Returns the columns that identify a thread in a window."""
    return {**_window_columns(window), "host": process["host"], "pid": process["pid"], "tid": thread["tid"]}


class Recording:
    """The figures of some windows. Each method returns a list of flat dicts, for `pandas.DataFrame`.

    A figure that was not measured is None. The attribute `json` is the whole output of `perftap report
    --json`.
    """

    def __init__(self, json: Row) -> None:
        self.json = json

    def __repr__(self) -> str:
        numbers = [window["index"] for window in self.json["windows"]]
        return f"<Recording of {self.json['session']}: windows {numbers}>"

    def windows(self) -> list[Row]:
        """Returns a row for each window, with a column for each counter and metric."""
        return [
            {
                **_window_columns(window),
                **{name: value for name, value in _scalar_columns(window).items() if name != "index"},
                **_sample_columns(window, samples=window["samples"]["count"]),
                **_counter_columns(window["counters"]),
                **window["metrics"],
                **{f"{name}_margin": margin for name, margin in window["metric_margins"].items()},
                "warnings": "\n".join(window["warnings"]),
            }
            for window in self.json["windows"]
        ]

    def counters(self) -> list[Row]:
        """Returns a row for each counter of each window, with its status, and `why` if it has no value."""
        return [
            {**_window_columns(window), "counter": name, "unit": None, "why": None, **counter}
            for window in self.json["windows"]
            for name, counter in window["counters"].items()
        ]

    def functions(self) -> list[Row]:
        """Returns a row for each function of each window, the hottest first.

        `self` counts the samples in the function's own machine code. For Python or JavaScript functions, use
        `script_functions`.
        """
        return [
            {**_window_columns(window), **function}
            for window, function in self._rows_with_window("functions")
        ]

    def script_functions(self) -> list[Row]:
        """Returns a row for each function of Python, JavaScript or the like, the hottest first.

        `self` includes the native code that the function calls.
        """
        return [
            {**_window_columns(window), **function}
            for window, function in self._rows_with_window("script_functions")
        ]

    def processes(self) -> list[Row]:
        """Returns a row for each process of each window."""
        return [
            {**_window_columns(window), **_task_columns(window, process)}
            for window, process in self._rows_with_window("processes")
        ]

    def threads(self) -> list[Row]:
        """Returns a row for each thread of each window, under its last name. See also `thread_names`."""
        return [
            {**_thread_columns(window, process, thread), **_task_columns(window, thread)}
            for window, process in self._rows_with_window("processes")
            for thread in process["threads"]
        ]

    def thread_names(self) -> list[Row]:
        """Returns a row for each name of each thread, with the samples that it had under that name."""
        return [
            {**_thread_columns(window, process, thread), **name}
            for window, process in self._rows_with_window("processes")
            for thread in process["threads"]
            for name in thread["names"]
        ]

    def regions(self) -> list[Row]:
        """Returns a row for each region of each window.

        The columns with the prefix `self_` leave out the region's children, and the others include them.
        `has_estimates` says that some event of the region was multiplexed.
        """
        return [
            {
                **_window_columns(window),
                "path": "/".join(region["path"]),
                "name": region["path"][-1],
                "depth": len(region["path"]) - 1,
                **_scalar_columns(region),
                **_sample_columns(window, samples=region["samples"], self_samples=region["self_samples"]),
                **({} if region.get("has_all_samples", True) else {"samples": None, "self_samples": None}),
                "has_estimates": any(count["status"] == "scaled" for count in region["counters"].values()),
                **_counter_columns(region["counters"]),
                **_counter_columns(region["self_counters"], "self_"),
            }
            for window, region in self._rows_with_window("regions")
        ]

    def _rows_with_window(self, table: str) -> list[tuple[Row, Row]]:
        """Returns the entries of one list from all windows, each paired with its window."""
        return [(window, row) for window in self.json["windows"] for row in window[table]]


def read(directory: str | os.PathLike[str], window: int | str | None = None, **options: object) -> Recording:
    """Reads the recording in a directory. `window` selects windows by number or label.

    The options are the long flags of `perftap report`, with underscores for hyphens.
    """
    return Recording(_command.run("report", os.fspath(directory), window=window, **options))
