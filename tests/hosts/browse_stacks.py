"""Checks the page on recordings that are made up, so that every number is known."""

import re
import subprocess

from browse_helpers import PHONE, Checks
from playwright.sync_api import expect


class DeepStacks(Checks):
    """Checks 1,000 samples under `__libc_start_call_main`.

    `call` has 100 of its own near the top and 300 at a depth of 32, where it also calls `leaf` for 200. `rare` has 1.
    """

    def test_a_click_is_exact_and_goes_to_the_widest_box(self):
        self.open()
        self.click_function("#hottest", "call")
        expect(self.page.locator(".frame.found")).to_have_text(["call", "call"])
        self.assert_selected("call", 500)
        expect(self.page.locator(".frame.current")).to_be_in_viewport()
        self.assertEqual(
            self.rows("#callers"),
            [["level30", "50.0%"], ["main", "10.0%"], ["(its own code)", "40.0%"], ["leaf", "20.0%"]],
        )

    def test_a_click_zooms_in_on_a_box_that_is_too_narrow_to_draw(self):
        self.open()
        self.click_function("#hottest", "rare")
        self.assert_selected("rare", 1)
        expect(self.frame("rare")).to_be_in_viewport()

    def test_the_name_and_the_share_are_at_the_pointer(self):
        self.open()
        self.assertEqual(self.tip_at(self.frame("leaf"), 0.5)[:2], ["leaf", "20.0% (200 samples)"])
        tip, box = self.page.locator("#tip").bounding_box(), self.frame("leaf").bounding_box()
        self.assertLess(abs(tip["y"] - box["y"]), tip["height"] + 30)

    def test_only_a_later_scroll_hides_what_is_at_the_pointer(self):
        self.open()
        # Within one script, the pointer is sure to move before the browser tells of the scroll.
        scroll_and_point = """(frame) => new Promise((resolve) => {
            addEventListener("scroll", resolve, {once: true});
            scrollBy(0, 20);
            const {x, y} = frame.getBoundingClientRect();
            frame.dispatchEvent(new MouseEvent("mousemove", {bubbles: true, clientX: x + 5, clientY: y + 5}));
        })"""
        self.frame("leaf").evaluate(scroll_and_point)
        self.assertTrue(self.page.locator("#tip").is_visible())
        self.page.evaluate("scrollBy(0, 20)")
        expect(self.page.locator("#tip")).to_be_hidden()

    def test_a_deep_zoom_is_at_the_top(self):
        self.open()
        self.frame("level30").click()
        expect(self.page.locator(".frame")).to_have_text(
            ["all", "… 29 more frames", "level28", "level29", "level30", "call", "leaf"]
        )
        expect(self.frame("level30")).to_be_in_viewport()
        self.press("ArrowUp", "ArrowUp", "ArrowUp", "Enter")
        self.assert_selected("level27", 500)

    def test_invert_keeps_the_zoom(self):
        self.open()
        self.frame("level30").click()
        self.press("i")
        self.assert_selected("all under level30", 500)
        self.press("ArrowDown")
        self.assert_selected("call", 300)
        self.press("i")
        self.assert_selected("level30", 500)
        self.press("Escape", "i")
        self.frame("call").first.click()
        self.press("i")
        self.assert_selected("all that end in call", 400)

    def test_spaces_around_a_search_do_not_count(self):
        self.open()
        self.search(" leaf ")
        self.assert_says("#legend", "20.0% matches")
        self.assert_selected("leaf", 200)

    def test_a_table_can_be_sorted_by_total(self):
        self.open()
        self.page.locator("#hottest").get_by_role("button", name="total").click()
        self.assertEqual([row[3] for row in self.rows("#hottest")[:3]], ["100.0%", "100.0%", "60.0%"])


class Node(Checks):
    """Checks six functions of one script in a deep directory, and two builtins that differ only at their ends."""

    def test_no_two_rows_read_alike(self):
        for viewport in [{"width": 1280, "height": 800}, PHONE]:
            self.open(viewport=viewport)
            for table, count in [("#hottest", 8), ("#scripts", 6)]:
                self.assertEqual(len({tuple(row[:2]) for row in self.rows(table)}), count)
            is_cut = "(cells) => cells.some((cell) => cell.scrollWidth > cell.clientWidth)"
            self.assertFalse(self.page.locator("#tables td, #tables .scroll").evaluate_all(is_cut))
            self.assertEqual(self.rows("#scripts")[0][:2], ["(anonymous)", "server.js:6"])


class Ranks(Checks):
    """Checks windows of 8 and of 200 ranks. The last rank has 877 samples in `solve`, and the others have 100."""

    def test_a_phone_shows_whole_numbers_and_the_slow_rank(self):
        for window, slow_rank in [(1, 7), (2, 199)]:
            self.open(address=f"#window={window}", viewport=PHONE)
            outlier = self.page.locator("#ranks .outlier")
            outlier.evaluate("(cell) => scrollTo(0, scrollY + cell.getBoundingClientRect().top - 300)")
            expect(outlier).to_be_in_viewport(ratio=0.99)
            expect(self.page.locator("#ranks").get_by_text(f"877, rank {slow_rank}")).to_be_in_viewport(
                ratio=0.99
            )
            expect(outlier).to_have_text("877" if window == 1 else "")
            is_cut = "(cells) => cells.some((cell) => cell.scrollWidth > cell.clientWidth)"
            self.assertFalse(self.page.locator("#ranks td, #ranks .scroll").evaluate_all(is_cut))


class MovedPython(Checks):
    """Checks four windows of Python: two checkouts, one with unread frames, and one with no Python frames."""

    def test_against_is_diff_for_every_pair(self):
        warnings = set()
        for a, b in [(1, 2), (2, 1), (1, 3), (3, 2), (1, 4)]:
            warnings.update(warning[:13] for warning in self.assert_is_diff(a, b)["warnings"])
        self.assertLessEqual({"Python's file", "Python frames", "only one has "}, warnings)

    def test_a_change_that_could_be_chance_has_no_colour(self):
        self.open(address="#window=2&against=1")
        expect(self.frame("heavy (work.py)")).to_have_class("frame less")
        expect(self.frame("steady (work.py)")).to_have_class("frame plain")
        self.assertIn("could be chance", " ".join(self.tip_at(self.frame("steady (work.py)"), 0.5)))


class ManyWindows(Checks):
    """Checks 300 windows, in which `parse` has 10% of the samples before window 143 and 40% from there on."""

    def test_a_number_can_be_typed(self):
        self.open(viewport=PHONE)
        self.page.fill("#number", "143")
        self.press("Enter")
        expect(self.page.locator("#title")).to_have_text("Window 143")
        expect(self.page.locator("#notice")).to_be_hidden()
        self.assertEqual(self.page.evaluate("document.documentElement.scrollWidth"), PHONE["width"])

    def test_a_trend_marks_its_change_and_every_click_is_on_a_window(self):
        self.open()
        card = self.page.locator("#trends .card", has_text=re.compile("^parse"))
        self.assertEqual(self.tip_at(card.locator(".trend"), 0.752)[1], "parse: 40.0%")
        for position in [0.1, 0.333, 0.9]:
            self.click_at(card.locator(".trend"), position)
            self.assertAlmostEqual(int(self.page.input_value("#number")), 300 * position, delta=6)
        card.get_by_role("button", name="10.0% → 40.0% at 143").click()
        expect(self.page.locator("#title")).to_have_text("Window 143")

    def test_a_window_that_the_page_lacks_gives_its_command(self):
        self.open()
        held = self.page.locator("#compare option").evaluate_all("(all) => all.map((option) => option.value)")
        missing = next(number for number in range(1, 301) if str(number) not in held)
        self.press("w")
        self.page.keyboard.type(f"{missing}\n")
        self.assert_says("#notice code", f"-w {missing} --html")

    def test_any_two_can_be_compared(self):
        self.assert_is_diff(1, 300)

    def test_merged_windows_have_their_numbers_and_no_time(self):
        subprocess.run(
            "perftap report -w 3-9 --merge --html merged.html", shell=True, check=True, capture_output=True
        )
        self.open("merged.html")
        self.assert_says("#title", "Windows 3 to 9 (7 merged)")
        self.assert_selected("all", 3500)
        expect(self.page.locator("#stretch")).to_be_hidden()

    def test_the_diff_of_a_merged_baseline_is_shown_as_it_is(self):
        subprocess.run("perftap diff 1-20 200 --html diff.html", shell=True, check=True, capture_output=True)
        self.open("diff.html")
        self.assert_says("#changes-sides", "A: windows 1 to 20 (20 merged)")
        self.assertEqual(
            sorted(row[:4] for row in self.rows("#changes")),
            [["parse", "10.0%", "40.0%", "+30.0"], ["serve", "90.0%", "60.0%", "−30.0"]],
        )
