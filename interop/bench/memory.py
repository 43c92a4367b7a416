"""Measures shardtune's memory against its own plan, as peak_memory.py counts it. It exits 1 if a claim fails.

plan    the plan is within 10% of the peak, with and without LoRA and recomputation
growth  the peak does not grow with steps, accumulation or eval's models, nor faster than the length of a row
cap     under --max_memory the same command fits itself and gives the same losses, or refuses at once
large   a random model of Qwen2.5-7B's shape takes a LoRA step in 24 GB; it needs 16 GB of disk
qlora   one of Qwen3-14B's shape takes a QLoRA step in 13 GB; it needs 30 GB of disk
"""

import argparse
import itertools
import json
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from support.harness import INTEROP, Tally, run, scratch, sft_command, write_texts

LORA: dict[str, Any] = dict(use_peft=True, lora_target_modules="all-linear")
QWEN_7B = dict(
    model_type="qwen2", vocab_size=152064, hidden_size=3584, intermediate_size=18944, num_hidden_layers=28,
    num_attention_heads=28, num_key_value_heads=4, rope_theta=1e6, dtype="bfloat16",
)  # fmt: skip
QWEN_14B = dict(
    model_type="qwen3", vocab_size=151936, hidden_size=5120, intermediate_size=17408, num_hidden_layers=40,
    num_attention_heads=40, num_key_value_heads=8, head_dim=128, rope_theta=1e6, dtype="bfloat16",
)  # fmt: skip


class MemoryUse(NamedTuple):
    """One run's planned and peak memory, in MiB over all ranks, with its losses."""

    planned: float
    peak: float
    losses: list[float]
    # The micro-batch size and the recomputation that the plan chose.
    choices: str

    def holds(self) -> bool:
        return abs(self.planned / self.peak - 1) <= 0.1 and all(map(math.isfinite, self.losses))

    def __str__(self) -> str:
        return f"planned {self.planned:.0f} MiB, peak {self.peak:.0f} MiB ({self.planned / self.peak - 1:+.1%})"


def measure(job: dict[str, Any]) -> MemoryUse:
    with scratch() as out:
        command = sft_command(output_dir=out, **job)
        plan = json.loads(run([command[0], "plan", "--json", *command[2:]]).splitlines()[-1])["memory"]
        printed = run([sys.executable, str(INTEROP / "bench/peak_memory.py"), *command], timeout=3600)
        history = json.loads((out / "trainer_state.json").read_text())["log_history"]
    return MemoryUse(
        plan["total"] * job["num_processes"] / 2**20,
        json.loads(printed.splitlines()[-1])["peak_mb"],
        [entry["loss"] for entry in history if "loss" in entry],
        f"{plan['micro_batch_tokens']} tokens at once, {plan['recomputed_blocks']} blocks recomputed",
    )


def workload(workloads: Path, model: str = "smollm2-135m", ranks: int = 2) -> dict[str, Any]:
    """Returns the flags for one step of four 512-token rows, or of one for each rank if that is more."""
    return dict(
        model_name_or_path=workloads / model, dataset_name=workloads / "full.jsonl", max_length=512, max_steps=1,
        num_processes=ranks, per_device_train_batch_size=max(1, 4 // ranks), logging_steps=1, save_strategy="no",
        device="cpu",
    )  # fmt: skip


def plan(args: argparse.Namespace, tally: Tally) -> None:
    for model, ranks, lora, recompute in itertools.product(args.models, args.ranks, [False, True], [False, True]):
        job = workload(args.workloads, model, ranks) | (LORA if lora else {})
        measured = measure(job | dict(activation_checkpointing=recompute))
        name = f"{model}, {ranks} rank(s), {'LoRA' if lora else 'full'}{', recomputed' if recompute else ''}"
        tally.expect(measured.holds(), f"{name:42} {measured}")


def eval_peak(job: dict[str, Any], models: int) -> float:
    binary, _, *flags = sft_command(test_split_size=2, **job)
    command = [binary, "eval", *[str(job["model_name_or_path"])] * models, *flags]
    printed = run([sys.executable, str(INTEROP / "bench/peak_memory.py"), *command], timeout=3600)
    return float(json.loads(printed.splitlines()[-1])["peak_mb"])


def growth(args: argparse.Namespace, tally: Tally) -> None:
    job = workload(args.workloads) | dict(per_device_train_batch_size=1, max_length=128, micro_batch_tokens=128)
    once = measure(job).peak
    for flag in ("max_steps", "gradient_accumulation_steps"):
        peak = measure(job | {flag: 12}).peak
        tally.expect(peak <= 1.02 * once, f"--{flag} 12 takes {peak:.0f} MiB, and 1 takes {once:.0f}")
    one, three = (eval_peak(job, models) for models in (1, 3))
    tally.expect(three <= 1.15 * one, f"eval of three models takes {three:.0f} MiB, and of one {one:.0f}")
    with scratch() as folder:
        rows = [json.loads(line)["text"] for line in (args.workloads / "full.jsonl").read_text().splitlines()]
        job = workload(args.workloads, ranks=1) | dict(
            dataset_name=write_texts(folder / "a.jsonl", [" ".join(rows[:20])])
        )
        # The plan is linear in the length, and holds one chunk of logits.
        measured = measure(job | dict(max_length=8192))
        tally.expect(measured.holds(), f"a row of 8,192 tokens, loss {measured.losses[0]:.3f}: {measured}")


def cap(args: argparse.Namespace, tally: Tally) -> None:
    job = workload(args.workloads) | dict(max_steps=2)
    plain = measure(job)
    print(f"     with no cap: {plain}; losses {plain.losses}")
    # The lower cap leaves little more than the weights, gradients and moments, so nearly every block is recomputed.
    for share in (0.99, 0.91):
        limit = int(share * plain.peak)
        capped = measure(job | dict(max_memory=f"{limit}MiB"))
        # Micro-batches of other sizes round differently in bf16.
        same = all(math.isclose(*pair, rel_tol=2e-3) for pair in zip(capped.losses, plain.losses, strict=True))
        tally.expect(
            capped.peak <= limit and same, f"in {limit} MiB: {capped}; {capped.choices}; losses {capped.losses}"
        )
    with scratch() as out:
        began = time.monotonic()
        done = subprocess.run(sft_command(output_dir=out, max_memory="200MB", **job), capture_output=True, text=True)
        refused = done.returncode != 0 and "does not fit" in done.stderr
        tally.expect(refused, f"in 200 MB it refuses, after {time.monotonic() - began:.1f} s")


def write_large_model(config: dict[str, Any], folder: Path, tokenizer: Path) -> None:
    """Its matrices repeat one run of random numbers, so that it is written as fast as the disk allows."""
    import torch
    import transformers as hf

    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer / name, folder)
    with torch.device("meta"):
        parameters = dict(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(folder)).named_parameters())
    header, end = {}, 0
    for name, p in parameters.items():
        header[name] = dict(dtype="BF16", shape=list(p.shape), data_offsets=[end, end := end + 2 * p.numel()])
    noise, ones = (x.bfloat16().view(torch.uint8).numpy() for x in (0.02 * torch.randn(8388593), torch.ones(1 << 16)))
    with (folder / "model.safetensors").open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for name, p in parameters.items():
            source = ones if "norm" in name else noise
            for start in range(0, 2 * p.numel(), len(source)):
                file.write(source[: 2 * p.numel() - start].data)


def large(args: argparse.Namespace, tally: Tally) -> None:
    with scratch() as folder:
        write_large_model(QWEN_7B, folder, args.workloads / "smollm2-135m")
        job = workload(args.workloads) | LORA | dict(model_name_or_path=folder, per_device_train_batch_size=1)
        measured = measure(job | dict(max_length=32, max_memory="24GB"))
        fits = measured.holds() and measured.peak <= 24e9 / 2**20
        tally.expect(fits, f"Qwen2.5-7B's shape, two rows of 32 tokens, loss {measured.losses[0]:.2f}: {measured}")


def qlora(args: argparse.Namespace, tally: Tally) -> None:
    with scratch() as folder:
        write_large_model(QWEN_14B, folder, args.workloads / "smollm2-135m")
        job = workload(args.workloads) | LORA | dict(model_name_or_path=folder, per_device_train_batch_size=1)
        measured = measure(job | dict(max_length=64, max_steps=1, load_in_4bit=True))
        fits = measured.holds() and measured.peak <= 13e9 / 2**20
        tally.expect(fits, f"Qwen3-14B's shape, two rows of 64 tokens, loss {measured.losses[0]:.2f}: {measured}")


def main() -> None:
    parts = {part.__name__: part for part in (plan, growth, cap, large, qlora)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--models", nargs="+", default=["smollm2-135m", "opt-350m"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[1, 2, 8])
    args = parser.parse_args()
    tally = Tally()
    for part in args.parts:
        with tally.attempt(part):
            parts[part](args, tally)
    tally.exit()


if __name__ == "__main__":
    main()
