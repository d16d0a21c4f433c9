"""Spends its time in named functions, until it is killed. Its argument is `pure` for Python, or `numpy`."""

import json
import sys


def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def pure():
    fibonacci(22)
    json.loads(json.dumps([{"id": n, "name": str(n)} for n in range(2000)]))


def numpy():
    import numpy as np

    values = np.random.default_rng(0).normal(size=(400, 400))
    hidden = np.tanh(values[:64] @ values)
    np.sort(np.exp(values), axis=1)
    np.fft.fft2(values)
    return hidden.sum()


step = {"pure": pure, "numpy": numpy}[sys.argv[1]]
step()
print("ready", flush=True)
while True:
    step()
