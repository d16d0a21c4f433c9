"""Runs Python whose stacks are known.

Each line of input names a job and gives the CPU time that it is to use in ms, and is answered with "done".
Most jobs call `via_a` or `via_b` in a shuffled order. Each of those ends in a function of zlib's that the
other never calls, so a sample in zlib proves which Python frames it must have.
"""

import asyncio
import ctypes
import multiprocessing
import os
import random
import struct
import subprocess
import sys
import threading
import time
import zlib

DATA = bytes(4000)
IS_A = [True, True, True, False] * 64
random.Random(1).shuffle(IS_A)


def leaf_a():
    total = 0
    for number in range(40):
        total += number
    return zlib.adler32(DATA)  # line of a


def leaf_b():
    total = 0
    for number in range(40):
        total += number
    return zlib.crc32(DATA)  # line of b


def via_a():
    return leaf_a()


def via_b():
    return leaf_b()


def rounds(ms):
    end = time.thread_time() + ms / 1000
    while time.thread_time() < end:
        yield IS_A


def plain(ms):
    for order in rounds(ms):
        for is_a in order:
            via_a() if is_a else via_b()


def thrice():
    total = 0
    for number in range(100):
        total += number


def once():
    total = 0
    for number in range(100):
        total += number


def split(ms):
    for order in rounds(ms):
        for is_a in order:
            thrice() if is_a else once()


def repeating(function):
    while True:
        yield function()


def generators(ms):
    a, b = repeating(via_a), repeating(via_b)
    for order in rounds(ms):
        for is_a in order:
            next(a if is_a else b)


class Käfer:
    def __init__(self, is_a):
        self.value = via_a() if is_a else via_b()


def callbacks(ms):
    for order in rounds(ms):
        max(order, key=lambda is_a: Käfer(is_a).value)


async def task(function, ms):
    for _ in rounds(ms):
        for _ in range(8):
            for _ in range(20):
                function()
            await asyncio.sleep(0)


async def both_tasks(ms):
    await asyncio.gather(task(via_a, ms), task(via_b, ms))


def coroutines(ms):
    asyncio.run(both_tasks(ms))


def run_all(workers):
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def threads(ms):
    run_all([threading.Thread(target=plain, args=[ms / 2], name=f"loader for shard №{n}") for n in (1, 2)])


def in_forked(ms):
    plain(ms)


def in_spawned(ms):
    plain(ms)


def workers(ms):
    run_all([multiprocessing.get_context("fork").Process(target=in_forked, args=[ms / 2])])
    subprocess.run([sys.executable, __file__, "in_spawned", str(ms / 2)], check=True)


def deep(ms, depth=300):
    return deep(ms, depth - 1) if depth else plain(ms)


def generated(ms):
    """Each function is freed before the next is compiled, which then gets the same addresses."""
    for number, _ in enumerate(rounds(ms)):
        name = "ab"[number % 2]
        source = f"def made_{name}():\n    for _ in range(1000):\n        via_{name}()\n"
        names = {"via_a": via_a, "via_b": via_b}
        exec(source, names)  # noqa: S102
        names.pop(f"made_{name}")()


def bursts(ms):
    for _ in rounds(ms):
        for _ in range(100):
            thrice()
        time.sleep(0.0005)  # line of sleep


def fixed(count):
    for _ in range(int(count)):
        for is_a in IS_A:
            via_a() if is_a else via_b()


def forbid_reading(ms):
    """Gives all threads a seccomp filter that kills the process for `process_vm_readv`."""
    seccomp, read = {"x86_64": (317, 310), "aarch64": (277, 270)}[os.uname().machine]
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, read), (0x06, 0, 0, 0x8000_0000), (0x06, 0, 0, 0x7FFF_0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    libc = ctypes.CDLL(None)
    no_new_privileges, set_filter, all_threads = 38, 1, 1
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.syscall(seccomp, set_filter, all_threads, struct.pack("HP", 4, ctypes.addressof(code))) == 0
    plain(ms)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        globals()[sys.argv[1]](float(sys.argv[2]))
    else:
        print("ready", flush=True)
        for line in sys.stdin:
            job, ms = line.split()
            globals()[job](float(ms))
            print("done", flush=True)
