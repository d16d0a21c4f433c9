"""Turns the JSON of `perftap report` into flat tables, whose rows are dicts."""

from __future__ import annotations

import html
import os
from typing import Any

from . import _command, _stacks
from ._errors import Error, UsageError
from ._source import Row, Source

# The number of rows in each table of a summary.
_SUMMARY_ROWS = 10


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
    --json`. `stacks` and `summary` read the recording's directory again. A notebook displays the summary.
    """

    _source: Source | None = None
    # These are warnings that only this process knows of.
    _caveats: tuple[str, ...] = ()
    _displayed_text: str | None = None

    def __init__(self, json: Row) -> None:
        self.json = json
        if "output" in json:
            self._source = Source(json["output"])

    def __repr__(self) -> str:
        return f"<Recording of {self._describe()}>"

    def _describe(self) -> str:
        numbers = [window["index"] for window in self.json["windows"]]
        return f"{self.json['session']}: windows {numbers}"

    def _repr_html_(self) -> str:
        # The tables are aligned with spaces, so their lines must not wrap.
        return f'<pre style="white-space: pre; overflow-x: auto">{html.escape(self._display())}</pre>'

    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        printer.text(self._display())

    def _display(self) -> str:
        """Returns the summary, or why there is none. IPython asks once for each format that it knows."""
        if self._displayed_text is not None:
            return self._displayed_text
        try:
            is_final = all(window["complete"] for window in self.json["windows"])
            text = self.summary().rstrip("\n") or repr(self)
        except (Error, OSError) as error:
            return f"{self!r}\n{error}"
        if is_final:
            self._displayed_text = text
        return text

    def summary(self, **options: object) -> str:
        """Returns the text that `perftap report` prints. The options are its flags, such as `by="line"`."""
        windows = self.json["windows"]
        if not windows:
            return ""
        text = self._require_source().read_text(windows, {"top": _SUMMARY_ROWS, **options})
        return "".join(f"Note: {caveat}.\n\n" for caveat in self._caveats) + text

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
        return self._table("functions")

    def script_functions(self) -> list[Row]:
        """Returns a row for each function of Python, JavaScript or the like, the hottest first.

        `self` includes the native code that the function calls.
        """
        return self._table("script_functions")

    def lines(self, frames: str | None = None) -> list[Row]:
        """Returns a row for each source line of each window, the hottest first.

        `frames` is "script" for the lines of Python, whose `self` includes the native code that they call, or
        "native" for those of compiled code. By default they are the script's, if the recording has any.
        """
        if frames is None:
            frames = "script" if self._has_rows("script_lines") else "native"
        if frames not in ("script", "native"):
            raise UsageError(f'lines have frames="script" or frames="native", and not {frames!r}')
        return self._table("script_lines" if frames == "script" else "lines")

    def stacks(self, frames: str | None = None, **filters: object) -> list[Row]:
        """Returns a row for each distinct stack in the threads of one name, the hottest of each window first.

        `stack` has the functions' names, outermost first and joined by ";". `function` is the innermost one,
        with its `file` if it is a script's, and otherwise its `module`. `share` is of the window's samples
        that the filters keep. `frames` is "script", "native" or "all". By default it is "script" if the
        recording has script functions. The filters are those of `perftap export`, such as `region="step"`.
        """
        windows = self.json["windows"]
        if not windows:
            return []
        source = self._require_source()
        if frames is None:
            default = "script" if self._has_rows("script_functions") else None
            filters["frames"] = source.options.get("frames") or default
        else:
            filters["frames"] = frames
        return [
            {**_window_columns(window), **stack}
            for window in source.read_stacks(windows, filters)
            for stack in _stacks.list_stacks(window)
        ]

    def series(self) -> list[Row]:
        """Returns a row for each interval between two flushes of each agent, with a column for each counter.

        A counter's column has its growth in the interval, except that `rss` is what is held at its end and
        `resident-bytes` is the peak so far. `start_ns` and `end_ns` are measured from the window's start.
        """
        rows = []
        for window, series in self._rows_with_window("series"):
            agent = {**_window_columns(window), "host": series["host"], "pid": series["pid"]}
            start_ns = series["start_ns"]
            for index, end_ns in enumerate(series["end_ns"]):
                amounts = {name: values[index] for name, values in series["counters"].items()}
                rows.append({**agent, "start_ns": start_ns, "end_ns": end_ns, **amounts})
                start_ns = end_ns
        return rows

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

    def _table(self, table: str) -> list[Row]:
        """Returns the entries of one list from all windows, each with the columns of its window."""
        return [{**_window_columns(window), **row} for window, row in self._rows_with_window(table)]

    def _rows_with_window(self, table: str) -> list[tuple[Row, Row]]:
        """Returns the entries of one list from all windows, each paired with its window."""
        return [(window, row) for window in self.json["windows"] for row in window.get(table, ())]

    def _has_rows(self, table: str) -> bool:
        return any(window.get(table) for window in self.json["windows"])

    def _require_source(self) -> Source:
        if self._source is None:
            raise UsageError("this Recording does not know its directory; get it from perftap.read")
        return self._source


def read(directory: str | os.PathLike[str], window: int | str | None = None, **options: object) -> Recording:
    """Reads the recording in a directory. `window` selects windows by number or label.

    The options are the long flags of `perftap report`, with underscores for hyphens.
    """
    recording = Recording(_command.run("report", os.fspath(directory), window=window, **options))
    recording._source = Source(directory, window=window, **options)
    return recording
