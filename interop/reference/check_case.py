"""Compares a trainer's output directory with a case from make_case.py.

    python -m reference.check_case CASE OUTPUT_DIR [--bf16]

Reads trainer_state.json (from OUTPUT_DIR, or else its highest checkpoint-N) and loads the final
model and tokenizer from OUTPUT_DIR through transformers. Prints the worst errors last.
Exits 0 within tolerance, 1 otherwise.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from reference.float64_loop import mean_loss
from reference.loading import from_pretrained
from reference.make_case import encode
from reference.wrappers import not_carried
from support.harness import read_log, read_texts

# Relative errors: (float32 bound, bfloat16 bound). PyTorch itself reaches about 1e-5 on one
# tensor in float32, and 0.15 in bfloat16 (OPT, whose ReLUs flip). Only the float32 bounds are
# tight enough to catch every small mistake, such as a wrong epsilon or missing clipping.
BOUNDS = {
    "learning_rate": (1e-6, 1e-6),
    "num_tokens": (0, 0),
    "loss": (1e-5, 2e-3),
    "grad_norm": (1e-4, 3e-2),
    "final_loss": (1e-5, 2e-3),  # This is the saved model's loss, so a damaged config.json shows too.
    # An update is final minus initial weights. Its error is an L2 norm over that of the expected update.
    "update, all tensors": (1e-3, 1.2e-1),
    "update, one tensor": (5e-3, 3e-1),
}

# Each item is a key of BOUNDS, the error, and where it was found.
Errors = Iterator[tuple[str, float, str]]


class Mismatch(Exception):
    """The output cannot be compared at all."""


@dataclass
class WorstError:
    """The largest error of one kind."""

    kind: str
    error: float
    bound: float
    where: str

    @property
    def ratio(self) -> float:
        """The error over its bound, so that at most 1 passes."""
        return self.error / (self.bound or 1e-30)

    def details(self) -> str:
        return f"{self.kind:20} {self.error:.1e} (bound {self.bound:.1e})  {self.where}"

    def __str__(self) -> str:
        return f"{'ok  ' if self.ratio <= 1 else 'FAIL'} {self.details()}"


def relative(got: float, want: float) -> float:
    error = abs(got - want) / (abs(want) or 1e-12)
    return error if math.isfinite(error) else math.inf


def load(folder: Path, dtype: torch.dtype = torch.float64) -> Any:
    """Loads the model in a folder, which must have no missing, stray or misshapen tensor."""
    model, info = from_pretrained(folder, dtype, output_loading_info=True)
    if problems := {kind: keys for kind, keys in info.items() if keys}:
        raise Mismatch(f"{folder}: {problems}")
    return model.eval()


def logged_steps(output: Path) -> list[dict[str, Any]]:
    """Returns the entries of the run's log that hold a training loss."""
    states = sorted(output.glob("checkpoint-*/trainer_state.json"), key=lambda p: int(p.parent.name.split("-")[1]))
    states += output.glob("trainer_state.json")
    if not states:
        raise Mismatch(f"no trainer_state.json in {output} or its checkpoints")
    return [entry for entry in read_log(states[-1].parent) if "loss" in entry]


def check_carried(case: Path, output: Path) -> None:
    """The export of a wrapper must have the case's towers, extra tensors and processor files, byte for byte."""
    names = json.loads((case / "expected.json").read_text()).get("carried")
    if names and (changed := list(not_carried(case / "model", output, names))):
        raise Mismatch(f"{output} lacks or has changed {changed}")


class Case:
    """A case, loaded once to compare any number of outputs with it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.expected = json.loads((folder / "expected.json").read_text())
        self.start, self.final = (dict(load(folder / name).named_parameters()) for name in ("model", "final"))

    def flags(self, ranks: int) -> dict[str, Any]:
        """Returns the flags that reproduce the case on `ranks` ranks, apart from --num_processes and --output_dir."""
        files = {"model_name_or_path": self.folder / "model", "dataset_name": self.folder / "train.jsonl"}
        return {**self.expected["flags"], **self.expected["batch_flags"][str(ranks)], **files}

    @torch.no_grad()
    def compare(self, output: Path, bf16: bool) -> list[WorstError]:
        """Returns the largest error of each kind. Last comes the one nearest to its bound, or furthest past it."""
        try:
            errors = [*self.log_errors(output), *self.model_errors(output)]
            self.check_tokenizer(output)
            check_carried(self.folder, output)
        except (OSError, RuntimeError) as refusal:  # from_pretrained raises these.
            raise Mismatch(refusal) from refusal
        worst = []
        for kind, bounds in BOUNDS.items():
            error, where = max((error, where) for k, error, where in errors if k == kind)
            worst.append(WorstError(kind, error, bounds[bf16], where))
        return sorted(worst, key=lambda entry: entry.ratio)

    def log_errors(self, output: Path) -> Errors:
        log, steps = logged_steps(output), self.expected["steps"]
        got_steps, want_steps = ([entry["step"] for entry in entries] for entries in (log, steps))
        if got_steps != want_steps:
            raise Mismatch(f"{output} logs steps {got_steps}, expected {want_steps}")
        for got, want in zip(log, steps, strict=True):
            for key in ("learning_rate", "num_tokens", "loss", "grad_norm"):
                if got.get(key) is None:
                    raise Mismatch(f"step {want['step']} logs no {key}")
                where = f"step {want['step']}: {got[key]:.8g}, expected {want[key]:.8g}"
                yield key, relative(got[key], want[key]), where

    def model_errors(self, output: Path) -> Errors:
        model = load(output)
        got = dict(model.named_parameters())
        if got.keys() != self.final.keys():  # For example, tied embeddings may have come back untied.
            raise Mismatch(f"parameters differ: {sorted(got.keys() ^ self.final.keys())}")
        errors, updates = [], []
        for name, want in self.final.items():
            error, update = got[name] - want, want - self.start[name]
            left_out = slice(*self.expected["zero_gradient"].get(name, [0, 0]))
            error[left_out] = update[left_out] = 0
            if update.any():
                errors.append(error.norm().item())
                updates.append(update.norm().item())
                yield "update, one tensor", relative(updates[-1] + errors[-1], updates[-1]), name
        all_errors, all_updates = math.hypot(*errors), math.hypot(*updates)
        yield "update, all tensors", relative(all_updates + all_errors, all_updates), f"{len(errors)} tensors"
        loss, want_loss = mean_loss(model, self.expected["input_ids"]).item(), self.expected["final_loss"]
        yield "final_loss", relative(loss, want_loss), f"{loss:.8g}, expected {want_loss:.8g}"

    def check_tokenizer(self, output: Path) -> None:
        tokenizer = hf.AutoTokenizer.from_pretrained(output)
        texts = read_texts(self.folder / "train.jsonl")
        max_length = self.expected["flags"]["max_length"]
        if [encode(tokenizer, text, max_length) for text in texts] != self.expected["input_ids"]:
            raise Mismatch(f"the tokenizer in {output} is missing or gives other ids than the case's")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--bf16", action="store_true", help="bounds for bfloat16 compute with float32 master weights")
    args = parser.parse_args()
    hf.logging.disable_progress_bar()
    try:
        worst = Case(args.case).compare(args.output_dir, args.bf16)
    except Mismatch as problem:
        print(f"FAIL: {problem}")
        return 1
    print(*worst, sep="\n")
    return int(worst[-1].ratio > 1)


if __name__ == "__main__":
    sys.exit(main())
