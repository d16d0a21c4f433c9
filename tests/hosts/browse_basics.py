"""Checks the page's numbers, its keys and its address, on native, Python and GPU jobs."""

import re
from pathlib import Path

from browse_helpers import Checks, find_function, text_table
from playwright.sync_api import expect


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
                for card in self.page.locator("#counters .card").all()
            }
            values = {name: str(each["value"]) for name, each in window["counters"].items() if each["value"]}
            # The card of the memory that is held has the figure of its peak.
            values["rss"] = values.pop("resident-bytes")
            self.assertEqual(cards, values)
            self.assertEqual(self.page.locator("#counters svg").count(), len(cards))
            for name, _, share, _ in self.rows("#hottest")[:2]:
                own = find_function(window, name)["self_with_inlined"] / window["samples"]["count"]
                self.assertAlmostEqual(float(share[:-1]), 100 * own, delta=0.051)
            threads = [thread for process in window["processes"] for thread in process["threads"]]
            self.assertEqual(
                {row[2]: row[4] for row in self.rows("#threads")},
                {str(thread["tid"]): f"{thread['samples']:,}" for thread in threads if thread["samples"]},
            )
            for warning in window["warnings"]:
                self.assert_says("#caveats", warning.replace("`", ""))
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
            for selector in ["#title", "#strip .chosen", ".window:focus"]:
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
                expect(self.frame("phase")).to_have_class("frame plain")
                expect(self.frame(shrunk)).to_have_class("frame less")
                self.press("x")
        changes = {row[0]: float(row[3].replace("−", "-")) for row in self.rows("#changes")[:2]}
        self.assertAlmostEqual(changes["store"], 50, delta=10)
        self.assertAlmostEqual(changes["solve"], -50, delta=10)

    def test_against_is_diff(self):
        diff = self.assert_is_diff(1, 2)
        self.assertEqual(
            {each["name"] for each in diff["functions"] if each["significant"]}, {"solve", "store"}
        )
        printed = {row[0]: row[-1] for row in text_table("diff 1 2", " ")}
        shown = {row[0]: row[-1].replace("−", "-").replace("×", "x") for row in self.rows("#figure-changes")}
        for name in ["task-clock", "page-faults", "user-time"]:
            self.assertEqual(shown[name], printed[name])
        self.assertIn(
            "B has no samples, so functions cannot be compared", self.assert_is_diff(2, 3)["warnings"]
        )

    def test_a_click_on_the_strip_chooses_a_window(self):
        self.open()
        for position, label in [(0.001, "before"), (0.999, "counted")]:
            self.click_at(self.page.locator("#strip"), position)
            self.assert_says("#title", label)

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

    def state(self):
        """Returns what the controls say, and what the picture shows."""
        return [
            self.page.evaluate("document.documentElement.dataset.theme"),
            [self.page.input_value(field) for field in ["#number", "#compare", "#search", "#from", "#to"]],
            self.page.is_checked("#invert"),
            [self.page.inner_text(part) for part in ["#title", "#legend", "#hottest"]],
            self.page.locator(".frame").all_text_contents(),
        ]

    def test_the_address_has_the_whole_view(self):
        self.open()
        states = [self.state()]
        for action in [
            lambda: self.press("["),
            lambda: self.drag(self.card("task-clock").locator(".plot"), 0.05, 0.9),
            lambda: self.frame("solve").click(),
            lambda: self.press("t"),
            lambda: self.search("sol"),
            lambda: self.page.check("#invert"),
            lambda: self.page.select_option("#compare", "2"),
            lambda: self.page.locator("#hottest").get_by_role("button", name="total").click(),
        ]:
            action()
            self.assertNotIn(self.state(), states)
            states.append(self.state())
        self.page.reload()
        self.assertEqual(self.state(), states[-1])
        address = "#" + self.page.url.split("#")[1]
        for state in reversed(states[:-1]):
            self.page.go_back()
            self.assertEqual(self.state(), state)
        self.open(address=address)
        self.assertEqual(self.state(), states[-1])

    def test_a_damaged_address_still_shows_a_window(self):
        self.open(
            address="#window=x&against=9&from=no&to=-1&zoom=a.b&function=%&sort=hottest.9&constructor=1"
        )
        self.assert_says("#notice", "no window x")
        self.assert_selected("all", self.windows[1]["samples"]["count"])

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
                "#window-choice",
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
        hottest = max(window["functions"], key=lambda function: function["self_with_inlined"])
        self.press("i", "f", "ArrowDown")
        self.assert_selected(hottest["name"], hottest["self_with_inlined"])


class Python(Checks):
    """A job with 750 samples in `heavy` and 250 in `light`, all in the interpreter's `eval`."""

    def test_native_frames_are_shown_on_request(self):
        self.open()
        frames = self.page.locator(".frame")
        expect(frames).to_have_text(["all", "heavy (work.py)", "light (work.py)"])
        self.assertEqual(self.rows("#scripts")[0], ["heavy", "work.py:4", "75.0%", "75.0%"])
        self.assertEqual(self.rows("#script-lines")[0], ["heavy", "work.py:5", "75.0%", "75.0%"])
        self.page.check("#native")
        expect(frames).to_have_text(["all", "heavy (work.py)", "light (work.py)", "eval", "eval"])
        self.click_function("#script-lines", "heavy")
        self.assert_says("#legend", "75.0% in heavy")

    def test_a_click_on_a_native_function_shows_the_native_frames(self):
        self.open()
        self.click_function("#hottest", "eval")
        expect(self.page.locator("#native")).to_be_checked()
        self.assert_selected("eval", 750)

    def test_the_script_frames_follow_a_stretch(self):
        self.open(address="#from=0&to=0.2")
        self.assert_selected("all", 200)
        self.press("f", "ArrowDown")
        self.assert_selected("heavy (work.py)", 150)


class Gpu(Checks):
    """Checks a window of 30 busy steps, and one of 10 stalled steps."""

    def test_the_kernels_are_listed(self):
        self.open()
        calls = {row[0]: row[-2] for row in self.rows("#gpu")}
        self.assertIn((calls["long_kernel"], calls["short_kernel"]), [("30", "30"), ("10", "10")])
        self.assert_says("#gpu", "clFinish")

    def test_the_time_line_has_the_queue(self):
        self.open(address="#window=1")
        lane = self.page.locator(".lane.gpu .plot").first
        self.assertTrue(
            any("long_kernel" in "".join(self.tip_at(lane, tenth / 10)) for tenth in range(1, 10))
        )

    def test_a_stretch_has_its_kernels(self):
        self.open(address="#window=1")
        expect(self.page.locator("#gpu-work")).to_have_count(0)
        self.drag(self.page.locator(".lane.gpu .plot").first, 0.1, 0.9)
        self.assertEqual(self.rows("#gpu-work")[0][0], "long_kernel")

    def test_against_has_the_gpu_too(self):
        self.open("diff.html")
        of_diff = self.rows("#gpu-changes")
        self.assertIn("clFinish", [row[0] for row in of_diff])
        self.assert_is_diff(1, 2)
        self.assertEqual(self.rows("#gpu-changes")[:7], of_diff[:7])

    def test_a_diff_has_the_idle_time(self):
        self.open("diff.html")
        idle = next(row for row in self.rows("#gpu-changes") if row[0] == "idle")
        self.assertGreater(float(idle[2].rstrip("%")), float(idle[1].rstrip("%")))

    def test_the_flame_graph_can_end_in_kernels(self):
        self.open("gpu.html")
        expect(self.frame("long_kernel")).to_have_count(1)
        expect(self.frame("backward")).to_have_count(1)
