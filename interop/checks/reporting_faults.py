"""No fault of W&B's, and no death of the reporter, changes a run, holds it up, or loses or repeats a row.

    python -m checks.reporting_faults [MODE...]

Each fault is injected into four kinds of request at three times. A quick run tries one of those twelve for each.
"""

import contextlib
import itertools
import random
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from standins.wandb.rig import KEY, BackgroundJob, StandIn, paused, tiny_flags
from support.harness import BINARY, Tally, named_parts, run_seed, sample, scratch

MODES = ["hang", "slow", "down", "drop", "garbage", "500", "429", "401"]
KINDS = [None, "graphql", "file_stream", "upload"]
TIMES = ["start", "middle", "end"]
STEPS = 150
FLAGS = tiny_flags(max_steps=STEPS, num_processes=2, num_cpu_threads_per_process=1, save_strategy="no")


class FaultCase(NamedTuple):
    mode: str
    only: str | None
    when: str
    kills: bool

    def __str__(self) -> str:
        return f"{self.mode} on {self.only or 'all'} from the {self.when}{', reporter killed' * self.kills}"


def kill_reporters(job: BackgroundJob, rng: random.Random) -> None:
    """Kills the reporter a few times, mostly while it is at work: as it starts, and once training is over."""
    for moment in ["start", "start", "end", "end"]:
        while job.process.poll() is None and not (job.events(moment) and job.reporters()):
            time.sleep(0.1)
        time.sleep(rng.expovariate(3))
        for reporter in job.reporters():
            with contextlib.suppress(psutil.NoSuchProcess):
                reporter.kill()


def train(case: FaultCase, server: StandIn, folder: Path, rng: random.Random) -> tuple[BackgroundJob, str, float]:
    """Returns the job, what it printed, and how long after the end of training it exited."""
    if case.when == "start":
        server.fault(case.mode, only=case.only)
    job = BackgroundJob(folder / "out", server.env | {"WANDB_LOG_MODEL": "end"}, FLAGS | {"report_to": "wandb"})
    if case.kills:
        threading.Thread(target=kill_reporters, args=(job, rng), daemon=True).start()
    if case.when != "start":
        # The run is too short to have a middle or an end unless it is held there.
        job.until("a step", lambda: job.events("log"))
        with paused(job.events("start")[0]["rank_pids"][0]):
            job.until("a row", server.rows)
            if case.when == "middle":
                server.fault(case.mode, only=case.only)
        if case.when == "end":
            job.until("a save", lambda: job.events("saved"))
            server.fault(case.mode, only=case.only)
    printed = job.finish()
    return job, printed, time.time() - job.events("saved")[-1]["time"]


def problems(case: FaultCase, folder: Path, weights: bytes, seed: int) -> tuple[list[str], float]:
    server = StandIn(folder)
    rng = random.Random(seed)
    job, printed, late = train(case, server, folder, rng)
    before = server.state()
    was_whole = [artifact["state"] for artifact in before["artifacts"]] == ["COMMITTED"] and server.rows() == STEPS + 1

    server.fault("slow", delay=0.05)
    with subprocess.Popen(
        [BINARY, "sync", job.output], env=server.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as interrupted:
        time.sleep(rng.uniform(0, 0.8))
        interrupted.kill()
    server.fault("none")
    server.sync(job.output)
    server.sync(job.output)

    run = server.only_run()
    logs = job.events("log")
    files = [path.read_bytes() for path in job.output.rglob("*") if path.is_file()]
    claims = {
        "the weights are the same": (job.output / "model.safetensors").read_bytes() == weights,
        "it ends at most 20 s later": late <= 20 or case.mode == "slow",
        "a slow server gets everything": was_whole or case.mode != "slow",
        "it says how to send the rest": was_whole or f"shardtune sync {job.output}" in printed,
        "each row is there once": [(row["train/global_step"], row.get("train/loss")) for row in run["history"]]
        == [(log["step"], log["metrics"].get("loss")) for log in logs],
        "each line of the console is there once": len(set(run["console"])) == len(run["console"]) > STEPS,
        "the run has finished": run["exit_code"] == 0,
        "the model is there once": [artifact["state"] for artifact in server.state()["artifacts"]] == ["COMMITTED"],
        "the key is nowhere": not any(KEY.encode() in data for data in [printed.encode(), *files]),
    }
    return [claim for claim, holds in claims.items() if not holds], late


def main() -> None:
    seed = run_seed()
    tally = Tally()
    rng = random.Random(seed)
    cases = [
        FaultCase(mode, only, when, kills=rng.random() < 0.5)
        for mode in named_parts(MODES)
        for only, when in sample(itertools.product(KINDS, TIMES), 1, f"injections of {mode}")
    ]
    with scratch() as folder, ThreadPoolExecutor(12) as pool:
        BackgroundJob(folder / "alone", StandIn(folder).env, FLAGS).finish()
        weights = (folder / "alone/model.safetensors").read_bytes()
        results = [pool.submit(problems, case, folder / str(i), weights, seed + i) for i, case in enumerate(cases)]
        for case, result in zip(cases, results, strict=True):
            with tally.attempt(str(case)):
                failed, late = result.result()
                tally.expect(not failed, f"{case}: ended {late:.1f} s later" + "".join(f"; NOT {x}" for x in failed))
    tally.exit()


if __name__ == "__main__":
    main()
