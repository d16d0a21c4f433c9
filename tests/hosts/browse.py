"""Tests perftap's HTML pages in Chromium.

browse.py CLASS       checks report.html and diff.html against report.json and known answers
browse.py open FILE   prints the seconds from navigation until the flame graph has been painted
"""

import json
import re
import shutil
import sys
import unittest
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

# The timeout is long because only a check that is about to fail ever reaches it.
TIMEOUT_MS = 60_000

expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def chromium():
    # Playwright turns off the sandbox, which containers often forbid. That is safe with our own pages.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()


def load(page, file):
    """Opens a file, and returns the seconds until its flame graph was painted."""
    page.set_default_timeout(TIMEOUT_MS)
    page.goto(Path(file).resolve().as_uri())
    painted = """(timeout) => new Promise((resolve, reject) => {
        setTimeout(() => reject(new Error("the page's script did not finish")), timeout);
        new PerformanceObserver((marks) => resolve(marks.getEntries()[0].startTime))
            .observe({type: "mark", buffered: true});
    })"""
    return page.evaluate(painted, TIMEOUT_MS) / 1000


def find_function(window, name):
    return next(function for function in window["functions"] if function["name"] == name)


class Checks(unittest.TestCase):
    """The helpers that all groups of checks share."""

    @classmethod
    def setUpClass(cls):
        cls.browser = cls.enterClassContext(chromium())
        cls.windows = json.loads(Path("report.json").read_text())["windows"]

    def open(self, file="report.html", **options):
        """Opens a page. The test then fails if the page logs a message, opens a dialog or makes a request."""
        self.page = self.browser.new_page(**options)
        errors, requests = [], []
        self.page.on("console", lambda message: errors.append(message.text))
        self.page.on("pageerror", lambda error: errors.append(error.stack))
        self.page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        self.page.on("request", lambda request: requests.append(request.url))
        self.addCleanup(lambda: self.assertEqual((errors, requests), ([], [Path(file).resolve().as_uri()])))
        self.addCleanup(self.page.close)
        load(self.page, file)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def tab_to(self, selector):
        for _ in range(50):
            self.press("Tab")
            if self.page.locator(f"{selector}:focus").count():
                return
        self.fail(f"Tab does not reach {selector}")

    def search(self, text):
        self.press("/")
        self.page.keyboard.type(text)
        self.press("Enter")

    def assert_says(self, selector, text):
        expect(self.page.locator(selector)).to_contain_text(text)

    def frame(self, name):
        return self.page.locator(".frame", has_text=re.compile(f"^{name}$"))

    def rows(self, selector):
        rows = self.page.locator(f"{selector} tbody tr:visible").all()
        return [row.locator("td").all_text_contents() for row in rows]

    def assert_selected(self, name, samples):
        detail = rf"^{re.escape(name)}( in \S+)?: [\d.]+% \({samples:,} samples\)"
        expect(self.page.locator("#detail")).to_have_text(re.compile(detail))


class Phases(Checks):
    """Checks three windows on two ranks, of which rank 0 does four times as much work as rank 1.

    The time of `solve` to that of `store` is 3:1 in the first window and 1:3 in the second. The third window
    is not sampled.
    """

    def test_totals_match_the_report(self):
        self.open()
        self.press("[")
        for window in self.windows[:2]:
            self.assert_says("#title", window["label"])
            self.assert_says("#facts", f"{window['samples']['count']:,} samples")
            self.assert_selected("all", window["samples"]["count"])
            cards = {
                card.locator("p").first.inner_text().split()[0]: card.locator("data").get_attribute("value")
                for card in self.page.locator(".card").all()
            }
            counters = window["counters"].items()
            self.assertEqual(cards, {name: str(each["value"]) for name, each in counters if each["value"]})
            self.assertEqual(self.page.locator(".card svg").count(), len(cards))
            for name, _, share in self.rows("#hottest")[:2]:
                self.assertAlmostEqual(
                    float(share[:-1]), 100 * find_function(window, name)["self_share"], delta=0.051
                )
            threads = [thread for process in window["processes"] for thread in process["threads"]]
            self.assertEqual(
                {row[2]: row[3] for row in self.rows("#threads")},
                {str(thread["tid"]): f"{thread['samples']:,}" for thread in threads if thread["samples"]},
            )
            for warning in window["warnings"]:
                self.assert_says("#caveats", warning)
            self.press("]")

    def test_the_page_says_what_was_not_measured(self):
        self.open()
        self.press("]")
        self.assert_says("#facts", "not sampled")
        self.assert_says("#flame-title", "Not measured")
        expect(self.page.locator("#flame")).to_be_hidden()
        for name, counter in self.windows[2]["counters"].items():
            if counter["value"] is None:
                self.assert_says("#uncounted", re.compile(f"Not measured: .*{name}"))

    def test_keys_choose_the_window(self):
        self.open()
        self.assert_says("#title", "after")
        self.tab_to(".window")
        for key, label in [
            ("ArrowLeft", "before"),
            ("[", "before"),
            ("]", "after"),
            ("ArrowRight", "counted"),
        ]:
            self.press(key)
            for selector in ["#title", "#timeline .chosen", ".window:focus"]:
                self.assert_says(selector, label)

    def test_keys_move_and_zoom(self):
        self.open()
        after = self.windows[1]
        self.tab_to("#flame")
        for _ in range(20):
            if self.page.locator(".current").inner_text() != "store":
                self.press("ArrowDown")
        self.assert_selected("store", find_function(after, "store")["total"])
        self.press("ArrowRight", "Enter")
        self.assert_selected("solve", find_function(after, "solve")["total"])
        self.assertEqual(
            self.frame("solve").bounding_box()["width"], self.frame("all").bounding_box()["width"]
        )
        expect(self.frame("store")).to_have_count(0)
        self.press("[")
        self.assert_selected("solve", find_function(self.windows[0], "solve")["total"])
        self.press("Escape")
        expect(self.frame("store")).to_have_count(1)

    def test_a_click_zooms(self):
        self.open()
        self.frame("solve").click()
        expect(self.frame("store")).to_have_count(0)
        self.page.get_by_role("button", name="Zoom out").click()
        expect(self.frame("store")).to_have_count(1)

    def test_keys_search(self):
        self.open()
        store = find_function(self.windows[1], "store")
        # Outside the search field, each of these characters is a shortcut.
        self.search("nit[dx")
        self.assert_says("#legend", "0.0% matches")
        self.assert_says("#title", "after")
        self.search("STORE")
        expect(self.frame("store")).to_have_class("frame found current")
        self.assert_selected("store", store["total"])
        self.press("/", "Escape")
        expect(self.page.locator(".found")).to_have_count(0)
        self.search("main")
        share = re.search(r"([\d.]+)% matches", self.page.locator("#legend").inner_text())
        self.assertTrue(95 < float(share[1]) <= 100, "a stack with several matches counts once")

    def test_keys_invert(self):
        self.open()
        own = find_function(self.windows[1], "store")["self"]
        self.press("i", "f", "ArrowDown")
        self.assert_selected("store", own)
        self.press("ArrowDown")
        self.assert_selected("phase", own)

    def test_the_differential_graph_marks_what_grew(self):
        for file, keys in [("report.html", ["d"]), ("diff.html", [])]:
            self.open(file)
            self.press(*keys)
            for grown, shrunk in [("store", "solve"), ("solve", "store")]:
                expect(self.frame(grown)).to_have_class("frame more")
                expect(self.frame(shrunk)).to_have_class("frame less")
                self.press("x")
        changes = {row[0]: float(row[3].replace("−", "-")) for row in self.rows("#changes")[:2]}
        self.assertAlmostEqual(changes["store"], 50, delta=10)
        self.assertAlmostEqual(changes["solve"], -50, delta=10)

    def test_regions_fold_by_key(self):
        self.open()
        self.assertEqual(
            sorted((row[0].lstrip("▾"), row[3]) for row in self.rows("#regions")),
            [("solving", "2"), ("step", "2"), ("storing", "2")],
        )
        self.tab_to(".opener")
        self.press("Enter")
        expect(self.page.locator("#regions tbody tr:visible")).to_have_count(1)

    def test_the_heat_map_marks_the_busy_rank(self):
        self.open()
        _, first, second, highest = next(row for row in self.rows("#ranks") if row[0] == "store")
        self.assertEqual(int(first) + int(second), find_function(self.windows[1], "store")["self"])
        self.assertEqual(highest, f"{first}, rank 0")
        marked = self.page.locator("#ranks tr", has_text=re.compile("^store")).locator(".outlier")
        expect(marked).to_have_text(first)

    def test_light_and_dark_follow_the_system_and_a_key(self):
        def is_dark():
            colours = self.page.evaluate(
                "['backgroundColor', 'color'].map((name) => getComputedStyle(document.body)[name])"
            )
            background, foreground = (sum(map(int, re.findall(r"\d+", colour))) for colour in colours)
            self.assertGreater(abs(background - foreground), 400)
            return background < foreground

        for scheme in ["light", "dark"]:
            self.open(color_scheme=scheme)
            self.assertEqual(is_dark(), scheme == "dark")
            self.press("t")
            self.assertEqual(is_dark(), scheme == "light")

    def test_it_fits_a_narrow_screen(self):
        for file in ["report.html", "diff.html"]:
            self.open(file, viewport={"width": 360, "height": 700})
            self.assertEqual(self.page.evaluate("document.documentElement.scrollWidth"), 360)


class Names(Checks):
    """Checks a name that looks like markup.

    The file `name` holds it. It is the name of both windows, of a region, of a thread and of a function.
    """

    def test_they_stay_plain_text(self):
        def shown(name):
            return name.replace("\n", r"\n").replace("\x1b", r"\u{1b}").replace("\u202e", r"\u{202e}")

        name = Path("name").read_text(encoding="utf-8")
        for file in ["report.html", "diff.html"]:
            self.open(file)
            self.search("</script>")
            for selector in [
                "#title",
                "#windows",
                "#timeline",
                "#compare",
                "#regions",
                "#hottest",
                "#detail",
            ]:
                self.assert_says(selector, shown(name))
            expect(self.page.locator(".frame.found")).to_have_text(shown(name))
            self.assertEqual(self.rows("#threads")[0][0], shown(name[:15]))
            expect(self.page.locator("img, b:not(#detail > b)")).to_have_count(0)
            expect(self.page.locator("script")).to_have_count(2)
        self.assert_says("#changes", shown(name))


class ManyStacks(Checks):
    """Checks a window with more distinct stacks than the page keeps."""

    def test_totals_are_exact_and_the_page_says_what_it_left_out(self):
        self.open()
        window = self.windows[0]
        self.assert_selected("all", window["samples"]["count"])
        self.assert_says("#legend", "too rare to keep")
        hottest = max(window["functions"], key=lambda function: function["self"])
        self.press("i", "f", "ArrowDown")
        self.assert_selected(hottest["name"], hottest["self"])


class Python(Checks):
    """A job with 750 samples in `heavy` and 250 in `light`, all in the interpreter's `eval`."""

    def test_native_frames_are_shown_on_request(self):
        self.open()
        frames = self.page.locator(".frame")
        expect(frames).to_have_text(["all", "heavy (work.py)", "light (work.py)"])
        self.assert_says("#lines", "/src/work.py:5")
        self.page.check("#native")
        expect(frames).to_have_text(["all", "heavy (work.py)", "light (work.py)", "eval", "eval"])
        self.page.locator("#lines button").first.click()
        self.assert_says("#legend", "75.0% matches")


class Gpu(Checks):
    """Checks a window of 30 busy steps, and one of 10 stalled steps."""

    def test_the_kernels_are_listed(self):
        self.open()
        calls = {row[0]: row[-2] for row in self.rows("#gpu")}
        self.assertIn((calls["long_kernel"], calls["short_kernel"]), [("30", "30"), ("10", "10")])
        self.assert_says("#gpu", "clFinish")

    def test_a_diff_has_the_idle_time(self):
        self.open("diff.html")
        idle = next(row for row in self.rows("#gpu-changes") if row[0] == "idle")
        self.assertGreater(float(idle[2].rstrip("%")), float(idle[1].rstrip("%")))

    def test_the_flame_graph_can_end_in_kernels(self):
        self.open("gpu.html")
        expect(self.frame("long_kernel")).to_have_count(1)
        expect(self.frame("backward")).to_have_count(1)


if __name__ == "__main__":
    if sys.argv[1:2] == ["open"]:
        with chromium() as browser:
            page = browser.new_page()
            seconds = load(page, sys.argv[2])
            assert page.locator(".frame").count(), "the page has no flame graph"
            print(f"{seconds:.3f}")
    else:
        unittest.main()
