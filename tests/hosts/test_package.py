"""Tests the Python package's counters and controller. The suite runs this with the wheel installed."""

import os
import subprocess
import sys
import threading
import unittest
from pathlib import Path

import pandas
import perftap
import regions


def in_a_thread(pages):
    thread = threading.Thread(target=regions.work, args=(pages,))
    thread.start()
    thread.join()


class Counting(unittest.TestCase):
    def test_pairs_nest(self):
        counters = perftap.Counters("page-faults", "task-clock")
        counters.enable()
        regions.work(2000)
        counters.enable()
        regions.work(1000)
        inner, outer = counters.disable(), counters.disable()
        self.assertAlmostEqual(inner["page-faults"], 1000, delta=10)
        self.assertAlmostEqual(outer["page-faults"], 3000, delta=30)
        self.assertRaisesRegex(perftap.UsageError, "not enabled", counters.disable)
        counters.close()
        self.assertRaisesRegex(perftap.UsageError, "closed", counters.enable)

    def test_a_thread_or_the_process(self):
        with perftap.count("page-faults") as own, perftap.count("page-faults", process=True) as whole:
            in_a_thread(5000)
        self.assertLess(own["page-faults"], 100)
        self.assertAlmostEqual(whole["page-faults"], 5000, delta=100)

    def test_bad_names(self):
        for names, why in [
            ((), "no event"),
            (("",), "empty"),
            (("page-fualts",), "page-faults"),
            (("cs", "context-switches"), "twice"),
        ]:
            self.assertRaisesRegex(ValueError, why, perftap.Counters, *names)

    def test_instructions_are_counted_or_refused(self):
        with perftap.count("instructions", "page-faults") as counts:
            regions.work(100)
        self.assertGreaterEqual(counts["page-faults"], 100)
        if "instructions" in counts:
            handle = perftap.instruction_counter.start()
            self.assertGreater(perftap.instruction_counter.end(handle), 0)
        else:
            self.assertRaisesRegex(perftap.Unavailable, "PMU", counts.__getitem__, "instructions")
            self.assertRaisesRegex(perftap.Unavailable, "PMU", perftap.instruction_counter.start)
        self.assertRaises(perftap.UsageError, perftap.instruction_counter.end, 99)


class Controlling(unittest.TestCase):
    def test_a_job_from_start_to_data_frames(self):
        name = os.environ["PERFTAP_SESSION"]
        command = [Path(sys.executable).with_name("perftap"), "run", "--", sys.executable, regions.__file__]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
        ) as job:
            job.stdout.readline()
            self.assertIn(name, [session.name for session in perftap.sessions()])
            session = perftap.Session(name)
            self.assertEqual(session.start("--first", events="page-faults", frequency=4000), 1)
            job.stdin.write("nest\n")
            job.stdout.readline()
            first = session.stop()
            table = pandas.DataFrame(first.regions()).set_index("path")
            self.assertAlmostEqual(table.loc["outer/inner/leaf", "page-faults"], 3000, delta=30)
            counted = session.record(seconds=0.05, frequency=0)
            for rows in [counted.windows(), counted.processes(), counted.threads()]:
                self.assertEqual({(row["window"], row["samples"]) for row in rows}, {(2, None)})
            self.assertRaisesRegex(perftap.UsageError, "unknown event", session.start, events="nonsense")
            self.assertEqual(session.read(2).json["windows"][0]["index"], 2)
            session.exit()
            self.assertRaises(perftap.NoSession, session.status)
        # A window's stacks can be read after its session has ended.
        self.assertEqual(pandas.DataFrame(first.stacks())["samples"].sum(), first.windows()[0]["samples"])
        recording = perftap.read(f"perftap-{name}")
        self.assertEqual(list(pandas.DataFrame(recording.windows())["label"].fillna("")), ["--first", ""])
        tables = ["counters", "functions", "processes", "threads", "stacks", "series"]
        for rows in [getattr(recording, table)() for table in tables]:
            self.assertTrue(
                rows and all(pandas.api.types.is_scalar(cell) for row in rows for cell in row.values())
            )
        self.assertRaisesRegex(perftap.Error, "no recording", perftap.read, "nowhere")


if __name__ == "__main__":
    unittest.main()
