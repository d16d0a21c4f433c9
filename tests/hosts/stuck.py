"""Python that waits in known places. The argument names a function, which says "ready" and never returns."""

import asyncio
import ctypes
import os
import queue
import select
import socket
import sys
import threading
import time


def start(function, name=None):
    threading.Thread(target=function, name=name or function.__name__, daemon=True).start()


def ready():
    os.write(1, b"ready\n")


def kinds():
    held = threading.Lock()
    held.acquire()
    one, _other = socket.socketpair()

    def in_sleep():
        secret = "hunter" + str(2)
        time.sleep(100_000 + len(secret))  # sleeps here

    start(in_sleep)
    start(lambda: held.acquire(), "in_lock")
    start(lambda: select.select([one], [], []), "in_select")
    start(lambda: one.recv(1), "in_recv")
    start(lambda: queue.Queue().get(), "in_queue")
    start(lambda: asyncio.run(asyncio.sleep(100_000)), "in_asyncio")
    ready()
    sys.stdin.read()


def gil():
    def poll():
        while True:
            time.sleep(0.001)

    start(poll)
    start(poll)
    ready()
    # A call through PyDLL does not release the lock.
    ctypes.PyDLL(None).sleep(100_000)  # keeps the GIL


def contention():
    def count():
        while True:
            sum(range(1000))

    start(count, "first")
    start(count, "second")
    ready()
    sys.stdin.read()


def event_loop():
    async def handle():
        while True:
            time.sleep(0.03)  # noqa: ASYNC251  # blocks the loop
            await asyncio.sleep(0.005)

    async def tick():
        while True:
            sum(range(20_000))
            await asyncio.sleep(0.002)

    async def serve():
        await asyncio.to_thread(ready)
        await asyncio.gather(handle(), tick())

    asyncio.run(serve())


def loader():
    import torch

    class SlowFiles(torch.utils.data.Dataset):
        def __len__(self):
            return 1_000_000

        def __getitem__(self, index):
            time.sleep(0.02)
            return torch.ones(64)

    model = torch.nn.Linear(64, 64)
    batches = torch.utils.data.DataLoader(SlowFiles(), batch_size=4, num_workers=2)
    for step, batch in enumerate(batches):  # waits for data
        model(batch).sum().backward()
        if step == 0:
            ready()


def gloo():
    import torch
    from torch import distributed

    def save_checkpoint():
        lock = threading.Lock()
        with lock:
            ready()
            lock.acquire()  # deadlocks here

    distributed.init_process_group("gloo")
    distributed.barrier()
    if distributed.get_rank() == 1:
        save_checkpoint()
    distributed.all_reduce(torch.ones(4))  # others wait here


def slow_input():
    import torch
    from torch import distributed

    def load():
        time.sleep(0.3 if distributed.get_rank() == 2 else 0)
        return torch.ones(8, 8)

    distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    for step in range(1_000_000):
        model(load()).sum().backward()
        if step == 2 and distributed.get_rank() == 0:
            ready()


globals()[sys.argv[1]]()
