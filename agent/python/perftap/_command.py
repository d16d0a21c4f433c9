"""The `perftap` command, which is the controller."""

from __future__ import annotations

import functools
import json
import logging
import subprocess
from importlib import metadata
from typing import Any

from ._errors import Error, NoAnswer, NoSession, UsageError

_ERRORS: dict[int, type[Error]] = {2: UsageError, 3: NoSession, 4: NoAnswer}


@functools.cache
def _program() -> str:
    """The one that came with this package, whether or not its environment is activated."""
    files = metadata.files("perftap") or []
    return next((str(file.locate()) for file in files if file.parts[-2:] == ("bin", "perftap")), "perftap")


def run(verb: str, *operands: str, **options: object) -> Any:
    """Each option is a flag with its underscores as hyphens. None and False leave it out."""
    line = [_program(), verb, "--json"]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            line.append(flag)
        elif value is not None and value is not False:
            line += [f"{flag}={each}" for each in (value if isinstance(value, (list, tuple)) else [value])]
    line += ["--", *operands] if operands else []
    ran = subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", check=False)
    said = ran.stderr.strip().removeprefix("perftap: ")
    # What is sound in a damaged recording is printed, and its windows say what is not.
    if ran.returncode != 0 and not (verb == "report" and ran.stdout):
        raise _ERRORS.get(ran.returncode, Error)(said)
    if said:
        logging.getLogger("perftap").info("%s", said)
    return json.loads(ran.stdout)
