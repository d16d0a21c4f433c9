"""Leaves its GPU idle while it loads each batch. It needs pyopencl, and any OpenCL device.

To see where the time goes, run `perftap record --gpu -- python idle_gpu.py`.
"""

import time

import pyopencl as cl  # type: ignore[import-not-found, unused-ignore]

SOURCE = """kernel void train_step(global uint *weight) {
    uint x = *weight;
    for (int i = 0; i < 5000000; i++) x = (x ^ x >> 7) * 1664525 + i;
    *weight = x;
}"""


def load_batch() -> bytes:
    # The sleep stands for a read from a slow file server.
    time.sleep(0.05)
    return bytes(4)


def train() -> None:
    context = cl.create_some_context(interactive=False)
    queue = cl.CommandQueue(context)
    kernel = cl.Kernel(cl.Program(context, SOURCE).build(), "train_step")
    weight = cl.Buffer(context, cl.mem_flags.READ_WRITE, size=4)
    for _ in range(60):
        cl.enqueue_copy(queue, weight, load_batch())
        kernel(queue, (1,), (1,), weight)
        queue.finish()


if __name__ == "__main__":
    train()
