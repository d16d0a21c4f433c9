"""Runs the `perftap` command, to control sessions and to read recordings."""

from __future__ import annotations

import functools
import json
import logging
import subprocess
from importlib import metadata
from typing import Any

from ._errors import Error, NoAnswer, NoSession, UsageError

_ERRORS_BY_EXIT_STATUS: dict[int, type[Error]] = {2: UsageError, 3: NoSession, 4: NoAnswer}


@functools.cache
def _find_program() -> str:
    """Returns the command that was installed with this package, even if its environment is not activated."""
    try:
        files = metadata.files("perftap")
    except metadata.PackageNotFoundError:
        files = None
    for file in files or []:
        if file.parts[-2:] == ("bin", "perftap"):
            return str(file.locate())
    return "perftap"


def _format_option(name: str, value: object) -> list[str]:
    """Returns the command-line arguments for one keyword argument."""
    flag = "--" + name.replace("_", "-")
    if value is None or value is False:
        return []
    if value is True:
        return [flag]
    values = value if isinstance(value, (list, tuple)) else [value]
    return [f"{flag}={item}" for item in values]


def run(verb: str, *operands: str, **options: object) -> Any:
    """Runs `perftap VERB --json` like `read_output`, and returns the JSON that it prints."""
    return json.loads(read_output(verb, *operands, **{**options, "json": True}))


def read_output(verb: str, *operands: str, **options: object) -> str:
    """Runs `perftap VERB`, and returns what it prints.

    Each option becomes a long flag, with hyphens for its underscores. A value of None or False leaves the
    flag out, and a list or tuple repeats it.
    """
    command = [_find_program(), verb]
    for name, value in options.items():
        command += _format_option(name, value)
    if operands:
        command += ["--", *operands]
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", check=False
    )
    message = result.stderr.strip().removeprefix("perftap: ")
    # These verbs fail on a damaged recording or a silent node, but still print the other parts, with warnings
    # about the rest.
    has_report = verb in ("report", "export", "dump") and bool(result.stdout)
    if result.returncode != 0 and not has_report:
        raise _ERRORS_BY_EXIT_STATUS.get(result.returncode, Error)(message)
    if message:
        logging.getLogger("perftap").info("%s", message)
    return result.stdout
