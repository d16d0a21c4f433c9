"""Spends 1.2 s of CPU time on three lines of `main`: 3 parts and 1 part in native code, and 2 parts in a call."""

import time

PART = 100_000


def helper() -> None:
    sum(range(2 * PART))


def main() -> None:
    # The line without code.
    while time.process_time() < 1.2:
        sum(range(3 * PART))  # Three parts.
        sum(range(PART))  # One part.
        helper()  # The call.
    print("done")  # The end of main.


main()
