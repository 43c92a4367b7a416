"""Callbacks observe the journal, each on a thread of its own, so none can hold up the run or another callback."""

from __future__ import annotations

import dataclasses
import queue
import threading
import time
from collections.abc import Sequence
from typing import Any

from ._arguments import Flags
from ._errors import UsageError, logger
from ._journal import Event
from ._state import TrainerState, apply

# These exist to read or change gradients and weights in the middle of a step.
REFUSED_HOOKS = ("on_pre_optimizer_step", "on_optimizer_step")
# The journal has no event for these.
SILENT_HOOKS = ("on_substep_end", "on_prediction_step", "on_predict", "on_push_begin")
JOIN_SECONDS = 0.05


@dataclasses.dataclass
class TrainerControl:
    """Only `should_training_stop` is honoured."""

    should_training_stop: bool = False
    should_epoch_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False
    should_log: bool = False


class TrainerCallback:
    """Stands in for transformers' class. A subclass defines the hooks that it wants, which docs/python.md lists:

    def on_log(self, args, state, control, logs, **kwargs): ...
    """


@dataclasses.dataclass
class EarlyStoppingCallback(TrainerCallback):
    """Sets the two flags of these names, as transformers' class does here too."""

    early_stopping_patience: int = 1
    early_stopping_threshold: float | None = 0.0


def split(callbacks: Sequence[Any]) -> tuple[list[Any], Flags]:
    """Returns the callbacks that observe, and the flags that stand for the others."""
    observers, flags = [], {}
    for callback in callbacks:
        if _is_early_stopping(callback):
            flags["early_stopping_patience"] = callback.early_stopping_patience
            flags["early_stopping_threshold"] = callback.early_stopping_threshold or 0.0
        else:
            observers.append(callback)
    return observers, flags


def check(callback: Any) -> None:
    name = type(callback).__name__
    if hooks := [hook for hook in REFUSED_HOOKS if _defined_by(callback, hook)]:
        raise UsageError(f"{name}.{hooks[0]} cannot be honoured: callbacks only observe, after each step is done")
    if hooks := [hook for hook in SILENT_HOOKS if _defined_by(callback, hook)]:
        logger.warning("warning: %s of %s will never be called", ", ".join(hooks), name)


def _is_early_stopping(callback: Any) -> bool:
    """A subclass with a rule of its own is an observer like any other."""
    has_own_rule = {_defined_by(callback, name) for name in ("on_evaluate", "check_metric_value")}
    is_subclass = any(cls.__name__ == "EarlyStoppingCallback" for cls in type(callback).__mro__)
    return is_subclass and has_own_rule <= {None, "EarlyStoppingCallback"}


def _defined_by(callback: Any, method: str) -> str | None:
    """Returns the name of the class that defines `method`, unless that is the base class with its empty hooks."""
    name = next((cls.__name__ for cls in type(callback).__mro__ if method in vars(cls)), None)
    return None if name == "TrainerCallback" else name


class Observer:
    """Calls one callback's hooks in the journal's order. Its state is that of the event, however far it lags."""

    def __init__(self, callback: Any, args: Any, processing_class: Any) -> None:
        self.wants_to_stop = False
        self._callback, self._args = callback, args
        self._objects = dict.fromkeys(["model", "optimizer", "lr_scheduler", "train_dataloader", "eval_dataloader"])
        self._objects["processing_class"] = processing_class
        self._state, self._control = TrainerState(), TrainerControl()
        self._has_begun = self._is_in_epoch = self._is_abandoned = False
        self._warned_of: set[str] = set()
        # The hook that is running, and since when.
        self._running: tuple[str, float] | None = None
        self._events: queue.SimpleQueue[tuple[Event, TrainerState | None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._follow, name="shardtune callback", daemon=True)
        self._thread.start()

    def send(self, event: Event, saved: TrainerState | None) -> None:
        self._events.put((event, saved))

    def finish(self, timeout: float) -> None:
        """Waits until the callback has seen every event, or one of its hooks has run for `timeout` seconds."""
        self._events.put(None)
        while self._thread.is_alive():
            self._thread.join(JOIN_SECONDS)
            if (running := self._running) and time.monotonic() - running[1] > timeout:
                self._warn(running[0], f"has not returned after {timeout:g} s, so it gets no more events")
                return

    def abandon(self) -> None:
        self._is_abandoned = True
        self._events.put(None)

    def _follow(self) -> None:
        while (item := self._events.get()) is not None and not self._is_abandoned:
            self._observe(*item)
        if self._has_begun:
            self._end_epoch()
            self._call("on_train_end")

    def _observe(self, event: Event, saved: TrainerState | None) -> None:
        kind = event["event"]
        if kind == "step":
            if not self._is_in_epoch:
                self._is_in_epoch = True
                self._call("on_epoch_begin")
            self._call("on_step_begin")
        apply(self._state, event, saved)
        self._call("on_event", event=event)
        # A job that restarts after a failure has several of these.
        if kind == "start" and not self._has_begun:
            self._has_begun = True
            self._call("on_init_end")
            self._call("on_train_begin")
        elif kind == "step":
            self._call("on_step_end")
            if event["epoch"] % 1 == 0:
                self._end_epoch()
        elif kind == "log":
            if "train_runtime" in event["metrics"]:
                self._end_epoch()
            self._call("on_log", logs=dict(event["metrics"]))
            if "eval_runtime" in event["metrics"]:
                self._call("on_evaluate", metrics=dict(event["metrics"]))
        elif kind == "saved" and event["checkpoint"]:
            self._call("on_save")

    def _end_epoch(self) -> None:
        if self._is_in_epoch:
            self._is_in_epoch = False
            self._call("on_epoch_end")

    def _call(self, hook: str, **more: Any) -> None:
        if self._is_abandoned or not hasattr(self._callback, hook):
            return
        self._running = (hook, time.monotonic())
        try:
            returned = getattr(self._callback, hook)(self._args, self._state, self._control, **self._objects, **more)
            self._take_requests(hook, returned if hasattr(returned, "should_training_stop") else self._control)
        except BaseException as error:
            self._warn(hook, "raised an exception, which does not affect the run", error)
            self._take_requests(hook, self._control)
        self._running = None

    def _take_requests(self, hook: str, control: Any) -> None:
        self.wants_to_stop |= bool(control.should_training_stop)
        for request in ("should_epoch_stop", "should_save", "should_evaluate", "should_log"):
            if getattr(control, request, False):
                self._warn(hook, f"set {request}, which is not honoured: the config alone decides that")
        self._control = TrainerControl(should_training_stop=self.wants_to_stop)

    def _warn(self, hook: str, what: str, error: BaseException | None = None) -> None:
        message = f"{type(self._callback).__name__}.{hook} {what}"
        if message not in self._warned_of:
            self._warned_of.add(message)
            logger.warning("warning: %s", message, exc_info=error)
