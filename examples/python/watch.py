"""Takes a window on train.py from another process, and shows its regions with pandas."""

import os

import pandas
import perftap

session = perftap.Session(os.environ.get("PERFTAP_SESSION", "train"))
regions = pandas.DataFrame(session.record(seconds=1, label="steady").regions())
regions["ms a call"] = regions["wall_ns"] / regions["calls"] / 1e6
print(regions[["path", "calls", "ms a call", "page-faults"]].to_string(index=False))
