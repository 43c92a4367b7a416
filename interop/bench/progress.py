"""How far a PyTorch peer has come: its own measure of its speed, and the journal that `cargo xtask bench` reads."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.time()


class Progress:
    """The journal has shardtune's `reference` and `step` events.

    Where a step has several micro-batches, each is reported in its place, since the whole may take minutes.
    """

    def __init__(self, journal: Path | None, accumulation: int) -> None:
        self.journal = journal
        self.accumulates = accumulation > 1
        # The time and the running token count before the first step and after each step.
        self.marks: list[tuple[float, int]] = []
        # What a pass over the rows took before the first step.
        self.reference_seconds = 0.0
        self.step_tokens = 0
        self.last_report = 0.0
        self.graphs = 0

    def end_reference_pass(self, rows: int, seconds: float) -> None:
        self.reference_seconds = seconds
        self.write(event="reference", rows=rows, rows_done=rows, seconds=seconds)

    def begin_step(self, tokens: int) -> None:
        self.step_tokens = tokens
        if not self.marks:
            self.last_report = now()
            self.marks.append((self.last_report, 0))

    def end_micro_batch(self, tokens: int) -> None:
        if self.accumulates:
            self.report("micro_batch", tokens)

    def end_step(self) -> None:
        self.marks.append((now(), self.marks[-1][1] + self.step_tokens))
        if not self.accumulates:
            self.report("step", self.step_tokens)

    def tokens_per_second(self, warmup: int) -> float:
        (start, before), (end, after) = self.marks[warmup], self.marks[-1]
        tokens = after - before
        return tokens / (end - start + self.reference_seconds * tokens / after)

    def report(self, event: str, tokens: int) -> None:
        if self.journal is None:
            return
        ended, graphs = now(), counters["stats"]["unique_graphs"]
        fields = dict(tokens=tokens, step_tokens=self.step_tokens, compiled=graphs > self.graphs)
        self.write(event=event, time=ended, seconds=ended - self.last_report, **fields)
        self.last_report, self.graphs = ended, graphs

    def write(self, **event: Any) -> None:
        if self.journal is not None:
            with self.journal.open("a") as file:
                file.write(json.dumps(event) + "\n")
