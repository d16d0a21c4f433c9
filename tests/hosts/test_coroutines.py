"""Tests regions and windows in coroutines and generators. The suite runs this with the wheel installed.

Each test causes a known number of page faults, and checks which regions count them. A region's wall time is
checked against clocks that are read just inside and just outside it.
"""

import asyncio
import contextlib
import gc
import inspect
import os
import threading
import time
import unittest
import weakref

import perftap
from regions import work

OUTPUT = f"perftap-{os.environ['PERFTAP_SESSION']}"


def setUpModule():
    perftap.init()
    work(5)


def last_window():
    return perftap.read(OUTPUT).json["windows"][-1]


def is_measuring():
    return perftap.Session().status()["agents"][0]["state"] == "measuring"


def by_path(window):
    return {"/".join(region["path"]): region for region in window["regions"]}


def measure(body):
    """Calls `body` in a window, and returns the window's regions by path."""
    with perftap.window():
        body()
    return by_path(last_window())


def run_tasks(task, count=4):
    """Returns a function that runs `count` concurrent calls of a coroutine function."""

    async def main():
        await asyncio.gather(*(task() for _ in range(count)))

    return lambda: asyncio.run(main())


@contextlib.contextmanager
def timed(times):
    """Appends the block's duration, in nanoseconds, to `times`."""
    began = time.monotonic_ns()
    yield
    times.append(time.monotonic_ns() - began)


class Case(unittest.TestCase):
    def check(self, regions, expected):
        """`expected` maps each path to its calls and its page faults, or None if it must have no counters."""
        self.assertEqual(
            {path: region["calls"] for path, region in regions.items()},
            {path: calls for path, (calls, _) in expected.items()},
        )
        for path, (_, pages) in expected.items():
            faults = regions[path]["counters"]["page-faults"]
            self.assertEqual(regions[path]["has_all_samples"], pages is not None, path)
            if pages is None:
                self.assertIsNone(faults["value"], path)
                self.assertIn("decorator", faults["why"])
            else:
                # The interpreter faults in some memory of its own.
                self.assertTrue(pages <= faults["value"] < 1.05 * pages + 150, (path, faults))

    def check_wall(self, region, inside, outside):
        # A suspension reads two clocks, and the thread can be preempted between them.
        self.assertLess(0.8 * sum(inside), region["wall_ns"])
        self.assertLess(region["wall_ns"], 1.2 * sum(outside))


class Tasks(Case):
    def test_sibling_tasks_in_with_blocks(self):
        inside, outside, whole = [], [], []
        shared = perftap.region("request")

        async def query():
            with perftap.region("query"):
                await asyncio.sleep(0.1)
                perftap.region("decode")(work)(200)

        async def request():
            with timed(outside), shared, timed(inside):
                with perftap.region("parse"):
                    work(500)
                await query()
                work(1000)

        def serve():
            with timed(whole), perftap.region("serve"):
                run_tasks(request)()

        regions = measure(serve)
        self.check(
            regions,
            {
                "serve": (1, 6800),
                "serve/request": (4, None),
                "serve/request/parse": (4, 2000),
                "serve/request/query": (4, None),
                "serve/request/query/decode": (4, 800),
            },
        )
        self.check_wall(regions["serve/request"], inside, outside)
        self.assertLess(regions["serve"]["wall_ns"], whole[0])
        self.assertIsNone(regions["serve"]["self_counters"]["page-faults"]["value"])
        self.assertIn("awaits or yields", " ".join(last_window()["warnings"]))
        row = next(row for row in perftap.read(OUTPUT).regions() if row["path"] == "serve/request")
        self.assertIsNone(row["samples"])

    def test_decorated_tasks_count_only_their_own_work(self):
        inside, outside = [], []

        @perftap.region("query")
        async def query():
            work(200)
            await asyncio.sleep(0.1)
            return 7

        @perftap.region("request")
        async def request():
            with timed(inside):
                work(500)
                self.assertEqual(await query(), 7)
                work(300)

        async def client():
            with timed(outside):
                await request()
            work(1000)

        regions = measure(run_tasks(client))
        self.check(regions, {"request": (4, 4000), "request/query": (4, 800)})
        self.check_wall(regions["request"], inside, outside)

    def test_samples_go_to_the_task_that_runs(self):
        def spin():
            end = time.thread_time() + 0.7
            while time.thread_time() < end:
                sum(range(10_000))

        async def main():
            waiting = asyncio.ensure_future(perftap.region("waiting")(asyncio.sleep)(0.01))
            await asyncio.sleep(0)
            spin()
            await waiting

        with perftap.window():
            asyncio.run(main())
        window = last_window()
        self.assertGreater(window["samples"]["count"], 100)
        self.assertLess(by_path(window)["waiting"]["samples"], 10)

    def test_a_task_begins_outside_its_creators_regions(self):
        @perftap.region("parent")
        async def parent():
            await asyncio.ensure_future(perftap.region("child")(asyncio.sleep)(0))

        self.check(measure(run_tasks(parent)), {"parent": (4, 0), "child": (4, 0)})

    def test_more_tasks_than_there_may_be_threads(self):
        async def request():
            with perftap.region("request"):
                await asyncio.sleep(0)

        self.check(measure(run_tasks(request, 3000)), {"request": (3000, None)})

    def test_a_cancelled_task_stays_in_its_regions(self):
        @perftap.region("query")
        async def query():
            try:
                await asyncio.Event().wait()
            finally:
                work(500)

        async def request():
            with perftap.region("request"):
                await query()

        async def main():
            task = asyncio.ensure_future(request())
            await asyncio.sleep(0)
            task.cancel()
            with self.assertRaises(asyncio.CancelledError):
                await task

        self.check(measure(run_tasks(main)), {"request": (4, None), "request/query": (4, 2000)})
        self.check(measure(lambda: None), {})

    def test_a_wait_is_clipped_to_the_window(self):
        async def main():
            done = asyncio.Event()

            async def block():
                with perftap.region("block"):
                    await done.wait()

            @perftap.region("call")
            async def call():
                await done.wait()

            tasks = asyncio.gather(block(), block(), call())
            await asyncio.sleep(0.2)
            with perftap.window(), timed(inside):
                await asyncio.sleep(0.05)
            windows.append(last_window())
            with perftap.window():
                done.set()
                await tasks
            windows.append(last_window())

        windows, inside = [], []
        asyncio.run(main())
        for window in windows:
            self.check(by_path(window), {"block": (2, None), "call": (1, 0)})
        self.check_wall(by_path(windows[0])["block"], 2 * inside, [2 * windows[0]["duration_ns"]])

    def test_the_flight_recorder_has_a_wait_too(self):
        async def main():
            with perftap.region("block"):
                session.start(last="10s")
                await asyncio.sleep(0.05)
                return session.snapshot().json["windows"][0]

        session = perftap.Session()
        window = asyncio.run(main())
        with contextlib.suppress(perftap.Error):
            session.stop()
        self.check(by_path(window), {"block": (1, None)})
        self.check_wall(by_path(window)["block"], [50_000_000], [window["duration_ns"]])

    def test_a_wait_that_began_before_the_agent(self):
        async def main():
            perftap.shutdown()
            with perftap.region("block"):
                await asyncio.sleep(0.2)
                perftap.init()
                with perftap.window(), timed(inside):
                    await asyncio.sleep(0.05)

        inside = []
        asyncio.run(main())
        window = last_window()
        self.check(by_path(window), {"block": (1, None)})
        self.check_wall(by_path(window)["block"], inside, [window["duration_ns"]])


@contextlib.contextmanager
def phase(name):
    with perftap.region(name):
        yield


@contextlib.asynccontextmanager
async def connection():
    with perftap.region("connection"):
        await asyncio.sleep(0)
        yield


class Wrappers(Case):
    def test_a_context_manager_holds_its_region_around_its_users_block(self):
        @contextlib.contextmanager
        @perftap.region("decorated")
        def decorated():
            yield

        def body():
            with phase("phase"), decorated(), contextlib.ExitStack() as stack:
                stack.enter_context(perftap.region("stacked"))
                work(500)

        paths = ["phase", "phase/decorated", "phase/decorated/stacked"]
        self.check(measure(body), dict.fromkeys(paths, (1, 500)))

    def test_a_context_manager_holds_its_region_in_tasks_too(self):
        async def request():
            async with connection(), contextlib.AsyncExitStack() as stack:
                stack.enter_context(phase("stacked"))
                with phase("waits"):
                    await asyncio.sleep(0)
                with phase("works"):
                    work(500)
            with perftap.region("after"):
                try:
                    work(200)
                finally:
                    work(100)
            with perftap.region("guarded"):
                try:
                    raise KeyError
                except KeyError:
                    with contextlib.nullcontext():
                        await asyncio.sleep(0)

        self.check(
            measure(run_tasks(request)),
            {
                "connection": (4, None),
                "connection/stacked": (4, None),
                "connection/stacked/waits": (4, None),
                "connection/stacked/works": (4, 2000),
                "after": (4, 1200),
                "guarded": (4, None),
            },
        )
        self.check(measure(lambda: None), {})


class Generators(Case):
    def consume(self, items):
        for _ in items:
            with perftap.region("train"):
                work(1000)

    def test_a_decorated_generator_leaves_out_its_consumer(self):
        @perftap.region("load")
        def load():
            for _ in range(3):
                work(200)
                yield

        def body():
            with timed(whole):
                self.consume(load())

        whole = []
        regions = measure(body)
        self.check(regions, {"load": (1, 600), "train": (3, 3000)})
        self.assertLess(regions["load"]["wall_ns"] + regions["train"]["wall_ns"], whole[0])

    def test_a_block_that_yields_does_not_hold_its_consumer(self):
        def load():
            with perftap.region("load"):
                for _ in range(3):
                    with perftap.region("read"):
                        work(200)
                    yield

        regions = measure(lambda: self.consume(zip(load(), load())))
        self.check(regions, {"load": (2, None), "load/read": (6, 1200), "train": (3, 3000)})
        self.check(measure(lambda: None), {})

    def test_another_thread_may_go_on_with_a_generator(self):
        @perftap.region("load")
        def load():
            with perftap.region("block"):
                yield
                work(500)

        def body():
            items = load()
            next(items)
            thread = threading.Thread(target=list, args=(items,))
            thread.start()
            thread.join()

        self.check(measure(body), {"load": (1, 500), "load/block": (1, None)})
        self.check(measure(lambda: None), {})

    def test_an_asynchronous_generator(self):
        @perftap.region("stream")
        async def stream():
            for _ in range(2):
                await asyncio.sleep(0)
                work(200)
                yield

        async def client():
            async for _ in stream():
                self.consume([None])

        self.check(measure(run_tasks(client)), {"stream": (4, 1600), "train": (8, 8000)})


class Transparency(unittest.TestCase):
    """Checks that a function behaves the same with and without a decorator."""

    DECORATORS = (lambda function: function, perftap.region("r"), perftap.window("w"))

    def test_generators(self):
        class Item:
            pass

        def echo():
            try:
                return (yield (yield Item()))
            except KeyError:
                yield "caught"

        for decorate in self.DECORATORS:
            self.assertTrue(inspect.isgeneratorfunction(decorate(echo)))
            first, second = decorate(echo)(), decorate(echo)()
            self.assertIsNone(weakref.ref(next(first))())
            self.assertEqual(first.send(1), 1)
            self.assertRaisesRegex(StopIteration, "2", first.send, 2)
            next(second)
            self.assertEqual(second.throw(KeyError()), "caught")
            second.close()

    def test_asynchronous_generators(self):
        async def echo():
            try:
                yield (yield)
            except KeyError:
                yield "caught"
            finally:
                await asyncio.sleep(0)
                events.append("closed")

        async def main(function):
            asyncio.get_running_loop().set_exception_handler(lambda _, context: events.append(context))
            kept.append(function())
            await kept[-1].asend(None)
            events.extend([await kept[-1].asend(1), await kept[-1].athrow(KeyError())])

        for decorate in self.DECORATORS:
            self.assertTrue(inspect.isasyncgenfunction(decorate(echo)))
            events, kept = [], []
            asyncio.run(main(decorate(echo)))
            self.assertEqual(events, [1, "caught", "closed"])

    def test_an_abandoned_generator_is_collected(self):
        class Loader:
            def load(self):
                with perftap.region("load"):
                    yield

        loader = Loader()
        loader.items = loader.load()
        next(loader.items)
        loader = weakref.ref(loader)
        gc.collect()
        self.assertIsNone(loader())
        self.assertEqual(measure(lambda: None), {})


class Windows(Case):
    def check_window(self, label, pages):
        self.assertFalse(is_measuring())
        window = last_window()
        self.assertEqual((window["label"], window["complete"]), (label, True))
        self.assertAlmostEqual(window["counters"]["page-faults"]["value"], pages, delta=200)

    def test_a_function_with_no_parentheses(self):
        perftap.window(work)(1000)
        self.check_window(None, 1000)

    def test_a_generator(self):
        @perftap.window("generator")
        def load():
            work(1000)
            yield
            work(2000)

        items = load()
        work(5000)
        list(items)
        self.check_window("generator", 3000)
        next(load())
        self.check_window("generator", 1000)

    def test_overlapping_coroutines_share_a_window_to_the_last_ones_end(self):
        @perftap.window("coroutine")
        async def request():
            for _ in range(next(turns)):
                await asyncio.sleep(0)
            work(1000)

        turns = iter(range(1, 5))
        run_tasks(request)()
        self.check_window("coroutine", 4000)

    def test_an_asynchronous_generator_that_fails(self):
        @perftap.window("stream")
        async def stream():
            yield
            await asyncio.sleep(0)
            work(2000)
            raise KeyError

        async def client():
            async for _ in stream():
                pass

        self.assertRaises(KeyError, run_tasks(client, 1))
        self.check_window("stream", 2000)


if __name__ == "__main__":
    unittest.main()
