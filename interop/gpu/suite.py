"""Runs parity cases on simulated GPUs, and judges how they end."""

import functools
import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reference.check_case import Case
from reference.families import FAMILIES
from reference.make_case import make_case
from reference.redrawing import redraw_until_clear
from support.harness import BINARY, RunFailed, Tally, flag_words, run_seed, sft_command

SIMULATOR = Path(os.environ["SHARDTUNE_SIMULATOR"])


@dataclass
class GpuRun:
    """A parity case, trained with some flags and variables changed."""

    family: str = "qwen3"
    odd: bool = False
    ranks: int = 1
    bf16: bool = False
    flags: Mapping[str, object] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        changes = [f"--{name} {value}" for name, value in self.flags.items()]
        changes += [f"{name}={value}" for name, value in self.env.items() if not value.startswith("/")]
        setting = f"{self.family}{'-odd' * self.odd} on {self.ranks} in {'bf16' if self.bf16 else 'fp32'}"
        return " ".join([setting, *changes])


@dataclass
class Finished:
    status: int
    printed: str
    output: Path
    trace: list[str]

    def ensure_success(self) -> None:
        if self.status != 0:
            raise RunFailed(str(self))

    def count(self, prefix: str) -> int:
        return sum(line.startswith(prefix) for line in self.trace)

    def __str__(self) -> str:
        return f"status {self.status}: {self.printed.strip()[-400:]}"


class Suite:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.seed = run_seed()
        self.tally = Tally()
        self.case = functools.cache(self.new_case)

    def new_case(self, family: str, odd: bool) -> Case:
        folder = self.folder / f"{family}-{odd}"
        make = functools.partial(make_case, family, odd=odd, out=folder)
        redraw_until_clear(make, self.seed + 2 * list(FAMILIES).index(family) + odd)
        return Case(folder)

    def changed_model(self, family: str, odd: bool, **fields: object) -> Path:
        """Returns a copy of a case's model, with these fields in its config."""
        model = shutil.copytree(self.case(family, odd).folder / "model", self.folder / f"changed-{family}")
        config = json.loads((model / "config.json").read_text())
        (model / "config.json").write_text(json.dumps(config | fields))
        return model

    def start(self, command: Callable[[Path], list[str]], env: Mapping[str, str]) -> Finished:
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        trace = folder / "trace"
        trace.touch()
        machine = {"LD_LIBRARY_PATH": SIMULATOR, "GPU_SIM_TRACE": trace, "SHARDTUNE_CACHE": self.folder / "cache"}
        inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        variables = inherited | {name: str(value) for name, value in machine.items()} | dict(env)
        done = subprocess.run(command(folder / "out"), env=variables, capture_output=True, text=True, timeout=900)
        return Finished(done.returncode, done.stdout + done.stderr, folder / "out", trace.read_text().splitlines())

    def flags(self, run: GpuRun) -> dict[str, object]:
        case = self.case(run.family, run.odd)
        flags = case.flags(run.ranks) | {"save_strategy": "no"}
        # A tiny model would stay gathered whole, and gathering it again is the path that large ones take.
        flags |= {"num_processes": run.ranks, "bf16": run.bf16, "device": "cuda", "max_resident_units": 0}
        flags |= dict(run.flags)
        return {name: value for name, value in flags.items() if value is not None}

    def train(self, run: GpuRun) -> Finished:
        flags = self.flags(run)
        return self.start(lambda output: sft_command(output_dir=output, **flags), run.env)

    def plan(self, run: GpuRun) -> Any:
        command = [BINARY, "plan", "--json", *flag_words(self.flags(run))]
        return json.loads(self.start(lambda _: command, run.env).printed.splitlines()[0])

    def compare(self, run: GpuRun, ended: Finished, loosely: bool = False) -> tuple[bool, str]:
        if ended.status != 0:
            return False, str(ended)
        worst = self.case(run.family, run.odd).compare(ended.output, run.bf16 or loosely)[-1]
        return worst.ratio <= 1, worst.details()

    def expect_parity(self, runs: Iterable[GpuRun], loosely: bool = False) -> list[Finished]:
        """Makes and compares cases while others are being trained."""
        with ThreadPoolExecutor(2) as pool:
            started = []
            for run in runs:
                # Making a case patches PyTorch for the whole process, so only this thread does it.
                self.case(run.family, run.odd)
                started.append((run, pool.submit(self.train, run)))
            for run, ended in started:
                with self.tally.attempt(str(run)):
                    passed, detail = self.compare(run, ended.result(), loosely)
                    self.tally.expect(passed, f"{run}: {detail}")
        return [ended.result() for _, ended in started]

    def expect_error(self, run: GpuRun, *words: str) -> None:
        ended = self.train(run)
        clean = (
            ended.status in (1, 2) and all(word in ended.printed for word in words) and "panicked" not in ended.printed
        )
        self.tally.expect(clean, f"{run}: {ended.printed.strip().splitlines()[-1] if clean else ended}")
