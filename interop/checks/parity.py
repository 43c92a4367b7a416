"""Every family trains as a float64 loop over transformers' own model does, however it is sharded.

    python -m checks.parity [FAMILY...]

A quick run gives half of the families one case each, and two ways to shard it.
"""

import itertools
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers as hf

from reference.check_case import Case, WorstError
from reference.families import FAMILIES
from reference.make_case import make_case
from reference.redrawing import redraw_until_clear
from support.harness import QUICK, Tally, named_parts, run_seed, sample, scratch, sft

RANKS = [1, 2, 3, 8]
STRATEGIES = ["FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD"]


class Sharding(NamedTuple):
    ranks: int
    strategy: str
    bf16: bool

    def __str__(self) -> str:
        return f"{self.ranks}-{self.strategy}-{'bf16' if self.bf16 else 'fp32'}"


def train(case: Case, sharding: Sharding, output: Path) -> Path:
    flags = case.flags(sharding.ranks) | {"bf16": sharding.bf16}
    sft(
        save_strategy="no",
        num_processes=sharding.ranks,
        fsdp_sharding_strategy=sharding.strategy,
        output_dir=output,
        **flags,
    )
    return output


def check(case: Case, name: str, shardings: list[Sharding], outputs: Path, tally: Tally) -> None:
    """Compares each output while the next is being trained."""
    nearest: dict[bool, list[WorstError]] = {False: [], True: []}
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(train, case, sharding, outputs / str(sharding)) for sharding in shardings]
        for sharding, run in zip(shardings, runs, strict=True):
            with tally.attempt(f"{name} {sharding}"):
                worst = case.compare(run.result(), sharding.bf16)[-1]
                tally.expect(worst.ratio <= 1, f"{name} {sharding}: {worst}", quiet=True)
                nearest[sharding.bf16].append(worst)
    for bf16, errors in nearest.items():
        if errors:
            print(f"{name:20} {'bf16' if bf16 else 'fp32'} {max(errors, key=lambda error: error.ratio)}", flush=True)
    shutil.rmtree(outputs, ignore_errors=True)


def main() -> None:
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    seed = run_seed()
    tally = Tally()
    shardings = list(itertools.starmap(Sharding, itertools.product(RANKS, STRATEGIES, [False, True])))
    # In a quick run the families take turns through one shuffled list, so that every sharding is still tried.
    turns = itertools.cycle(random.Random(seed).sample(shardings, len(shardings)))
    with scratch() as folder:
        for family in named_parts(FAMILIES, sample(FAMILIES, len(FAMILIES) // 2, "families")):
            for odd in sample([False, True], 1, f"cases of {family}"):
                name = f"{family}-odd" if odd else family
                make = partial(make_case, family, odd=odd, out=folder / name)
                redraw_until_clear(make, seed + 2 * list(FAMILIES).index(family) + odd)
                chosen = list(itertools.islice(turns, 2)) if QUICK else shardings
                check(Case(folder / name), name, chosen, folder / "outputs", tally)
    tally.exit()


if __name__ == "__main__":
    main()
