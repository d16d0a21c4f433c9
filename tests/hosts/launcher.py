"""`launcher.py RANKS COMMAND...` starts that many ranks and waits for them, as torchrun does."""

import os
import subprocess
import sys


def main() -> None:
    count = int(sys.argv[1])
    node = int(os.environ.get("SLURM_NODEID", "0"))
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES", "1"))
    world = {"WORLD_SIZE": str(count * nodes), "TORCHELASTIC_RUN_ID": "none"}
    ranks = [
        subprocess.Popen(sys.argv[2:], env={**os.environ, **world, "RANK": str(node * count + local)})
        for local in range(count)
    ]
    sys.exit(max(rank.wait() for rank in ranks))


main()
