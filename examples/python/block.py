"""Measures a block of its own code, and shows the window's lines, stacks and counters with pandas."""

import math
import os

import pandas
import perftap


def is_prime(number: int) -> bool:
    for divisor in range(2, math.isqrt(number) + 1):
        if number % divisor == 0:
            return False
    return True


perftap.init(os.environ.get("PERFTAP_SESSION", "block"))
with perftap.window("primes") as w:
    primes = [number for number in range(2, 400_000) if is_prime(number)]

# In a notebook, `w` on a line of its own displays this.
print(w.summary(top=5))
print(pandas.DataFrame(w.lines())[["function", "line", "self"]].head().to_string(index=False))
print(pandas.DataFrame(w.stacks())[["stack", "share"]].head().to_string(index=False))
print(pandas.DataFrame(w.series())[["end_ns", "task-clock", "page-faults"]].to_string(index=False))
