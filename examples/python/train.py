"""A numpy training loop that starts its own agent and marks regions. It trains until it is interrupted.

Start it with `python train.py`, and run `python watch.py` in another terminal.
"""

import contextlib
import os

import numpy as np
import perftap
from numpy.typing import NDArray

Matrix = NDArray[np.float64]


@perftap.region("load")
def load(random: np.random.Generator) -> tuple[Matrix, Matrix]:
    inputs = random.normal(size=(512, 64))
    return inputs, np.sin(inputs[:, :1])


def train() -> None:
    random = np.random.default_rng(0)
    hidden_weights = random.normal(size=(64, 256)) / 8
    output_weights = random.normal(size=(256, 1)) / 16
    while True:
        with perftap.region("step"):
            inputs, targets = load(random)
            with perftap.region("forward"):
                hidden = np.tanh(inputs @ hidden_weights)
                error = (hidden @ output_weights - targets) / len(inputs)
            with perftap.region("backward"):
                hidden_weights -= 0.01 * inputs.T @ (error @ output_weights.T * (1 - hidden**2))
                output_weights -= 0.01 * hidden.T @ error


if __name__ == "__main__":
    perftap.init(os.environ.get("PERFTAP_SESSION", "train"))
    print("training; try: python watch.py", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        train()
