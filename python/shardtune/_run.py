"""Starts one training job, and follows its journal to the end."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from pathlib import Path

from ._binary import Command
from ._callbacks import Observer
from ._errors import ShardtuneError, Stopped
from ._journal import Event, Journal
from ._process import start
from ._progress import Progress
from ._state import TrainerState, TrainOutput, apply, saved_state


class Run:
    def __init__(self, output_dir: Path, resumes_from: Path | None) -> None:
        """`resumes_from` is the checkpoint, if the user named one."""
        self._output_dir, self._resumes_from = output_dir, resumes_from
        self.state = TrainerState()
        self.has_started = False
        self.was_interrupted = False
        # Whether a callback's request ended the job before its last step.
        self.was_stopped_by_callback = False
        self.error: ShardtuneError | None = None
        # The folder with the newest weights that this job saved.
        self.weights: Path | None = None
        self._losses: list[float] = []
        self._runtime = 0.0
        self._reason: str | None = None

    def follow(self, command: Command, observers: Sequence[Observer], progress: Progress) -> None:
        with contextlib.closing(Journal(self._output_dir, skips_earlier=True)) as journal, start(command) as process:
            has_ended = False
            while not has_ended:
                has_ended = process.has_ended()
                for event in journal.new_events():
                    saved = self._record(event)
                    progress.observe(event)
                    for observer in observers:
                        observer.send(event, saved)
                # Before the first step, a signal would end the job with nothing saved.
                if self._losses and any(observer.wants_to_stop for observer in observers):
                    process.stop()
                progress.show(process.new_output(), process.new_notes())
            progress.close()
            self.was_interrupted, self.error = process.was_interrupted, process.error(self._reason)
            if isinstance(self.error, Stopped) and process.was_asked_to_stop and not self.was_interrupted:
                self.was_stopped_by_callback = self.weights is not None
        if self.error is None and not self.has_started:
            self._read_finished_run()

    def _read_finished_run(self) -> None:
        """A job that resumes a complete run appends no event. Only the journal has that run's summary."""
        self.weights = self._output_dir
        self.state = saved_state(self._output_dir) or self.state
        with contextlib.closing(Journal(self._output_dir, skips_earlier=False)) as journal:
            summaries = [event for event in journal.new_events() if "train_loss" in event.get("metrics", {})]
        for event in summaries[-1:]:
            apply(self.state, event, None)

    def _record(self, event: Event) -> TrainerState | None:
        """Returns the state in the checkpoint that the event names, if there is one."""
        kind, saved = event["event"], None
        if kind == "start" and event["resumed_from"]:
            own = self._output_dir / f"checkpoint-{event['resumed_from']}"
            self.weights = own if self.has_started else self._resumes_from or own
            saved = saved_state(self.weights)
        elif kind == "saved":
            self.weights = self._output_dir / (event["checkpoint"] or "")
            saved = saved_state(self.weights)
        elif kind == "step" and math.isfinite(event["loss"]):
            self._losses.append(event["loss"])
        elif kind == "end":
            self._reason = event["reason"]
        self.has_started, self._runtime = True, event["runtime"]
        apply(self.state, event, saved)
        return saved

    def output(self) -> TrainOutput:
        if self.was_stopped_by_callback:
            # A stopped job logs no summary.
            loss = sum(self._losses) / len(self._losses)
            metrics = {"train_runtime": self._runtime, "train_loss": loss, "epoch": self.state.epoch}
        else:
            summaries = [entry for entry in self.state.log_history if "train_loss" in entry]
            # The user may have deleted the journal of a run that was already complete.
            summary = summaries[-1] if summaries else {"train_loss": math.nan}
            metrics = {name: value for name, value in summary.items() if name != "step"}
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)
