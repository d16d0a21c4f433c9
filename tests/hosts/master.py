"""Detaches as a server does, and forks a worker as soon as the first process has ended.

The worker prints its master's pid. Both end when their input does.
"""

import os
import sys

first_pid = os.getpid()
read_end, write_end = os.pipe()
if os.fork():
    # The first process ends only once the master has detached.
    os.read(read_end, 1)
    os._exit(0)
os.setsid()
os.write(write_end, b".")
while os.getppid() == first_pid:
    pass
if not os.fork():
    print(os.getppid(), flush=True)
sys.stdin.read()
