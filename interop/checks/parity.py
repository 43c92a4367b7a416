"""Every family trains as a float64 loop over transformers' own model does, however it is sharded.

parity.py [FAMILY...]
"""

import itertools
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers as hf

from reference.check_case import Case, Worst
from reference.make_case import FAMILIES, clear_of_kinks, make_case
from support.harness import Tally, fresh_seed, scratch, sft

RANKS = [1, 2, 3, 8]
STRATEGIES = ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"]


class Setting(NamedTuple):
    ranks: int
    strategy: str
    bf16: bool

    def __str__(self) -> str:
        return f"{self.ranks}-{self.strategy}-{'bf16' if self.bf16 else 'fp32'}"


def train(case: Case, setting: Setting, output: Path) -> Path:
    flags = case.expected["flags"] | case.expected["batch_flags"][str(setting.ranks)] | {"bf16": setting.bf16}
    sft(
        save_strategy="no",
        num_processes=setting.ranks,
        fsdp_sharding_strategy=setting.strategy,
        model_name_or_path=case.folder / "model",
        dataset_name=case.folder / "train.jsonl",
        output_dir=output,
        **flags,
    )
    return output


def check(case: Case, name: str, outputs: Path, tally: Tally) -> None:
    """Judges each output while the next is being trained."""
    settings = list(itertools.starmap(Setting, itertools.product(RANKS, STRATEGIES, [False, True])))
    nearest: dict[bool, list[Worst]] = {False: [], True: []}
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(train, case, setting, outputs / str(setting)) for setting in settings]
        for setting, run in zip(settings, runs, strict=True):
            with tally.attempt(f"{name} {setting}"):
                worst = case.judge(run.result(), setting.bf16)[-1]
                tally.expect(worst.share <= 1, f"{name} {setting}: {worst}", quiet=True)
                nearest[setting.bf16].append(worst)
    for bf16, errors in nearest.items():
        if errors:
            print(f"{name:12} {'bf16' if bf16 else 'fp32'} {max(errors, key=lambda error: error.share)}", flush=True)
    shutil.rmtree(outputs, ignore_errors=True)


def main() -> None:
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    seed, tally = fresh_seed(), Tally()
    with scratch() as folder:
        for family, odd in itertools.product(sys.argv[1:] or FAMILIES, [False, True]):
            name = f"{family}-odd" if odd else family
            make = partial(make_case, family, odd=odd, out=folder / name)
            clear_of_kinks(make, seed + 2 * FAMILIES.index(family) + odd)
            check(Case(folder / name), name, folder / "outputs", tally)
    tally.exit()


if __name__ == "__main__":
    main()
