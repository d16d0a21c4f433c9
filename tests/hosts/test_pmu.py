"""Tests the Python package's counters on a hardware PMU. The suite runs this as root, in a guest."""

import os
import unittest

import perftap


def work(rounds: int) -> None:
    for _ in range(rounds):
        pass


def instructions_of(rounds: int) -> int:
    handle = perftap.instruction_counter.start()
    work(rounds)
    return perftap.instruction_counter.end(handle)


class Counting(unittest.TestCase):
    def test_every_way_of_counting_agrees(self) -> None:
        work(1000)
        expected = instructions_of(40_000)
        self.assertAlmostEqual(instructions_of(80_000) / expected, 2, delta=0.02)
        with perftap.count("instructions:u") as counts:
            work(40_000)
        self.assertAlmostEqual(counts["instructions:u"] / expected, 1, delta=0.02)

    def test_a_cpu_counts_other_processes(self) -> None:
        expected = instructions_of(200_000)
        with perftap.count("instructions:u", cpu=0) as cpu, perftap.count("instructions:u") as own:
            if os.fork() == 0:
                work(200_000)
                os._exit(0)
            os.wait()
        self.assertAlmostEqual((cpu["instructions:u"] - own["instructions:u"]) / expected, 1, delta=0.1)

    def test_bad_cpus(self) -> None:
        self.assertRaisesRegex(perftap.UsageError, "not online", perftap.Counters, "cycles", cpu=4000)
        self.assertRaisesRegex(perftap.UsageError, "from 0", perftap.Counters, "cycles", cpu=-1)
        self.assertRaisesRegex(perftap.UsageError, "either", perftap.Counters, "cycles", cpu=0, process=True)


if __name__ == "__main__":
    unittest.main()
