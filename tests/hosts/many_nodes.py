"""Stands in for `srun` on a job of many nodes, each with 128 ranks.

It runs one real helper, and repeats each of its responses for every node of `--nodelist`, with other ranks.
The nodes' fragments are interleaved, as Slurm would. It forks first, so that its time and memory are not
counted as the controller's.
"""

import itertools
import json
import os
import subprocess
import sys

RANKS_PER_NODE = 128
FRAGMENT_BYTES = 980


def fragments(node, response, first_rank, ranks):
    response["node"] = node
    for status in response["outcome"].get("Ok", {}).get("views", []):
        agent = status["agents"][0]
        status["agents"] = [
            {**agent, "host": node, "rank": first_rank + index} for index in range(RANKS_PER_NODE)
        ]
        status["ranks_expected"] = ranks
    text = json.dumps(response, separators=(",", ":"))
    starts = range(0, len(text), FRAGMENT_BYTES)
    return [
        f"perftap{'=' if at == starts[-1] else '+'}{node} {text[at : at + FRAGMENT_BYTES]}\n" for at in starts
    ]


def main():
    if os.fork():
        return
    nodes = sys.argv[sys.argv.index("--nodelist") + 1].split(",")
    helper = subprocess.Popen(
        ["perftap", "node"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "SLURMD_NODENAME": nodes[0]},
    )
    for line in sys.stdin:
        print(json.dumps({**json.loads(line), "accepts_fragments": False}), file=helper.stdin, flush=True)
        response = json.loads(helper.stdout.readline())
        ranks = len(nodes) * RANKS_PER_NODE
        outputs = [fragments(node, response, at * RANKS_PER_NODE, ranks) for at, node in enumerate(nodes)]
        for turn in itertools.zip_longest(*outputs, fillvalue=""):
            sys.stdout.write("".join(turn))
        sys.stdout.flush()


main()
