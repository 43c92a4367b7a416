"""Measures what `shardtune sync` and `shardtune report` cost on long journals.

Each journal is that of a real run of one step, with the step repeated.
"""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from standins.wandb.rig import StandIn, tiny_flags
from support.harness import BINARY, RunFailed, run, scratch, sft_command

Event = dict[str, Any]


def stretched(events: list[Event], steps: int) -> Iterator[Event]:
    start, step, log, *ending = events
    yield start | {"plan": start["plan"] | {"steps": steps}}
    for number in range(1, steps + 1):
        loss = 2 + math.sin(number) / 10 + 1 / math.sqrt(number)
        yield step | {"step": number, "loss": loss}
        yield log | {"step": number, "metrics": log["metrics"] | {"loss": loss}}
    yield from (event | {"step": steps} if "step" in event else event for event in ending)


def write_journal(folder: Path, events: list[Event], steps: int) -> Path:
    folder.mkdir()
    with (folder / "events.jsonl").open("w") as file:
        for seq, event in enumerate(stretched(events, steps)):
            stamp = {"seq": seq, "time": events[0]["time"] + seq, "runtime": float(seq)}
            file.write(json.dumps(event | stamp, separators=(",", ":")) + "\n")
    return folder


def cost(words: list[str], env: dict[str, str]) -> str:
    job = psutil.Popen([BINARY, *words], env=env)
    seconds, peak = 0.0, 0
    while job.poll() is None:
        with contextlib.suppress(psutil.Error):  # It may end while it is being read.
            seconds, peak = sum(job.cpu_times()[:2]), max(peak, job.memory_info().rss)
        time.sleep(0.005)
    if job.returncode != 0:
        raise RunFailed(f"shardtune {words[0]} exited with {job.returncode}")
    return f"{seconds:.1f} s of CPU, {peak / 1e6:.0f} MB resident"


def main() -> None:
    with scratch() as home:
        env = StandIn(home).env
        run(sft_command(**tiny_flags(max_steps=1, save_strategy="no", output_dir=home / "real")), env)
        events = [json.loads(line) for line in (home / "real/events.jsonl").read_text().splitlines()]
        for steps in (3_000, 200_000):
            server, folder = StandIn(home), write_journal(home / str(steps), events, steps)
            spent = cost(["sync", str(folder)], server.env)
            print(f"sync of {steps:,} steps: {spent}; {server.rows():,} rows arrived")
        folder = write_journal(home / "million", events, 1_000_000)
        spent = cost(["report", str(folder)], env)
        journal, page = ((folder / name).stat().st_size for name in ("events.jsonl", "report.html"))
        print(f"report of 1,000,000 steps, from {journal / 1e6:.0f} MB: {spent}, a page of {page / 1e3:.0f} kB")


if __name__ == "__main__":
    main()
