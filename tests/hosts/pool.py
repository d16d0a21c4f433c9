"""Starts processes in each of the ways that multiprocessing and subprocess have.

Like hazards.c, it then creates the file "waiting", and ends once there is a file "go".
"""

import multiprocessing
import pathlib
import subprocess
import time


def square(n):
    return n * n


if __name__ == "__main__":
    for method in ["fork", "spawn", "forkserver"]:
        with multiprocessing.get_context(method).Pool(3) as pool:
            print(method, sum(pool.map(square, range(10_000))))
    print(subprocess.run(["sh", "-c", "exit 3"], start_new_session=True, check=False).returncode)
    pathlib.Path("waiting").touch()
    while not pathlib.Path("go").exists():
        time.sleep(0.005)
