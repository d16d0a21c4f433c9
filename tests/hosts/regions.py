"""Does known amounts of work in regions. It takes some of the commands of regions.c, and answers like it.

A command is the name of a function here, which receives the rest of the line.
"""

import asyncio
import contextlib
import ctypes
import mmap
import multiprocessing
import sys

import perftap

watched = ctypes.c_long()


def work(pages):
    """Causes one page fault for each page, and one store to `watched` for every five pages."""
    with mmap.mmap(-1, pages * 4096, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_NOHUGEPAGE)
        for page in range(pages):
            memory[page * 4096] = 1
    for _ in range(pages // 5):
        watched.value = 1


@perftap.region("inner")
def inner(pages):
    work(pages)
    with perftap.region("leaf"):
        work(500)


def nest(_=None):
    for _ in range(3):
        with perftap.region("outer"):
            work(1000)
            inner(2000)
            inner(250)


def unwind(_):
    """Raises an exception through a region, while a generator's region is suspended inside it."""

    @perftap.region("forgotten")
    def generator():
        yield

    @perftap.region("after")
    async def coroutine():
        await asyncio.sleep(0)

    with perftap.region("outer"):
        with contextlib.suppress(KeyError), perftap.region("doomed"):
            suspended = generator()
            next(suspended)
            raise KeyError
        asyncio.run(coroutine())


def window(label):
    with perftap.window(label):
        nest()


def pool(method):
    # Leaving the block kills the workers.
    with multiprocessing.get_context(method).Pool(2) as workers:
        workers.map(nest, range(2))


def annotate(_):
    import nvtx

    with nvtx.annotate("outer", domain="library"):
        work(1000)
        transfer = nvtx.start_range("transfer")
        nvtx.push_range("inner")
        work(2000)
        nvtx.mark("here")
        nvtx.pop_range()
    work(500)
    nvtx.end_range(transfer)


if __name__ == "__main__":
    verbs = {"init": perftap.init, "start": perftap.start}
    verbs |= {"stop": lambda _: perftap.stop(), "shutdown": lambda _: perftap.shutdown()}
    print("ready", flush=True)
    for line in sys.stdin:
        verb, _, text = line.strip().partition(" ")
        if verb == "address":
            print(hex(ctypes.addressof(watched)), flush=True)
        else:
            (verbs | globals())[verb](text)
            print("done", flush=True)
