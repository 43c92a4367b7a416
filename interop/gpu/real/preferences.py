"""Judges the reference pass in bf16: at the first step every reward must be zero, however the rows are batched."""

import math
import random
from pathlib import Path

from gpu.real.check import Check
from gpu.real.models import model_folder, ragged_lengths
from reference.check_case import logged_steps
from reference.make_case import WORDS
from reference.preference_case import LN_2_BOUNDS
from support.harness import RunFailed, write_rows
from support.pairs import Pair, strings

FIRST_LOSSES = {"dpo": math.log(2), "kto": 0.5}
BATCHINGS: dict[str, dict[str, object]] = {
    "one rank": {"per_device_train_batch_size": 16},
    "two ranks, recomputed": {
        "num_processes": 2,
        "per_device_train_batch_size": 8,
        "micro_batch_tokens": 1024,
        "activation_checkpointing": True,
    },
}


def write_pairs(path: Path, count: int, longest: int) -> Path:
    rng = random.Random(0)

    def pair() -> Pair:
        prompt, chosen, rejected = (" ".join(rng.choices(WORDS, k=k)) for k in ragged_lengths(3, longest, rng))
        return Pair(f" {prompt}", chosen, rejected)

    return write_rows(path, (strings(pair()) for _ in range(count)))


def run_all(check: Check) -> None:
    pairs = write_pairs(check.folder / "pairs.jsonl", 32, 256 if check.on_gpu else 8)
    flags = {"model_name_or_path": model_folder(check, "shallow"), "dataset_name": pairs, "bf16": True, "max_steps": 2}
    for command, wanted in FIRST_LOSSES.items():
        for name, batching in BATCHINGS.items():
            with check.attempt(what := f"{command} on {name}"):
                loss = logged_steps(check.train(flags | batching, command=command))[0]["loss"]
                check.record(what, {"loss": loss})
                if not abs(loss - wanted) <= LN_2_BOUNDS[True]:
                    raise RunFailed(f"the first loss is {loss}, not {wanted}")
                check.say(f"ok    {what}: the first loss is {loss:.6f}")
