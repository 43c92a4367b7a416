"""A W&B stand-in on loopback, and jobs that report to it and to nothing else."""

import contextlib
import json
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from standins.wandb.server import Server
from standins.wandb.validation import Json
from support.harness import BINARY, FIXTURES, RunFailed, run, sft_command

KEY = "7" * 40


class StandIn:
    """A running server, and in `env` the environment of a job that reports to it."""

    def __init__(self, home: Path) -> None:
        self.server = server = Server(KEY)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        home.mkdir(parents=True, exist_ok=True)
        # None of the user's own settings or keys may reach a check.
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")} | {
            "HOME": str(home),
            "HF_HOME": str(home / "hf"),
            "HF_HUB_OFFLINE": "1",
            "WANDB_DIR": str(home),
            "WANDB_API_KEY": KEY,
            "WANDB_BASE_URL": server.service.url,
            "WANDB_ERROR_REPORTING": "false",
        }

    def fault(self, mode: str, **options: object) -> None:
        with self.server.lock:
            self.server.service.faults.set({"mode": mode, **options})

    def state(self) -> Json:
        with self.server.lock:
            return dict(json.loads(json.dumps(self.server.service.state())))

    def rows(self) -> int:
        with self.server.lock:
            return sum(len(found["lines"]["history"]) for found in self.server.service.runs.runs.values())

    def only_run(self) -> Json:
        """Returns the one run, which must have arrived without an error or a changed row."""
        state = self.state()
        runs: list[Json] = list(state["runs"].values())
        if len(runs) != 1 or state["errors"] or runs[0]["history_lines_changed"]:
            raise RunFailed(f"runs {list(state['runs'])}, errors {state['errors']}, or a row was changed")
        return runs[0]

    def sync(self, output: Path) -> str:
        return run([BINARY, "sync", str(output)], self.env)


def tiny_flags(**flags: object) -> dict[str, object]:
    case = FIXTURES / "llama"
    model: dict[str, object] = {"model_name_or_path": case / "model", "dataset_name": case / "train.jsonl"}
    return model | {"max_length": 32, "per_device_train_batch_size": 2, "bf16": False, "logging_steps": 1} | flags


class BackgroundJob:
    """A training command that runs in the background."""

    def __init__(self, output: Path, env: dict[str, str], flags: dict[str, object]) -> None:
        self.output, self.log = output, output.with_suffix(".log")
        with self.log.open("w") as log:
            command = sft_command(**flags, output_dir=output)
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT)

    def events(self, kind: str) -> list[Json]:
        journal = self.output / "events.jsonl"
        lines = journal.read_text().split("\n")[:-1] if journal.exists() else []
        return [json.loads(line) for line in lines if line.startswith(f'{{"event":"{kind}"')]

    def until(self, what: str, condition: Callable[[], Any]) -> None:
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            if condition():
                return
            time.sleep(0.02)
        if not condition():
            self.process.kill()
            raise RunFailed(f"never saw {what}:\n{self.log.read_text()[-2000:]}")

    def reporters(self) -> list[psutil.Process]:
        """Returns the reporter process, or nothing while there is none."""
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.process.pid).children()
            return [child for child in children if child.cmdline()[1:2] == ["reporter"]]
        return []

    def finish(self) -> str:
        """Waits for success, and returns all that was printed."""
        self.until("the end of the job", lambda: self.process.poll() is not None)
        if self.process.returncode != 0:
            raise RunFailed(f"exited with {self.process.returncode}:\n{self.log.read_text()[-2000:]}")
        return self.log.read_text()


@contextlib.contextmanager
def paused(pid: int) -> Iterator[None]:
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield
    finally:
        process.resume()
