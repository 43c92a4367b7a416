"""Runs a command and prints the peak memory of its whole process tree. It needs psutil.

    peak_memory.py COMMAND...

The figure is the sum of proportional set sizes, so a page that ranks share counts once.
Sampling slows the command: measure speed in another run.
"""

import contextlib
import sys
import time

import psutil

job = psutil.Popen(sys.argv[1:])
peak = 0
while job.poll() is None:
    with contextlib.suppress(psutil.Error):  # A process may end while it is being read.
        peak = max(peak, sum(p.memory_full_info().pss for p in [job, *job.children(recursive=True)]))
    time.sleep(0.1)
print(f'{{"peak_mb": {peak >> 20}}}')
sys.exit(job.returncode)
