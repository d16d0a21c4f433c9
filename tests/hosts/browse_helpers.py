"""What all checks of perftap's HTML pages share."""

import json
import re
import shutil
import subprocess
import unittest
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

# The timeout is long because only a check that is about to fail ever reaches it.
TIMEOUT_MS = 60_000

LAPTOP = {"width": 1280, "height": 800}
PHONE = {"width": 390, "height": 800}

expect.set_options(timeout=TIMEOUT_MS)


@contextmanager
def chromium():
    # Playwright turns off the sandbox, which containers often forbid. That is safe with our own pages.
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()


def load(page, file, address=""):
    """Opens a file, and returns the seconds until its flame graph was painted."""
    page.set_default_timeout(TIMEOUT_MS)
    page.goto(Path(file).resolve().as_uri() + address)
    painted = """(timeout) => new Promise((resolve, reject) => {
        setTimeout(() => reject(new Error("the page's script did not finish")), timeout);
        new PerformanceObserver((marks) => resolve(marks.getEntries()[0].startTime))
            .observe({type: "mark", buffered: true});
    })"""
    return page.evaluate(painted, TIMEOUT_MS) / 1000


def perftap(arguments):
    """Returns the JSON of a command, for the test's own session."""
    return json.loads(subprocess.check_output(f"perftap {arguments} --json", shell=True))


def text_table(arguments, title):
    """Returns the words of each row of a table in the text report."""
    text = subprocess.check_output(f"perftap {arguments}", shell=True, text=True)
    section = next(section for section in text.split("\n\n") if section.startswith(title))
    return [line.split() for line in section.splitlines()[2:]]


def find_function(window, name):
    return next(function for function in window["functions"] if function["name"] == name)


class Checks(unittest.TestCase):
    """The helpers that all groups of checks share."""

    @classmethod
    def setUpClass(cls):
        cls.browser = cls.enterClassContext(chromium())
        cls.windows = perftap("report")["windows"]

    def open(self, file="report.html", address="", **options):
        """Opens a page. The test then fails if the page logs a message, opens a dialog or makes a request."""
        self.page = self.browser.new_page(**{"viewport": LAPTOP, **options})
        errors, requests = [], set()
        self.page.on("console", lambda message: errors.append(message.text))
        self.page.on("pageerror", lambda error: errors.append(error.stack))
        self.page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        self.page.on("request", lambda request: requests.add(request.url.split("#")[0]))
        self.addCleanup(lambda: self.assertEqual((errors, requests), ([], {Path(file).resolve().as_uri()})))
        self.addCleanup(self.page.close)
        load(self.page, file, address)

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
        return self.page.locator(".frame", has_text=re.compile(f"^{re.escape(name)}$"))

    def rows(self, selector):
        """Returns the cells of the rows that are shown, without the remarks after their names."""
        cells = """(rows) => rows.map((row) => [...row.cells].map(
            (cell) => [...cell.childNodes].filter((node) => node.className !== "remark")
                .map((node) => node.textContent).join("")))"""
        return self.page.locator(f"{selector} tbody tr:visible").evaluate_all(cells)

    def click_function(self, table, name):
        self.page.locator(table).get_by_role("button", name=name, exact=True).first.click()

    def assert_selected(self, name, samples):
        detail = rf"^{re.escape(name)}: [\d.]+% \({samples:,} samples\)"
        expect(self.page.locator("#detail")).to_have_text(re.compile(detail))

    def point_at(self, element, position):
        """Moves the pointer to a position on an element, from 0 at its left edge to 1 at its right."""
        element.scroll_into_view_if_needed()
        box = element.bounding_box()
        self.page.mouse.move(box["x"] + position * box["width"], box["y"] + box["height"] / 2)

    def click_at(self, element, position):
        self.point_at(element, position)
        self.page.mouse.down()
        self.page.mouse.up()

    def tip_at(self, element, position):
        self.point_at(element, position)
        expect(self.page.locator("#tip")).to_be_in_viewport(ratio=0.99)
        return self.page.locator("#tip p").all_text_contents()

    def drag(self, element, start, end):
        self.point_at(element, start)
        self.page.mouse.down()
        self.point_at(element, end)
        self.page.mouse.up()

    def card(self, name):
        return self.page.locator("#counters .card", has_text=re.compile(f"^{name}"))

    def assert_is_diff(self, a, b):
        """Checks that comparing window `b` against `a` gives all that `perftap diff` does."""
        self.open(address=f"#window={b}")
        self.page.select_option("#compare", str(a))
        diff = perftap(f"diff {a} {b}")
        self.assertEqual(
            self.page.locator("#changes-warnings li").all_text_contents(),
            [warning.replace("`", "") for warning in diff["warnings"]],
        )
        ours = self.page.evaluate(
            """([a, b]) => compareWindows(nearestWindow(a), nearestWindow(b)).functions.map((change) =>
                [data.functions[change.function].name, change.is_script, isSignificant(change),
                 ...change.shares, change.margin])""",
            [str(a), str(b)],
        )
        theirs = [
            [
                each["name"],
                each["script"],
                each["significant"],
                each["share_a"],
                each["share_b"],
                each["interval"][1] - each["change"],
            ]
            for each in diff["functions"]
        ]
        self.assertEqual(len(ours), len(theirs))
        for our, their in zip(sorted(ours), sorted(theirs)):
            self.assertEqual(our[:3], their[:3])
            for our_number, their_number in zip(our[3:], their[3:]):
                self.assertAlmostEqual(our_number, their_number, places=9, msg=their)
        if theirs:
            printed = [
                row
                for row in text_table(f"diff {a} {b} --top 20", ("No function's", *"123456789"))
                if row[1].startswith("±")
            ]
            shown = [
                [points.replace("−", "-"), margin, in_a, in_b]
                for _, in_a, in_b, points, margin in self.rows("#changes")
            ]
            self.assertEqual(shown, [row[:4] for row in printed])
        return diff
