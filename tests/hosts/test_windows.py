"""Tests the value of `with perftap.window()`, and the tables and summary of any recording.

The suite runs this with the oldest and the newest Python, which have no other package.
"""

import html.parser
import inspect
import logging
import os
import pickle
import shutil
import subprocess
import time
import unittest
from unittest import mock

import perftap
from regions import work

OUTPUT = f"perftap-{os.environ['PERFTAP_SESSION']}"
MARKUP = "<b>&amp;</pre>"


def setUpModule():
    perftap.init()
    work(5)
    logging.getLogger("perftap").addHandler(logging.NullHandler())


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(50_000))


def total(rows, column):
    return sum(row[column] for row in rows)


class Page(html.parser.HTMLParser):
    """The tags and the text that a browser would find in some HTML."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


class Blocks(unittest.TestCase):
    def test_each_entry_has_its_own_window_however_late_it_is_read(self):
        window, taken = perftap.window("same"), {}
        with mock.patch.object(subprocess, "run", side_effect=AssertionError("an unused window was read")):
            for pages in [1000, 3000]:
                with window as taken[pages]:
                    work(pages)
        os.mkdir("elsewhere")
        os.chdir("elsewhere")
        self.addCleanup(os.chdir, "..")
        for pages, recording in taken.items():
            self.assertIsInstance(recording, perftap.Recording)
            [row] = recording.windows()
            self.assertEqual((row["label"], row["complete"]), ("same", True))
            self.assertAlmostEqual(row["page-faults"], pages, delta=300)
            self.assertNotIn("the block", row["warnings"])

    def test_blocks_of_one_object_that_overlap_each_end_their_own(self):
        shared = perftap.window()

        def block():
            with shared as recording:
                yield recording

        first, second = block(), block()
        recordings = [next(first), next(second)]
        first.close()
        self.assertTrue(recordings[0].windows()[0]["complete"])
        with self.assertRaisesRegex(perftap.UsageError, "still measuring"):
            recordings[1].windows()
        second.close()

    def test_a_block_that_raises_still_has_its_window(self):
        with self.assertRaises(KeyError), perftap.window() as window:
            work(1000)
            raise KeyError
        self.assertGreaterEqual(window.windows()[0]["page-faults"], 1000)

    def test_a_window_cannot_be_read_in_its_block(self):
        with perftap.window() as window:
            self.assertRaisesRegex(perftap.UsageError, "after the block", window.functions)
            self.assertIn("after the block", window._repr_html_())
        self.assertIn("page-faults", window._repr_html_())

    def test_a_window_that_is_not_the_blocks_says_so(self):
        with perftap.window("outer") as outer, perftap.window("inner") as inner:
            pass
        with perftap.window() as stopped:
            perftap.stop()
            time.sleep(perftap.read(OUTPUT).windows()[-1]["duration_ns"] / 1e9 + 0.01)
        self.assertNotIn("the block", outer.summary())
        for window, phrase in [(inner, "open before the block began"), (stopped, "before the block ended")]:
            with self.assertLogs("perftap", "WARNING"):
                self.assertIn(phrase, window.windows()[0]["warnings"])
            self.assertIn(phrase, window.summary())
        self.assertEqual(inner.windows()[0]["label"], "outer")

    def test_an_inner_block_that_is_read_early_gets_the_rest_later(self):
        with perftap.window() as outer:
            with perftap.window() as inner:
                pass
            self.assertFalse(inner.windows()[0]["complete"])
        self.assertEqual(inner.series(), outer.series())

    def test_a_window_without_samples_has_no_stacks(self):
        recording = perftap.Session().record(seconds=0.01, frequency=0)
        self.assertEqual((recording.stacks(), recording.lines()), ([], []))
        self.assertIsNone(recording.windows()[0]["samples"])


class Tables(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        with perftap.window(MARKUP) as cls.window:
            with perftap.region(MARKUP):
                burn(0.5)
            burn(0.5)
            work(2000)
        [cls.row] = cls.window.windows()
        cls.stopped = perftap.Session().stop()

    def test_stacks_have_every_sample_once(self):
        stacks = self.window.stacks(frames="native")
        self.assertEqual(total(stacks, "samples"), self.row["samples"])
        self.assertAlmostEqual(total(stacks, "share"), 1)
        self.assertEqual(stacks, sorted(stacks, key=lambda row: -row["samples"]))
        self.assertTrue(all(row["stack"].endswith(row["function"]) for row in stacks))
        self.assertTrue(stacks[0]["stack"].startswith("_start;"), stacks[0])

    def test_stacks_and_lines_are_pythons_own(self):
        burning = [row for row in self.window.stacks() if row["function"] == "burn"]
        [function] = [row for row in self.window.script_functions() if row["name"] == "burn"]
        self.assertEqual(total(burning, "samples"), function["self"])
        self.assertEqual((burning[0]["file"], burning[0]["module"]), (__file__, None))
        self.assertRegex(burning[0]["stack"], "^<module>;.*setUpClass;burn$")

        source, first_line = inspect.getsourcelines(burn)
        hottest = next(row for row in self.window.lines() if row["function"] == "burn")
        self.assertEqual(hottest["file"], __file__)
        self.assertIn("sum(", source[hottest["line"] - first_line])
        self.assertNotIn(__file__, [row["file"] for row in self.window.lines("native")])
        self.assertIn("burn", self.window.summary())

    def test_a_filter_chooses_the_stacks(self):
        [region] = self.window.regions()
        self.assertTrue(0 < region["samples"] < self.row["samples"])
        self.assertEqual(total(self.window.stacks(region=MARKUP), "samples"), region["samples"])
        filtered = perftap.read(OUTPUT, self.row["window"], region=MARKUP, top=3, metric="f=page-faults")
        self.assertEqual(filtered.stacks(), self.window.stacks(region=MARKUP))
        self.assertRaisesRegex(perftap.UsageError, "frames", self.window.lines, "python")

    def test_the_series_add_up_to_the_window(self):
        series = self.window.series()
        self.assertGreater(len(series), 1)
        for counter in ["page-faults", "task-clock"]:
            self.assertEqual(total(series, counter), self.row[counter])
        edges = [0] + [row["end_ns"] for row in series]
        self.assertEqual([row["start_ns"] for row in series], edges[:-1])
        self.assertEqual(edges[-1], self.row["duration_ns"])

    def test_users_text_stays_text_in_a_notebook(self):
        page = Page(self.window._repr_html_())
        self.assertEqual(page.tags, ["pre"])
        self.assertEqual(page.text, self.window.summary().rstrip("\n"))
        self.assertEqual(page.text.count(MARKUP), 2, page.text)

    def test_every_way_to_a_window_gives_the_same(self):
        number = self.row["window"]
        others = [self.stopped, perftap.Session().read(number), perftap.read(OUTPUT, number)]
        others.append(pickle.loads(pickle.dumps(self.window)))
        for method in ["stacks", "lines", "series", "summary"]:
            expected = getattr(self.window, method)()
            for other in others:
                self.assertEqual(getattr(other, method)(), expected, method)

    def test_a_recording_keeps_to_the_windows_that_it_has_read(self):
        shutil.copytree(OUTPUT, "copy")
        os.rename(f"copy/window-{self.row['window']:04}", "later")
        for _ in range(2):
            with perftap.window("other") as other:
                pass
            name = f"window-{other.windows()[0]['window']:04}"
            shutil.copytree(f"{OUTPUT}/{name}", f"copy/{name}")
        before = perftap.read("copy")
        os.rename("later", f"copy/window-{self.row['window']:04}")
        self.assertNotIn(self.row["window"], [row["window"] for row in before.stacks()])
        self.assertNotIn("<b>", before.summary())
        self.assertIn(self.row["window"], [row["window"] for row in perftap.read("copy").stacks()])

        shutil.rmtree(f"copy/{name}")
        self.assertRaisesRegex(perftap.Error, "removed or replaced", before.stacks)
        self.assertIn("removed or replaced", before._repr_html_())
        self.assertTrue(before.series())

    def test_merged_windows_have_the_stacks_and_the_summary_of_all(self):
        for _ in range(2):
            with perftap.window("merged"):
                burn(0.1)
        merged = perftap.read(OUTPUT, "merged", merge=True, since="1h", sort="total")
        [row] = merged.windows()
        self.assertEqual(row["samples"], total(perftap.read(OUTPUT, "merged").windows(), "samples"))
        self.assertEqual(total(merged.stacks(frames="native"), "samples"), row["samples"])
        self.assertIn(f"{row['samples']} samples", merged.summary())

    def test_a_recording_of_bare_json_has_what_that_holds(self):
        bare = perftap.Recording(self.window.json)
        self.assertEqual(bare.series(), self.window.series())
        self.assertRaisesRegex(perftap.UsageError, "perftap.read", bare.stacks)


if __name__ == "__main__":
    unittest.main()
