"""Detaches as a server does, and forks a worker as soon as the first process has gone.

The worker prints its master's pid. Both end with their input.
"""

import os
import sys

first = os.getpid()
has_detached, tell = os.pipe()
if os.fork():
    os.read(has_detached, 1)
    os._exit(0)
os.setsid()
os.write(tell, b".")
while os.getppid() == first:
    pass
if not os.fork():
    print(os.getppid(), flush=True)
sys.stdin.read()
