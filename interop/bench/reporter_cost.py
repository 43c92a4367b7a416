"""Runs a `shardtune sft` command that reports to a W&B stand-in, and prints its reporter's and its ranks' CPU time.

python -m bench.reporter_cost COMMAND...
"""

import contextlib
import json
import sys
import time

import psutil

from standins.wandb.rig import StandIn
from support.harness import scratch

with scratch() as home:
    server = StandIn(home)
    job = psutil.Popen([*sys.argv[1:], "--report_to=wandb", "--logging_steps=1"], env=server.env)
    seconds: dict[bool, dict[int, float]] = {True: {}, False: {}}
    while job.poll() is None:
        with contextlib.suppress(psutil.Error):  # A process may end while it is being read.
            for child in job.children():
                if words := child.cmdline():
                    seconds[words[1:2] == ["reporter"]][child.pid] = sum(child.cpu_times()[:2])
        time.sleep(0.02)
    rows = len(server.only_run()["history"])
reporter, ranks = (sum(seconds[is_reporter].values()) for is_reporter in (True, False))
print(json.dumps({"rows": rows, "reporter_seconds": reporter, "rank_seconds": ranks, "share": reporter / ranks}))
sys.exit(job.returncode)
