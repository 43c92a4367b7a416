"""Times shardtune, profiles it by kernel, and times PyTorch on the same models and rows."""

import json
import random
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from gpu.real.check import Check
from gpu.real.models import model_folder, ragged_lengths
from gpu.real.preferences import write_pairs
from reference.check_case import logged_steps
from reference.make_case import WORDS
from support.harness import events, write_texts

WARM_UP = 3
LORA = {"use_peft": True, "lora_r": 16, "lora_target_modules": "all-linear", "lora_dropout": 0.05}
METHODS: dict[str, dict[str, object]] = {
    "LoRA": LORA,
    "QLoRA": LORA | {"load_in_4bit": True},
    "8-bit AdamW": {"optim": "adamw_8bit"},
}


class Workload(NamedTuple):
    model: str
    rows: int = 8
    accumulation: int = 1
    steps: int = 23
    ragged: bool = False
    method: str = ""

    def __str__(self) -> str:
        rows = f"{self.rows * self.accumulation} {'ragged' if self.ragged else 'full'} rows"
        return f"{self.model}, {rows}{f', {self.method}' if self.method else ''}"


SMALL_STEP = Workload("Qwen2.5-1.5B")
LARGE_STEP = Workload("Qwen2.5-1.5B", accumulation=8, steps=8)
RAGGED = Workload("Qwen2.5-1.5B", rows=32, ragged=True)
DELTA_NET = Workload("Qwen3.5-0.8B")
OURS = [SMALL_STEP, LARGE_STEP, RAGGED, *(Workload("Qwen2.5-1.5B", method=name) for name in METHODS)]
OURS += [
    RAGGED._replace(method="DPO"),
    Workload("OPT-350m"),
    DELTA_NET,
    Workload("Gemma-3-1B"),
    Workload("Qwen3-30B-A3B"),
]
# Each workload comes with whether PyTorch compiles it. The headline comes first, in case time runs out.
PYTORCH = [(LARGE_STEP, True), (SMALL_STEP, True), (LARGE_STEP, False), (SMALL_STEP, False)]


def row_length(check: Check) -> int:
    return 1024 if check.on_gpu else 16


def write_workload(check: Check, workload: Workload) -> Path:
    rng, count, length = random.Random(0), workload.rows * workload.accumulation * workload.steps, row_length(check)
    if workload.method == "DPO":
        return write_pairs(check.folder / "timed.jsonl", count, length // 2)
    # A word is at least one token, so a full row is truncated to the full length.
    lengths = ragged_lengths(count, length, rng) if workload.ragged else [length] * count
    return write_texts(check.folder / "timed.jsonl", (" ".join(rng.choices(WORDS, k=words)) for words in lengths))


def train(check: Check, workload: Workload, **more: object) -> Path:
    flags: dict[str, object] = {
        "model_name_or_path": model_folder(check, workload.model), "dataset_name": write_workload(check, workload),
        "bf16": True, "max_length": row_length(check), "max_steps": workload.steps, "learning_rate": 2e-5,
        "per_device_train_batch_size": workload.rows, "gradient_accumulation_steps": workload.accumulation,
        "lr_scheduler_type": "constant",
    }  # fmt: skip
    command = "dpo" if workload.method == "DPO" else "sft"
    return check.train(flags | METHODS.get(workload.method, {}) | more, command=command)


def show(check: Check, name: str, result: dict[str, float], beside: str) -> None:
    """A speed means nothing without a loss and a gradient norm that show that the model trained."""
    check.record(name, result)
    numbers = f"loss {result['loss']:.4f}, gradient norm {result['grad_norm']:.4f}"
    check.say(f"{name:48}{result['tokens_per_second']:9.0f} tokens/s  {beside}; {numbers}")


def ours(check: Check) -> None:
    for workload in OURS:
        with check.attempt(str(workload)):
            output = train(check, workload)
            steps, last = events(output, "step"), logged_steps(output)[-1]
            timed, seconds = steps[WARM_UP:], steps[-1]["time"] - steps[WARM_UP - 1]["time"]
            result = {
                "tokens_per_second": sum(step["tokens"] for step in timed) / seconds,
                # This counts the time between steps too, which the journal's own share does not.
                "share_of_peak": sum(step.get("share_of_peak", 0) * step["seconds"] for step in timed) / seconds,
                "first_step_seconds": steps[0]["seconds"],
                "peak_bytes": max(max(entry.get("peak_memory", [0])) for entry in events(output, "log")),
                "loss": last["loss"],
                "grad_norm": last["grad_norm"],
            }
            beside = f"{result['share_of_peak']:.1%} of peak, {result['peak_bytes'] / 1e9:.1f} GB"
            show(check, str(workload), result, beside)
            shutil.rmtree(output)


def profile(check: Check) -> None:
    for workload in (SMALL_STEP, RAGGED, DELTA_NET):
        with check.attempt(str(workload)):
            output = train(check, workload, max_steps=8, profile=True)
            (table,) = (event["text"] for event in events(output, "notice") if event["text"].startswith("Where rank 0"))
            check.record(str(workload), table.splitlines())
            check.say(f"{workload}. {table}")
            shutil.rmtree(output)


def pytorch(check: Check) -> None:
    for workload, compiled in PYTORCH:
        name = f"{workload}, {'compiled' if compiled else 'eager'}"
        with check.attempt(name):
            command = [sys.executable, "-m", "bench.peer", "torch", str(model_folder(check, workload.model))]
            command += [str(write_workload(check, workload)), "--bf16", *["--compile"] * compiled]
            flags = {"batch": workload.rows, "accumulation": workload.accumulation, "max_length": row_length(check)}
            flags |= {"steps": workload.steps, "warmup": WARM_UP}
            printed = check.run([*command, *(f"--{flag}={value}" for flag, value in flags.items())])
            objects = [json.loads(line) for line in printed.splitlines() if line.startswith('{"')]
            result = {key: value for each in objects for key, value in each.items()}
            beside = "shardtune has not been timed"
            if own := check.results.get("timings", {}).get(str(workload)):
                beside = f"shardtune is {own['tokens_per_second'] / result['tokens_per_second']:.2f} times as fast"
            show(check, name, result, beside)
