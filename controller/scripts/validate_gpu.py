"""Checks `perftap run --gpu` on this machine's GPU against the framework's own profiler.

Run it with a Python that has PyTorch for CUDA or ROCm, or pyopencl, and with nothing else on the GPU. It starts the
same small job with and without perftap, and prints a line for each check and each cost. The exit status is 1 if a
check has failed.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STEPS = 20
COPIED_BYTES = 12_345_678
LAUNCHES = 2000
TOLERANCE = 0.05


class Torch:
    """A small training job."""

    def __init__(self) -> None:
        torch = self.torch = importlib.import_module("torch")
        torch.manual_seed(0)
        layers = [layer for _ in range(4) for layer in (torch.nn.Linear(2048, 2048), torch.nn.GELU())]
        self.model = torch.nn.Sequential(*layers).cuda()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.batch = torch.randn(1024, 2048, device="cuda")
        self.small = torch.zeros(1, device="cuda")
        self.host = torch.zeros(COPIED_BYTES, dtype=torch.uint8)
        self.graph = torch.cuda.CUDAGraph()
        self.small.add_(1)
        with torch.cuda.graph(self.graph):
            for _ in range(100):
                self.small.add_(1)

    def describe(self) -> str:
        version = self.torch.version
        runtime = f"ROCm {version.hip}" if version.hip else f"CUDA {version.cuda}"
        return f"{self.torch.cuda.get_device_name()}, PyTorch {self.torch.__version__}, {runtime}"

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.batch).square().mean().backward()
        self.optimizer.step()
        self.torch.cuda.synchronize()

    def launch_small_kernels(self) -> None:
        for _ in range(LAUNCHES):
            self.small.add_(1)
        self.torch.cuda.synchronize()

    def replay_graphs(self) -> None:
        for _ in range(LAUNCHES // 100):
            self.graph.replay()
        self.torch.cuda.synchronize()

    def copy(self) -> None:
        self.host.cuda().cpu()

    def checksum(self) -> float:
        return float(sum(weights.double().sum().item() for weights in self.model.parameters()))

    def free_bytes(self) -> int | None:
        return int(self.torch.cuda.mem_get_info()[0])

    def profile(self) -> list[tuple[int, int]]:
        """Returns the calls and the nanoseconds of each kernel in `STEPS` steps."""
        profiler = self.torch.profiler
        warnings.filterwarnings("ignore", module="torch.profiler")
        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(STEPS):
                self.step()
        kernels = []
        for event in profile.key_averages():
            is_on_device = event.device_type == self.torch.autograd.DeviceType.CUDA
            if is_on_device and not event.key.startswith(("Memcpy", "Memset")):
                kernels.append((event.count, round(event.device_time_total * 1000)))
        return kernels


class OpenCl:
    """A job that has one kernel, whose times the runtime's events give."""

    SOURCE = """kernel void work(global uint *sum, int count) {
        uint x = *sum;
        for (int i = 0; i < count; i++) x = (x ^ x >> 7) * 1664525 + i;
        *sum = x;
    }"""

    def __init__(self) -> None:
        cl = self.cl = importlib.import_module("pyopencl")
        context = cl.create_some_context(interactive=False)
        self.queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self.kernel = cl.Kernel(cl.Program(context, self.SOURCE).build(), "work")
        self.sum = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=bytearray(4))
        self.host = bytearray(COPIED_BYTES)
        self.buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, COPIED_BYTES)

    def describe(self) -> str:
        return f"{self.queue.device.name}, {self.queue.device.platform.name}, pyopencl {self.cl.VERSION_TEXT}"

    def launch(self, count: int, times: int) -> Any:
        self.kernel.set_args(self.sum, count.to_bytes(4, sys.byteorder))
        for _ in range(times):
            event = self.cl.enqueue_nd_range_kernel(self.queue, self.kernel, (1,), (1,))
        self.queue.finish()
        return event

    def step(self) -> Any:
        return self.launch(1_000_000, 1)

    def launch_small_kernels(self) -> None:
        self.launch(0, LAUNCHES)

    def copy(self) -> None:
        self.cl.enqueue_copy(self.queue, self.buffer, self.host)
        self.cl.enqueue_copy(self.queue, self.host, self.buffer)

    def checksum(self) -> float:
        value = bytearray(4)
        self.cl.enqueue_copy(self.queue, value, self.sum)
        return int.from_bytes(value, sys.byteorder)

    def free_bytes(self) -> int | None:
        return None

    def profile(self) -> list[tuple[int, int]]:
        events = [self.step() for _ in range(STEPS)]
        return [(len(events), sum(event.profile.end - event.profile.start for event in events))]


FRAMEWORKS: dict[str, type[Torch | OpenCl]] = {"torch": Torch, "pyopencl": OpenCl}


def next_batch() -> None:
    time.sleep(0.03)


def median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(15):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def serve(framework: str) -> None:
    """This is the job. It answers each command on its standard input with a line of JSON."""
    job = FRAMEWORKS[framework]()

    def steps(prepare: Callable[[], None] = lambda: None) -> None:
        for _ in range(STEPS):
            prepare()
            job.step()

    def costs() -> dict[str, float]:
        microseconds = {"step": median_seconds(job.step) * 1e6}
        microseconds["launch"] = median_seconds(job.launch_small_kernels) * 1e6 / LAUNCHES
        if isinstance(job, Torch):
            microseconds["graph node"] = median_seconds(job.replay_graphs) * 1e6 / LAUNCHES
        return microseconds

    def spawn() -> None:
        command = [sys.executable, __file__, "--serve", framework]
        subprocess.run(command, input=b"steps\n", stdout=subprocess.DEVNULL, check=True)

    own: dict[str, Callable[[], object]] = {"steps": steps, "costs": costs, "spawn": spawn}
    own["stall"] = lambda: steps(next_batch)
    for line in sys.stdin:
        command = line.strip()
        print(json.dumps((own.get(command) or getattr(job, command))()), flush=True)


class Job:
    """A process that runs `serve`, under perftap if that is given."""

    def __init__(self, framework: str, perftap: str | None, directory: str) -> None:
        self.perftap = perftap or ""
        self.environment = {**os.environ, "PERFTAP_SESSION": f"validate-gpu-{os.getpid()}"}
        launcher = [perftap, "run", "--gpu", "-o", tempfile.mkdtemp(dir=directory), "--"] if perftap else []
        command = [*launcher, sys.executable, __file__, "--serve", framework]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=self.environment)
        self.ask("steps")

    def ask(self, command: str) -> Any:
        assert self.process.stdin and self.process.stdout
        print(command, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            sys.exit(f"FAIL  the job has ended with status {self.process.wait()} during `{command}`")
        return json.loads(answer)

    def control(self, *arguments: str) -> str:
        ran = subprocess.run(
            [self.perftap, *arguments], env=self.environment, text=True, capture_output=True, check=False
        )
        if ran.returncode:
            sys.exit(f"FAIL  perftap {arguments[0]} has ended with status {ran.returncode}: {ran.stderr}")
        return ran.stdout

    @contextmanager
    def window(self) -> Iterator[dict[str, Any]]:
        """Yields a dictionary that has the window's JSON once the block has ended."""
        window: dict[str, Any] = {}
        self.control("start")
        yield window
        window.update(json.loads(self.control("stop", "--json"))["windows"][0])

    def measure(self, command: str) -> dict[str, Any]:
        with self.window() as window:
            self.ask(command)
        return window

    def finish(self) -> int:
        self.process.communicate()
        return self.process.returncode


def listed(window: dict[str, Any], name: str) -> list[Any]:
    return list((window["gpu"] or {}).get(name, []))


def calls(window: dict[str, Any]) -> int:
    return sum(kernel["calls"] for kernel in listed(window, "kernels"))


class Checks:
    def __init__(self) -> None:
        self.has_failed = False

    def say(self, holds: bool, name: str, detail: object) -> None:
        self.has_failed |= not holds
        print("ok  " if holds else "FAIL", f" {name}: {detail}", flush=True)

    def compare_kernels(self, job: Job, truth: list[tuple[int, int]]) -> None:
        window = job.measure("steps")
        if not listed(window, "kernels"):
            sys.exit(f"FAIL  the window has no kernels: {'; '.join(window['warnings'])}")
        ours = sorted(kernel["calls"] for kernel in listed(window, "kernels"))
        theirs = sorted(count for count, _ in truth)
        self.say(ours == theirs, "calls of each kernel", f"{ours}, against {theirs}")
        ratio = sum(kernel["time_ns"] for kernel in listed(window, "kernels")) / sum(ns for _, ns in truth)
        self.say(abs(ratio - 1) < TOLERANCE, "time of the kernels", f"{ratio:.3f} of the profiler's")
        places = {
            place["function"] for kernel in listed(window, "kernels") for place in kernel["launched_from"]
        }
        self.say(
            bool(places & {"Torch.step", "OpenCl.launch"}),
            "launching stacks",
            ", ".join(sorted(name[:60] for name in places)),
        )

    def check_answers(self, job: Job, calls_in_steps: int) -> None:
        copied = {copy["kind"]: copy["bytes"] for copy in listed(job.measure("copy"), "copies")}
        self.say(list(copied.values()) == [COPIED_BYTES] * 2, "bytes copied", copied)
        window = job.measure("stall")
        device = listed(window, "devices")[0]
        stalled_ns = sum(place["time_ns"] for place in device["idle_in"] if place["function"] == "next_batch")
        share = stalled_ns / max(device["idle_ns"], 1)
        self.say(share > 0.5, "cause of the idle time", f"{share:.0%} in `next_batch`")
        print("      device figures:", json.dumps(window.get("gpu_figures", [])))
        count = calls(job.measure("spawn"))
        self.say(
            count >= calls_in_steps,
            "spawned worker",
            f"{count} kernels, of which its steps have {calls_in_steps}",
        )

    def repeat_windows(self, job: Job, count: int, calls_in_steps: int) -> None:
        free_bytes = job.ask("free_bytes")
        exact = sum(calls(job.measure("steps")) == calls_in_steps for _ in range(count))
        self.say(exact == count, "repeated windows", f"{exact} of {count} have exact counts")
        if free_bytes is not None:
            grown = free_bytes - job.ask("free_bytes")
            self.say(grown < 32 << 20, "device memory", f"{grown} bytes more after them")

    def share_with_profiler(self, job: Job, calls_in_steps: int) -> None:
        count = sum(count for count, _ in job.ask("profile"))
        self.say(count == calls_in_steps, "profiler after a window", f"it has {count} kernels")
        for name, command in [("window after the profiler", "steps"), ("profiler in a window", "profile")]:
            window = job.measure(command)
            # Either tool may keep the device, but a window must not lack kernels silently.
            reasons = [text for text in window["warnings"] if "profiler" in text]
            is_honest = calls(window) == calls_in_steps or bool(reasons)
            self.say(is_honest, name, "; ".join([f"{calls(window)} kernels", *reasons]))


def validate(framework: str, perftap: str, windows: int, directory: str) -> bool:
    plain = Job(framework, None, directory)
    print(plain.ask("describe"))
    plain.ask("steps")
    checksum, costs = plain.ask("checksum"), {"without perftap": plain.ask("costs")}
    truth = plain.ask("profile")
    costs["without perftap, after the profiler"] = plain.ask("costs")
    plain.finish()
    calls_in_steps = sum(count for count, _ in truth)

    checks, job = Checks(), Job(framework, perftap, directory)
    costs["before any window"] = job.ask("costs")
    job.finish()
    job = Job(framework, perftap, directory)
    free_bytes = job.ask("free_bytes")
    checks.compare_kernels(job, truth)
    checks.say(job.ask("checksum") == checksum, "the job's results", f"{checksum} without perftap")
    if free_bytes is not None:
        print(f"      device memory: the first window has kept {free_bytes - job.ask('free_bytes')} bytes")
    with job.window():
        costs["in a window"] = job.ask("costs")
    costs["after it"] = job.ask("costs")
    checks.check_answers(job, calls_in_steps)
    checks.repeat_windows(job, windows, calls_in_steps)
    checks.share_with_profiler(job, calls_in_steps)
    status = job.finish()
    checks.say(status == 0, "the job's exit status", status)
    for when, microseconds in costs.items():
        print(f"      {when}:", ", ".join(f"{name} {value:.2f} us" for name, value in microseconds.items()))
    return not checks.has_failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", nargs="?", choices=FRAMEWORKS, default="torch")
    parser.add_argument("--perftap", default="perftap", help="the program to check")
    parser.add_argument("--windows", type=int, default=100, help="how many windows to take on one job")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.framework)
        return 0
    if importlib.util.find_spec(options.framework) is None:
        parser.error(f"this Python has no {options.framework}; install it, or name the other framework")
    if shutil.which(options.perftap) is None:
        parser.error(f"{options.perftap} was not found; give its path with --perftap")
    with tempfile.TemporaryDirectory() as directory:
        return 0 if validate(options.framework, options.perftap, options.windows, directory) else 1


if __name__ == "__main__":
    sys.exit(main())
