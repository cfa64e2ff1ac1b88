"""Runs `SETUP STATEMENT`, and prints the statement's seconds and the peak RSS in KiB."""

import sys
import time

setup, statement = (compile(source, "<argument>", "exec") for source in sys.argv[1:])
exec(setup)
start = time.perf_counter()
exec(statement)
seconds = time.perf_counter() - start
with open("/proc/self/status") as status:
    print("\nmeasured", seconds, status.read().split("VmHWM:")[1].split()[0], flush=True)
