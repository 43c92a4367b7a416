"""The other losses, NEFTune, frozen parameters, DoRA's dropout and 8-bit AdamW follow TRL, on three ranks.

python -m checks.methods [losses] [neftune] [frozen] [dora] [adamw_8bit]
"""

import random
import re
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import peft
import torch
import transformers as hf

from checks.experts import write_source
from checks.trl_curve import LOSS_BOUND
from reference.check_case import BOUNDS, load, logged_steps, relative
from reference.draws import hashes
from reference.make_case import make_case, make_texts
from support.harness import Tally, read_texts, run_parts, run_seed, sft, write_texts
from support.trl_run import train_with_trl

Log = list[dict[str, Any]]
ROWS_PER_STEP = 6
SEED = 42
# TRL takes a row at a time, so that nothing is padded, and in order, so that a forward pass's row is known.
COMMON: dict[str, Any] = dict(train_sampling_strategy="sequential", per_device_train_batch_size=1, seed=SEED)


class Job:
    """One epoch over a fresh case, in shardtune and in TRL."""

    def __init__(self, family: str, folder: Path) -> None:
        self.family, self.folder = family, folder
        self.flags = make_case(family, run_seed(), True, folder)["flags"] | COMMON
        self.texts = read_texts(folder / "train.jsonl")
        self.flags |= dict(max_steps=len(self.texts) // ROWS_PER_STEP, warmup_steps=0)
        self.model = load(folder / "model", torch.float32)
        self.model.loss_type = self.model.loss_type or "ForCausalLM"
        self.row = -1

    def count_rows(self) -> None:
        def count(*_: Any) -> None:
            self.row += 1

        self.model.get_input_embeddings().register_forward_pre_hook(count)

    def hashes(self, site: str, x: torch.Tensor) -> torch.Tensor:
        return hashes(SEED, 1 + self.row // ROWS_PER_STEP, self.row, site, (x.shape[1], x.shape[2]))

    def expect_same(self, tally: Tally, name: str, both: dict[str, Any], **ours: object) -> None:
        inputs = dict(model_name_or_path=self.folder / "model", dataset_name=self.folder / "train.jsonl")
        flags = self.flags | both | dict(gradient_accumulation_steps=ROWS_PER_STEP // 3)
        sft(num_processes=3, output_dir=self.folder / "out", save_strategy="no", **inputs, **flags, **ours)
        flags |= dict(gradient_accumulation_steps=ROWS_PER_STEP, pad_to_multiple_of=None)
        theirs = train_with_trl(self.model, hf.AutoTokenizer.from_pretrained(self.folder / "model"), self.texts, flags)
        pairs = list(zip(logged_steps(self.folder / "out"), theirs, strict=True))
        loss, norm = (max(relative(a[key], b[key]) for a, b in pairs) for key in ("loss", "grad_norm"))
        # The bound on losses near 5 holds here as a share, since DFT's are a hundred times smaller.
        holds = loss <= LOSS_BOUND / 5 and norm <= BOUNDS["grad_norm"][False]
        tally.expect(holds, f"{self.family}, {name}: loss {loss:.1e}; grad_norm {norm:.1e}")


def losses(folder: Path, tally: Tally) -> None:
    for family in ("llama", "gemma2"):
        for name, value in dict(label_smoothing_factor=0.2, loss_type="dft").items():
            Job(family, folder / f"{family}-{name}").expect_same(tally, f"{name} {value}", {name: value})


def neftune(folder: Path, tally: Tally) -> None:
    """transformers' own hook chooses the place and the size of the noise, and only its draws are replaced."""
    for family in ("opt350", "gemma3", "granite"):
        job = Job(family, folder / family)
        job.count_rows()

        def uniform(x: torch.Tensor, _: float, bound: float, job: Job = job) -> torch.Tensor:
            return x.copy_(bound * ((job.hashes("neftune", x) >> 8) / 2**23 - 1))

        with mock.patch.object(torch.Tensor, "uniform_", uniform):
            job.expect_same(tally, "NEFTune", dict(neftune_noise_alpha=15))


def frozen(folder: Path, tally: Tally) -> None:
    for flag, pattern in dict(frozen=r"embed|layers\.0|q_proj\.weight", unfrozen=r"bias|norm").items():
        job = Job("qwen2", folder / flag)
        for name, p in job.model.named_parameters():
            p.requires_grad = bool(re.search(pattern, name)) == (flag == "unfrozen")
        job.expect_same(tally, f"{flag} {pattern}", {}, **{f"{flag}_parameters": pattern})
        ours = load(job.folder / "out", torch.float32)
        kept = [ours.get_parameter(name).equal(p) for name, p in job.model.named_parameters() if not p.requires_grad]
        tally.expect(all(kept), f"the export has the {len(kept)} frozen parameters as they were")


def dora(folder: Path, tally: Tally) -> None:
    """`checks.lora` has DoRA without dropout. With it, PEFT's formula has one more term."""
    job, rate = Job("qwen2", folder), 0.3
    job.count_rows()
    fields = dict(r=4, lora_dropout=rate, use_dora=True, target_modules="all-linear", init_lora_weights=False)
    job.model = peft.get_peft_model(job.model, peft.LoraConfig(task_type="CAUSAL_LM", **fields))
    job.model.save_pretrained(folder / "start")

    def drop(site: str, x: torch.Tensor) -> torch.Tensor:
        return x * (job.hashes(site, x) >= int(rate * 2**32)) / (1 - rate)

    for name, module in job.model.base_model.model.named_modules():
        if name.endswith("lora_dropout.default"):
            module.forward = partial(drop, name.removesuffix("lora_dropout.default"))
    job.expect_same(tally, "DoRA with dropout", {}, adapter_name_or_path=folder / "start")


def distance(a: Log, b: Log) -> float:
    return float(statistics.mean(abs(x["loss"] - y["loss"]) for x, y in zip(a, b, strict=True)))


def adamw_8bit(folder: Path, tally: Tally) -> None:
    """Rounding flips codes, so no two runs are the same. Ours must be nearer to bitsandbytes' than fp32 AdamW's is."""
    model, steps, rng = folder / "model", 40, random.Random(run_seed())
    write_source("llama", model, hidden_size=128, intermediate_size=256, num_attention_heads=4, head_dim=32,
                 num_key_value_heads=4)  # fmt: skip
    texts = [text for _ in range(10) for text in make_texts(rng, 32)][: steps * ROWS_PER_STEP]
    flags = COMMON | dict(max_steps=steps, learning_rate=1e-3, max_length=32, logging_steps=1, bf16=False)
    inputs = dict(model_name_or_path=model, dataset_name=write_texts(folder / "train.jsonl", texts))
    sft(num_processes=3, optim="adamw_8bit", output_dir=folder / "out", save_strategy="no", **inputs,
        **flags | dict(per_device_train_batch_size=ROWS_PER_STEP // 3))  # fmt: skip
    flags |= dict(per_device_train_batch_size=ROWS_PER_STEP)
    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    theirs, exact = (
        train_with_trl(load(model, torch.float32), tokenizer, texts, flags | dict(optim=optim))
        for optim in ("adamw_bnb_8bit", "adamw_torch")
    )
    ours, bound = distance(logged_steps(folder / "out"), theirs), distance(exact, theirs)
    tally.expect(ours <= bound, f"8-bit AdamW's losses are {ours:.1e} from bitsandbytes', and fp32's {bound:.1e}")


PARTS: dict[str, Callable[[Path, Tally], None]] = {
    part.__name__: part for part in (losses, neftune, frozen, dora, adamw_8bit)
}


def main() -> None:
    hf.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    torch.manual_seed(run_seed())
    warnings.simplefilter("ignore")
    run_parts(PARTS)


if __name__ == "__main__":
    main()
