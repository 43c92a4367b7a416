"""Tiny jobs, and the same jobs on the command line."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path
from typing import Any

from shardtune._binary import find_binary

REPOSITORY = Path(__file__).parents[2]
CASE = REPOSITORY / "crates/shardtune/tests/fixtures/qwen3"
MODEL = str(CASE / "model")
TEXTS = str(CASE / "train.jsonl")
SHORT: dict[str, Any] = {"max_steps": 2, "per_device_train_batch_size": 2, "max_length": 16, "learning_rate": 0.01}
# No test lets this job reach its end.
ENDLESS: dict[str, Any] = SHORT | {"max_steps": 1_000_000, "lr_scheduler_type": "constant"}


def rows(path: str | Path = TEXTS) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(path).read_text().split("\n") if line]


def pairs() -> list[dict[str, Any]]:
    return [{"prompt": f"rank {n}", "chosen": " shard", "rejected": f" stone {n}"} for n in range(8)]


def write_rows(path: str, data: list[dict[str, Any]]) -> str:
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in data))
    return path


def shardtune(*words: str, **flags: object) -> str:
    line = [str(find_binary()), *words, *(f"--{name}={value}" for name, value in flags.items())]
    done = subprocess.run(line, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def weights(folder: str | Path) -> bytes:
    (file,) = Path(folder).glob("*model.safetensors")
    return file.read_bytes()


def by_command(method: str = "sft", /, **flags: object) -> bytes:
    """Returns the weights of the short job with these changes."""
    job = SHORT | {"model_name_or_path": MODEL, "dataset_name": TEXTS, "output_dir": "by-command"} | flags
    shardtune(method, **job)
    return weights(str(job["output_dir"]))


def events(kind: str, folder: str = "out") -> list[dict[str, Any]]:
    return [event for event in rows(Path(folder, "events.jsonl")) if event["event"] == kind]
