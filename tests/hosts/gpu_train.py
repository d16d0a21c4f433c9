"""An OpenCL job whose loader stalls its device. It takes commands on standard input."""

import multiprocessing
import sys
import time

import perftap
import pyopencl as cl

SOURCE = """kernel void train(global uint *sum) {
    uint x = *sum;
    for (int i = 0; i < 1000000; i++) x = (x ^ x >> 7) * 1664525 + i;
    *sum = x;
}"""


class Model:
    def __init__(self):
        context = cl.create_some_context(interactive=False)
        self.queue = cl.CommandQueue(context)
        self.kernel = cl.Kernel(cl.Program(context, SOURCE).build(), "train")
        self.sum = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=bytearray(4))
        self.kernel.set_args(self.sum)

    def step(self):
        with perftap.region("step"):
            cl.enqueue_nd_range_kernel(self.queue, self.kernel, (1,), (1,))  # the launch
            self.queue.finish()  # the wait


def next_batch():
    time.sleep(0.05)  # the stall


def work(steps):
    model = Model()
    for _ in range(steps):
        model.step()


def main():
    model = None
    print("ready", flush=True)
    for line in sys.stdin:
        verb, count = line.split()
        if verb == "train":
            model = model or Model()
            for _ in range(int(count)):
                with perftap.region("load"):
                    next_batch()
                model.step()
        else:
            # Leaving the block kills the workers, as soon as they have answered.
            with multiprocessing.get_context(verb).Pool(2, maxtasksperchild=1) as pool:
                pool.map(work, [int(count)] * 2, chunksize=1)
        print("done", flush=True)


if __name__ == "__main__":
    main()
