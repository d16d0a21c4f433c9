"""Tests perftap's HTML pages in Chromium.

browse.py CLASS       checks the pages in this directory against the terminal's answers and known ones
browse.py open FILE   prints the seconds from navigation until the flame graph has been painted
"""

import sys
import unittest

from browse_basics import Gpu, ManyStacks, Names, Phases, Python
from browse_helpers import chromium, load
from browse_stacks import DeepStacks, ManyWindows, MovedPython, Node, Ranks
from browse_time import OldRecording, Rows

__all__ = [
    "DeepStacks",
    "Gpu",
    "ManyStacks",
    "ManyWindows",
    "MovedPython",
    "Names",
    "Node",
    "OldRecording",
    "Phases",
    "Python",
    "Ranks",
    "Rows",
]

if __name__ == "__main__":
    if sys.argv[1:2] == ["open"]:
        with chromium() as browser:
            page = browser.new_page()
            seconds = load(page, sys.argv[2])
            assert page.locator(".frame").count(), "the page has no flame graph"
            print(f"{seconds:.3f}")
    else:
        unittest.main()
