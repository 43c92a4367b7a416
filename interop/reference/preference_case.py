"""A tiny random model with ragged preferences, and the comparison of two runs' logs."""

import math
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from reference.check_case import Mismatch
from reference.families import FAMILIES
from reference.make_case import FLAGS, WORDS, write_checkpoint
from support.harness import write_rows
from support.pairs import UNPAIRED, Format, Pair, labelled_strings, strings

Log = list[dict[str, Any]]

# The bound on `largest_difference` in fp32.
BOUND = 1e-4
# The bounds on how far DPO's first loss is from ln 2, by --bf16.
LN_2_BOUNDS = {False: 1e-6, True: 1e-3}
ROWS_PER_STEP = 12
# An epoch ends on a step of two rows, in which one of three ranks has nothing to do.
TRAIN_ROWS = 2 * ROWS_PER_STEP + 2
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
TIMINGS = r".*(runtime|per_second)"
# TRL has no measures of the experts' balance, and leaves out an auxiliary loss whose coefficient is zero.
OPTIONAL = r"(eval_)?(expert_idle_share|expert_max_load|aux_loss)"


def make_pairs(count: int, rng: random.Random) -> list[Pair]:
    """The chosen answers lean to other words than the rejected ones, so that there is a preference to learn."""

    def text(words: list[str], most: int) -> str:
        return " ".join(rng.choices(words, k=rng.randint(1, most)))

    def pair(index: int) -> Pair:
        prompt = "\n".join(text(WORDS, 3) for _ in range(rng.randint(1, 2)))
        history = ((text(WORDS, 2), text(WORDS, 2)),) * (index % 4 == 3)
        chosen = rejected = text(WORDS[:-8], 12)
        while rejected == chosen:
            rejected = text(WORDS[8:], 12)
        # Most labels are desirable, which lifts KTO's KL term above its clamp at zero.
        return Pair(prompt, chosen, rejected, history, label=index % 6 != 1)

    return [pair(index) for index in range(count)]


class PreferenceCase:
    """Two epochs of three steps, each followed by an evaluation."""

    def __init__(self, family: str, seed: int, folder: Path) -> None:
        rng = random.Random(seed)
        self.folder, self.model, self.seed = folder, folder / "model", seed
        self.pairs, self.held_out = make_pairs(TRAIN_ROWS, rng), make_pairs(2 * ROWS_PER_STEP, rng)
        texts = [f"user\n{pair.prompt}\nassistant\n{pair.chosen} {pair.rejected}" for pair in self.pairs]
        write_checkpoint(family, texts, seed, True, torch.float32, self.model)
        (self.model / "chat_template.jinja").write_text(TEMPLATE)
        # Under longrope TRL's longest row chooses the factors of its whole batch, so no row may take the long ones.
        self.max_length = FAMILIES[family].config.get("original_max_position_embeddings", 96)

    def rows(self, command: str, form: Format, eval_rows: int = ROWS_PER_STEP) -> tuple[Log, Log]:
        """Returns the rows to train on and those to evaluate. KTO makes two rows of a pair, so it gets half as many."""
        split = 2 if command == "kto" and form not in UNPAIRED else 1
        return list(map(form, self.pairs[: TRAIN_ROWS // split])), list(map(form, self.held_out[: eval_rows // split]))

    def shared_flags(self) -> dict[str, Any]:
        """Returns the flags that shardtune and TRL both get."""
        flags = {name: value for name, value in FLAGS.items() if name not in ("dataset_text_field", "max_steps")}
        flags |= dict(max_length=self.max_length, max_grad_norm=1.0, warmup_steps=0, weight_decay=0.1)
        return flags | dict(num_train_epochs=2, eval_strategy="epoch", seed=self.seed, save_strategy="no")

    def flags(self, command: str, ranks: int, rows: tuple[Log, Log] | None = None) -> dict[str, Any]:
        """Writes the rows, by default as strings, and returns shardtune's flags, apart from --output_dir."""
        train, test = rows or self.rows(command, labelled_strings if command == "kto" else strings)
        files = dict(
            model_name_or_path=self.model,
            dataset_name=write_rows(self.folder / f"{command}-train.jsonl", train),
            eval_dataset_name=write_rows(self.folder / f"{command}-test.jsonl", test),
        )
        batch = dict(num_processes=ranks, per_device_train_batch_size=ROWS_PER_STEP // ranks)
        return self.shared_flags() | files | batch


@dataclass(frozen=True, order=True)
class Difference:
    error: float
    where: str

    def __str__(self) -> str:
        return f"{self.error:.1e} in {self.where}"


def largest_difference(got: Log, want: Log, left_out: str = "") -> Difference:
    """Compares every metric of each step and evaluation, but for timings and the names that `left_out` matches.

    An error is absolute up to a value of 1, and relative above it: float32 holds a log-probability of -100 only to
    8e-6, and a reward starts at 0."""
    got, want = ([entry for entry in log if entry.keys() & {"loss", "eval_loss"}] for log in (got, want))
    if len(got) != len(want):
        raise Mismatch(f"the log has {len(got)} entries, and should have {len(want)}")
    differences = []
    for ours, theirs in zip(got, want, strict=True):
        # TRL logs an auxiliary loss of 0 for a Granite without experts.
        theirs = {key: value for key, value in theirs.items() if value or not key.endswith("aux_loss")}
        extra = [key for key in ours if key not in theirs and not re.fullmatch(OPTIONAL, key)]
        missing = [key for key in theirs if key not in ours]
        if extra or missing:
            raise Mismatch(f"step {theirs['step']} logs {extra} too, and lacks {missing}")
        for key, value in theirs.items():
            if not re.fullmatch(f"{TIMINGS}|{left_out}", key):
                # Counts must be equal, however large they are.
                error = abs(ours[key] - value) / (1 if key.endswith("num_tokens") else max(1, abs(value)))
                where = f"{key} at step {theirs['step']} ({ours[key]:.8g}, expected {value:.8g})"
                differences.append(Difference(error if math.isfinite(error) else math.inf, where))
    return max(differences)
