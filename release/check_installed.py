"""Runs jobs whose answers are known with an installed perftap: check_installed.py PERFTAP HOSTS CHECK...

HOSTS is a directory that `compile-hosts` has filled. `CHECKS` lists the checks. This runs where there is no
compiler and no Rust, with Python 3.9 or later.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PERFTAP, HOSTS = (Path(argument).absolute() for argument in sys.argv[1:3])
CHECK_TIMEOUT_SECONDS = 300

PYTHON_JOB = """
import time
def solve(): return sum(range(30_000))
def store(): return sum(range(10_000))
print("ready", flush=True)
input()
end = time.thread_time() + 1
while time.thread_time() < end:
    solve()
    store()
print("done", flush=True)
input()
"""

PYTHON_PACKAGE_JOB = """
import perftap
perftap.init()
with perftap.window("first"):
    for _ in range(7):
        with perftap.region("step"):
            pass
"""


class Job:
    """A program that answers each line of its input with one of its own."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin and process.stdout
        self.process, self.input, self.output = process, process.stdin, process.stdout

    def expect(self, answer: str) -> None:
        line = self.output.readline().strip()
        assert line == answer, f"the job has said {line!r}, and not {answer!r}"

    def ask(self, request: str, answer: str = "done") -> None:
        print(request, file=self.input, flush=True)
        self.expect(answer)


@contextmanager
def running(*command: str | Path) -> Iterator[Job]:
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as process:
        try:
            job = Job(process)
            job.expect("ready")
            yield job
            subprocess.run([PERFTAP, "exit"], check=False, capture_output=True)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def perftap(*arguments: str) -> str:
    ran = subprocess.run([PERFTAP, *arguments], check=False, capture_output=True, text=True)
    assert ran.returncode == 0, f"perftap {' '.join(arguments)} has failed: {ran.stdout}{ran.stderr}"
    return ran.stdout


def window_of(verb: str, *options: str) -> Any:
    [window] = json.loads(perftap(verb, "--json", *options))["windows"]
    assert window["complete"], window["warnings"]
    return window


def wait_until(holds: Callable[[], bool]) -> None:
    while not holds():
        time.sleep(0.05)


def assert_has_faults(window: Any, count: int) -> None:
    faults = window["counters"]["page-faults"]["value"]
    assert abs(faults - count) <= count / 100, f"{faults} page faults, and not {count}"


def assert_three_to_one(window: Any, functions: str, heavy_name: str, light_name: str) -> None:
    """The tolerance is five standard deviations at the least number of samples."""
    heavy, light = (
        sum(function["total"] for function in window[functions] if function["name"] == name)
        for name in (heavy_name, light_name)
    )
    print(f"{heavy} samples of {heavy_name}, and {light} of {light_name}")
    assert heavy + light >= 200 and abs(heavy / (heavy + light) - 0.75) <= 0.15, window["warnings"]
    assert window["samples"]["whole"] >= 0.95 * window["samples"]["count"], window["samples"]


def main_job() -> None:
    with running(PERFTAP, "run", "--", HOSTS / "worker") as job:
        for label, request in [("faults", "touch 5000"), ("split", "split 500")]:
            perftap("start", "--label", label)
            job.ask(request)
            perftap("stop")
        perftap("exit")
        job.ask("touch 1")
    assert_has_faults(window_of("report", "-w", "faults"), 5000)
    assert_three_to_one(window_of("report", "-w", "split"), "functions", "heavy", "light")


def python_job() -> None:
    Path("job.py").write_text(PYTHON_JOB)
    with running(PERFTAP, "run", "--", sys.executable, "job.py") as job:
        perftap("start", "-F", "499")
        job.ask("go")
        assert_three_to_one(window_of("stop"), "script_functions", "solve", "store")


def python_package() -> None:
    subprocess.run([sys.executable, "-c", PYTHON_PACKAGE_JOB], check=True)
    regions = window_of("report")["regions"]
    assert [(region["path"], region["calls"]) for region in regions] == [(["step"], 7)], regions


def dump() -> None:
    with running(PERFTAP, "run", "--", HOSTS / "stuck") as job:
        job.ask("deadlock")
        wait_until(lambda: bool(json.loads(perftap("dump", "--json"))["deadlocks"]))
        text = perftap("dump", str(job.process.pid))
    assert text.startswith(f"deadlock in pid {job.process.pid}:"), text
    for caller in ("transfer", "audit"):
        assert f"pthread_mutex_lock < {caller} (stuck.c:" in " ".join(text.split()), text


def gpu() -> None:
    """HOSTS must also have `gpu_job`, built for OpenCL."""
    os.environ["POCL_CACHE_DIR"] = str(HOSTS / "pocl")
    with running(PERFTAP, "run", "--gpu", "--", HOSTS / "gpu_job") as job:
        perftap("start")
        job.ask("steps 7")
        kernels = window_of("stop")["gpu"]["kernels"]
    calls = {kernel["name"]: kernel["calls"] for kernel in kernels}
    assert calls == {"short_kernel": 7, "long_kernel": 7}, calls


def allocator() -> None:
    """How glibc reaches the job's allocator for a new thread differs between its versions."""
    with running(PERFTAP, "run", "--", HOSTS / "own_malloc") as job:
        perftap("start")
        for copy in range(20):
            job.ask(shutil.copy(HOSTS / "tls.so", f"./tls-{copy}.so"))
        assert window_of("stop")["samples"]["count"] > 0
        perftap("record", "--for", "10ms", "--off-cpu")
        perftap("exit")
        wait_until(lambda: len(os.listdir(f"/proc/{job.process.pid}/task")) == 1)
        job.ask("", "0")


def successor() -> None:
    """When a job's first process ends, the dynamic linker runs the library as a program."""
    with running(PERFTAP, "run", "--", "sh", "-c", 'exec 3<&0; "$0" <&3 &', HOSTS / "worker") as job:
        assert job.process.wait() == 0
        perftap("start")
        job.ask("touch 5000")
        assert_has_faults(window_of("stop"), 5000)


CHECKS = [main_job, python_job, python_package, dump, gpu, allocator, successor]


def give_up(*_: object) -> None:
    raise TimeoutError("the check has not ended")


def main() -> None:
    checks = {check.__name__: check for check in CHECKS}
    signal.signal(signal.SIGALRM, give_up)
    for name in sys.argv[3:]:
        signal.alarm(CHECK_TIMEOUT_SECONDS)
        os.environ["PERFTAP_SESSION"] = f"installed-{os.getpid()}-{name}"
        with tempfile.TemporaryDirectory() as directory:
            os.chdir(directory)
            checks[name]()
        print(f"{name}: ok", flush=True)


if __name__ == "__main__":
    main()
