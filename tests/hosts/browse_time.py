"""Checks the page's charts, its time line, its stretches, and that its tables are the text report's."""

import re
import subprocess

from browse_helpers import Checks, find_function, perftap, text_table
from playwright.sync_api import expect


class Rows(Checks):
    """Checks two windows of `rows.cpp`, taken with `--off-cpu`.

    In the first it hashes, sleeps while it holds 200 MiB, frees those, and sorts. In the second it only sorts.
    """

    def open_first(self, options="", address=""):
        subprocess.run(
            f"perftap report -w 1 {options} --html first.html",
            shell=True,
            check=True,
            capture_output=True,
        )
        self.open("first.html", address)

    def place_of(self, region):
        """Returns where a region begins and ends on the time line."""
        lane = self.page.locator(".lane.region .plot").bounding_box()
        run = self.page.locator(".run", has_text=region).bounding_box()
        return [(x - lane["x"]) / lane["width"] for x in [run["x"], run["x"] + run["width"]]]

    def middle_of_the_nap(self):
        return sum(self.place_of("napping")) / 2

    def test_every_view_gives_the_reports_self(self):
        self.open_first()
        own = find_function(self.windows[0], "hash_rows")["self_with_inlined"]
        self.assertLess(find_function(self.windows[0], "hash_rows")["self"], own / 2)
        printed = [row[:3] for row in text_table("report -w 1", "Hottest functions")[:2]]
        shown = [[own, total, name] for name, _, own, total in self.rows("#hottest")]
        self.assertEqual(shown[:2], printed)
        self.assertFalse([row for row in shown if "scramble" in row[2]])
        self.assert_says("#hottest", "mostly in inlined scramble")
        self.assertIn(f"self {shown[0][0]}", self.tip_at(self.frame("hash_rows"), 0.5))
        self.press("i", "f", "ArrowDown")
        self.assert_selected("hash_rows", own)

    def test_inlined_frames_are_marked(self):
        self.open_first()
        inlined = self.page.locator(".frame.inlined", has_text="scramble")
        self.assertIn("inlined into hash_rows", self.tip_at(inlined, 0.5))
        expect(self.frame("hash_rows")).not_to_have_class(re.compile("inlined"))

    def test_the_page_of_a_diff_agrees_with_itself(self):
        self.open("diff.html")
        self.press("x")
        own = next(row[2] for row in self.rows("#hottest") if row[0] == "hash_rows")
        self.assertEqual(next(row[1] for row in self.rows("#changes") if row[0] == "hash_rows"), own)
        expect(self.frame("hash_rows")).to_have_class("frame more")
        expect(self.page.locator(".frame.inlined:not(.plain)")).to_have_count(0)
        self.assert_is_diff(1, 2)

    def test_a_chart_has_an_axis_and_gives_the_time_and_the_value(self):
        self.open_first()
        card = self.card("task-clock")
        expect(card.locator(".axis span").nth(1)).to_have_text(re.compile(r"^[\d.]+ s$"))
        times, value = self.tip_at(card.locator(".plot"), 0.5)
        start, end = map(float, re.findall(r"[\d.]+", times))
        middle = self.windows[0]["duration_ns"] / 2e9
        self.assertTrue(start - middle / 50 <= middle <= end + middle / 50, times)
        self.assertRegex(value, r"^task-clock: [\d.]+ .?s/s$")

    def test_the_memory_chart_falls_when_memory_is_freed(self):
        self.open_first()
        plot = self.card("rss").locator(".plot")
        self.assertRegex(self.tip_at(plot, self.middle_of_the_nap())[1], r"memory held\): 2\d\d MiB")
        self.assertRegex(self.tip_at(plot, 0.99)[1], r"memory held\): [\d.]{1,4} MiB")
        self.assertLess(float(self.tip_at(plot, 0.99)[1].split()[-2]), 50)

    def test_the_time_line_has_running_blocked_and_regions(self):
        self.open_first()
        main, listener = (
            self.page.locator(".lane.thread", has_text=name).locator(".plot") for name in ["rows", "listener"]
        )
        hashing = sum(self.place_of("hashing")) / 2
        self.assertIn("running", " ".join(self.tip_at(main, hashing)))
        self.assertRegex(self.tip_at(main, self.middle_of_the_nap())[1], r"blocked ~(9\d|100)%")
        self.assertRegex(self.tip_at(listener, hashing)[1], r"blocked ~(9\d|100)%")
        self.assertEqual(self.tip_at(self.page.locator(".lane.region .plot"), hashing)[1], "hashing 100%")

    def test_the_graph_and_the_tables_follow_a_drag(self):
        self.open_first()
        start, end = self.place_of("sorting")
        # A wait is spread over the time between two flushes, so the nap may reach 200 ms into the sorting.
        past_the_nap = start + 350e6 / self.windows[0]["duration_ns"]
        for plot in [self.page.locator(".lane .plot").first, self.card("task-clock").locator(".plot")]:
            self.drag(plot, past_the_nap, end - 0.03)
            stretch = perftap(f"report {self.page.inner_text('#stretch code')}")["windows"][0]
            count = stretch["samples"]["count"]
            self.assert_selected("all", count)
            expect(self.frame("hash_rows")).to_have_count(0)
            name, _, share, _ = self.rows("#hottest")[0]
            self.assertEqual(name, "sort_rows")
            self.assertAlmostEqual(
                float(share[:-1]), 100 * find_function(stretch, name)["self"] / count, delta=0.1
            )
            self.assertEqual(self.rows("#threads")[0][4], f"{count:,}")
            self.assertEqual(self.rows("#lines")[0][0], "sort_rows")
            self.assertNotIn("take_nap", self.page.inner_text("#waits"))
            self.assert_says("#regions-section h2", "of the whole window")
            self.page.click("#whole")
            self.assert_selected("all", self.windows[0]["samples"]["count"])

    def test_a_change_is_told_of_and_marked(self):
        self.open_first()
        self.assert_says("#headline", "at about")
        expect(self.card("task-clock").locator(".change")).to_have_count(len(self.windows[0]["changes"]))

    def test_a_stretch_can_be_typed(self):
        self.open_first()
        self.page.fill("#to", "0.2")
        self.press("Enter")
        self.assert_says("#stretch code", "-w 1 --from 0s --to 200ms")
        self.assertEqual(self.rows("#hottest")[0][0], "hash_rows")

    def test_the_page_of_a_stretch_counts_from_the_windows_start(self):
        self.open_first("--from 200ms --to 600ms")
        self.assert_says("#title", "from 200 ms to 600 ms")
        self.assertRegex(self.tip_at(self.card("task-clock").locator(".plot"), 0.001)[0], r"^0\.200? s")

    def test_wall_time_follows_a_stretch_with_any_frames(self):
        self.open_first("--wall --frames native")
        nap = self.middle_of_the_nap()
        self.drag(self.page.locator(".lane .plot").first, nap - 0.03, nap)
        self.assertIn("take_nap", self.page.inner_text("#wall"))
        expect(self.frame("take_nap")).to_have_count(1)
        expect(self.frame("hash_rows")).to_have_count(0)

    def test_the_waits_and_the_lines_are_the_reports(self):
        self.open_first()
        blocked = [row[1].split() + [row[2]] for row in self.rows("#waits") if "no stack" not in row[0]]
        self.assertEqual(blocked[:2], [row[:3] for row in text_table("report -w 1", "Longest blocked")[:2]])
        self.assertIn("take_nap", self.rows("#waits")[0][0] + self.rows("#waits")[1][0])
        threads = [[tid, name, *blocked.split()] for name, _, tid, blocked, _ in self.rows("#off-cpu")]
        self.assertEqual(threads, [row[:4] for row in text_table("report -w 1", "Off the CPU")])
        lines = [[share, line] for _, line, share, _ in self.rows("#lines")]
        self.assertEqual(lines[:2], [row[:2] for row in text_table("report -w 1", "Hottest lines")[:2]])
        inlined = [[share, line] for _, line, share, _ in self.rows("#inlined-lines")]
        self.assertEqual(
            inlined[:2], [row[:2] for row in text_table("report -w 1", "Hottest lines of inl")[:2]]
        )

    def test_the_options_of_a_report_apply(self):
        self.open_first("-f hash_r --top 2 --by module,process,cpu,thread,rank")
        self.assert_selected("hash_rows", find_function(self.windows[0], "hash_rows")["total"])
        self.assertEqual([row[0] for row in self.rows("#callers")[:1]], ["work_for"])
        self.assertIn("scramble", self.rows("#callers")[1][0])
        self.assertRegex(self.rows("#own-lines")[0][1], r"^rows\.cpp:\d+$")
        self.assertEqual(len(self.rows("#hottest")), 2)
        self.page.locator("#hottest .show-more").click()
        self.assertGreater(len(self.rows("#hottest")), 2)
        module = text_table("report -w 1 --by module", "By module")[0]
        self.assertEqual(self.rows("#by-module")[0], module[::-1])
        self.assertEqual(self.rows("#by-process")[0][3], "100.0%")
        self.assertEqual([row[0] for row in self.rows("#by-thread")], ["rows", "listener"])
        self.assertEqual(self.rows("#by-cpu")[0][0], str(self.windows[0]["cpu_samples"][0]["cpu"]))
        self.assert_says("#by-rank", "No process is a rank")


class OldRecording(Checks):
    """Checks the golden recording `mixed`, which has an outlier rank, and only the peak of the memory."""

    def test_the_chart_says_that_it_is_the_peak_so_far(self):
        self.open()
        expect(self.card("resident-bytes")).to_contain_text("peak so far")
        expect(self.card("rss")).to_have_count(0)

    def test_a_headline_has_code_and_no_backticks(self):
        self.open(address="#window=1")
        self.assert_says("#headline", "with less in heavy")
        expect(self.page.locator("#headline code").first).to_have_text("heavy")
        self.assertNotIn("`", self.page.locator("main").inner_text())
