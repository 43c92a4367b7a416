"""Runs that share prefixes agree with runs that do not, in every logged metric and every gradient, on random trees."""

import itertools
import math
import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file

from reference.families import FAMILIES
from reference.make_case import WORDS, write_checkpoint
from reference.preference_case import Difference, largest_difference
from support.harness import Tally, events, read_log, run, run_parts, run_seed, sample, train_command, write_rows

BOUND = 1e-5
ROWS_PER_STEP, STEPS = 12, 2
# There is a window, a delta net, a convolution, experts with an auxiliary loss, and keys that layers share.
KINDS = {"attention": ["mistral", "gemma4"], "recurrent": ["qwen3_5", "lfm2"], "experts": ["gpt_oss", "qwen3_5_moe"]}
# With no momentum, AdamW's first moment is the step's gradient. The large epsilon keeps it from magnifying rounding.
FLAGS: dict[str, object] = {
    "adam_beta1": 0,
    "adam_epsilon": 1,
    "learning_rate": 0.02,
    "max_grad_norm": 0,
    "max_steps": STEPS,
    "save_steps": 1,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": STEPS,
    "bf16": False,
    "report_to": "none",
}

# Takes a command and its flags, and returns the run's output folder.
Train = Callable[[str, dict[str, Any]], Path]


def relative_of(words: list[str], most: int, rng: random.Random) -> list[str]:
    """Returns a duplicate, a prefix, an extension, or a text that forks after the first word or anywhere."""
    kept = rng.choice([1, len(words), len(words), *(rng.randint(1, len(words)) for _ in range(3))])
    added = rng.choice([0, 1, *(rng.randint(1, most // 2) for _ in range(2))])
    return (words[:kept] + rng.choices(WORDS, k=max(added, 2 - kept)))[:most]


def random_trees(count: int, most: int, rng: random.Random) -> list[list[str]]:
    texts = [rng.choices(WORDS, k=most * 2 // 3) for _ in range(2)]
    while len(texts) < count:
        texts.append(relative_of(rng.choice(texts), most, rng))
    return texts


@dataclass(frozen=True)
class TreeCase:
    """`command` is sft, packed (which is sft with packing), dpo or kto."""

    family: str
    command: str
    ranks: int
    max_words: int = 45

    def __str__(self) -> str:
        return f"{self.command} of {self.family} on {self.ranks}"

    def rows(self, count: int, rng: random.Random) -> Iterator[dict[str, object]]:
        for index, words in enumerate(random_trees(count, self.max_words, rng)):
            # Rows start their targets at different places, so a shared token may be a target in some of them only.
            cut = rng.randint(1, len(words) - 1)
            prompt, answer = " ".join(words[:cut]), " " + " ".join(words[cut:])
            if self.command == "dpo":
                rejected = " " + " ".join(relative_of(words[cut:], self.max_words // 2, rng))
                yield {"prompt": prompt, "chosen": answer, "rejected": rejected + " stone" * (rejected == answer)}
            else:
                yield {"prompt": prompt, "completion": answer} | (
                    {"label": index % 3 > 0} if self.command == "kto" else {}
                )

    def flags(self, folder: Path, seed: int) -> dict[str, Any]:
        rng = random.Random(f"{seed} {self}")
        rows = list(self.rows(ROWS_PER_STEP * STEPS, rng))
        write_checkpoint(
            self.family, [" ".join(rng.choices(WORDS, k=500))], seed, True, torch.float32, folder / "model"
        )
        flags = FLAGS | {
            "model_name_or_path": folder / "model",
            "dataset_name": write_rows(folder / "train.jsonl", rows),
            "eval_dataset_name": write_rows(folder / "test.jsonl", self.rows(ROWS_PER_STEP, rng)),
            "num_processes": self.ranks,
            "per_device_train_batch_size": ROWS_PER_STEP // self.ranks,
            "max_length": 120,
        }
        if self.command == "packed":
            flags |= {"packing": True, "per_device_train_batch_size": 6 // self.ranks}
        # A small budget splits the step's trees among several rounds.
        return flags | rng.choice([{}, {"micro_batch_tokens": 150, "activation_checkpointing": True}])


def gradient_difference(shared: Path, separate: Path) -> Difference:
    """An error is relative to its tensor's norm. Some gradients, such as a key bias's, are only rounding, so no
    tensor counts as less than a hundredth of the largest."""
    differences = []
    for step in range(1, STEPS + 1):
        ours, theirs = (load_file(out / f"checkpoint-{step}/exp_avg.safetensors") for out in (shared, separate))
        floor = max(float(tensor.norm()) for tensor in theirs.values()) / 100
        for name, tensor in theirs.items():
            error = float((ours[name] - tensor).norm()) / max(float(tensor.norm()), floor)
            differences.append(Difference(error if math.isfinite(error) else math.inf, f"{name} at step {step}"))
    return max(differences)


def expect_agreement(case: TreeCase, folder: Path, train: Train, tally: Tally) -> None:
    with tally.attempt(str(case)):
        flags = case.flags(folder / str(case).replace(" ", "-"), run_seed())
        command = "sft" if case.command == "packed" else case.command
        shared, separate = (train(command, flags | {"share_prefixes": shares}) for shares in (True, False))
        metrics = largest_difference(read_log(shared), read_log(separate))
        gradients = gradient_difference(shared, separate)
        computed, whole = (sum(step["tokens_computed"] for step in events(out, "step")) for out in (shared, separate))
        tally.expect(
            max(metrics.error, gradients.error) <= BOUND and computed < whole,
            f"{case} computes {computed} of {whole} tokens, within {metrics}, and {gradients}",
        )


def tree_cases(kind: str) -> list[TreeCase]:
    cells = itertools.product(KINDS[kind], ["sft", "packed", "dpo", "kto"], [1, 3])
    return [TreeCase(family, command, ranks) for family, command, ranks in cells]


def on_cpu(command: str, flags: dict[str, Any]) -> Path:
    """Each run has a cache of its own, so that its reference pass shares as it does."""
    output = flags["model_name_or_path"].with_name(f"out-{flags['share_prefixes']}")
    run(train_command(command, output_dir=output, **flags), os.environ | {"SHARDTUNE_CACHE": f"{output}-cache"})
    return Path(output)


def kinds(folder: Path, tally: Tally) -> None:
    for kind in KINDS:
        for case in sample(tree_cases(kind), 2, f"cases of {kind} families"):
            expect_agreement(case, folder, on_cpu, tally)


def families(folder: Path, tally: Tally) -> None:
    others = [family for family in FAMILIES if not any(family in chosen for chosen in KINDS.values())]
    for family in sample(others, 2, "other families"):
        expect_agreement(TreeCase(family, "sft", 2), folder, on_cpu, tally)


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    run_parts({"kinds": kinds, "families": families})
