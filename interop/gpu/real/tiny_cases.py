"""The parity cases of every family, on one rank and some on two, against their float64 references."""

import contextlib
import itertools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.pool import AsyncResult
from pathlib import Path

import torch
import transformers as hf

from gpu.real.check import Check
from reference.check_case import Case
from reference.families import FAMILIES
from reference.make_case import make_case
from reference.redrawing import redraw_until_clear
from support.harness import RunFailed

ON_TWO_RANKS = ("qwen3", "gpt2-odd")
WORKERS = max(1, min(8, len(os.sched_getaffinity(0)) // 2))
Cases = dict[str, "AsyncResult[Path]"]


def make(family: str, odd: bool, folder: Path, seed: int) -> Path:
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    redraw_until_clear(partial(make_case, family, odd=odd, out=folder), seed)
    return folder


@contextlib.contextmanager
def being_made(check: Check) -> Iterator[Cases]:
    """Other processes make the cases on the CPU, while this one uses the GPU."""
    with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
        cases = {}
        for seed, (family, odd) in enumerate(itertools.product(FAMILIES, [False, True])):
            name = f"{family}-odd" if odd else family
            cases[name] = pool.apply_async(make, (family, odd, check.folder / f"case-{name}", seed))
        yield cases


def run_all(check: Check, cases: Cases) -> None:
    runs: list[tuple[str, Case, bool, Future[Path]]] = []
    with ThreadPoolExecutor(WORKERS) as pool:
        for name, made in cases.items():
            with check.attempt(f"making {name}"):
                case = Case(made.get(check.seconds_left()))
                for ranks, bf16 in itertools.product([1, 2] if name in ON_TWO_RANKS else [1], [False, True]):
                    flags = case.flags(ranks) | {"num_processes": ranks, "bf16": bf16, "max_resident_units": 2 * bf16}
                    # cuDNN takes neither fp32 nor the odd cases' heads, nor Gemma 2's soft cap.
                    may_fall_back = not bf16 or name.endswith("-odd") or name == "gemma2"
                    output = pool.submit(check.train, flags, may_fall_back)
                    runs.append((f"{name} on {ranks} in {'bf16' if bf16 else 'fp32'}", case, bf16, output))
        for what, case, bf16, output in runs:
            with check.attempt(what):
                worst = case.compare(output.result(), bf16)[-1]
                check.record(what, {worst.kind: worst.error})
                if worst.ratio > 1:
                    raise RunFailed(worst)
                check.say(f"ok    {what}: {worst.details()}")
