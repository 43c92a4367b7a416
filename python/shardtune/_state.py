"""transformers' `TrainerState` and `TrainOutput`, made from the journal and from `trainer_state.json`."""

from __future__ import annotations

import dataclasses
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from ._journal import Event

STATE_FILE = "trainer_state.json"


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: dict[str, float]


@dataclasses.dataclass
class TrainerState:
    epoch: float = 0
    global_step: int = 0
    max_steps: int = 0
    logging_steps: int | None = None
    eval_steps: int | None = None
    save_steps: int | None = None
    train_batch_size: int | None = None
    num_train_epochs: int = 0
    num_input_tokens_seen: int = 0
    total_flos: float = 0
    log_history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_metric: float | None = None
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True
    is_hyper_param_search: bool = False

    @classmethod
    def load_from_json(cls, json_path: str | Path) -> TrainerState:
        values = json.loads(Path(json_path).read_bytes())
        return cls(**{name: value for name, value in values.items() if name in cls.__dataclass_fields__})

    def save_to_json(self, json_path: str | Path) -> None:
        Path(json_path).write_text(json.dumps(dataclasses.asdict(self), indent=2, sort_keys=True) + "\n")


def saved_state(folder: Path) -> TrainerState | None:
    """Returns None if the checkpoint has been pruned meanwhile."""
    try:
        return TrainerState.load_from_json(folder / STATE_FILE)
    except FileNotFoundError:
        return None


def apply(state: TrainerState, event: Event, saved: TrainerState | None) -> None:
    """`saved` is the state in the checkpoint that the event resumes from or announces."""
    kind = event["event"]
    if kind == "start":
        vars(state).update(dataclasses.asdict(saved or TrainerState()))
        plan, flags = event["plan"], event["config"]
        state.global_step, state.max_steps = event["resumed_from"] or 0, plan["steps"]
        state.num_train_epochs = math.ceil(plan["steps"] / math.ceil(plan["rows"] / plan["rows_per_step"]))
        state.train_batch_size = flags.get("per_device_train_batch_size")
        for name in ("logging_steps", "eval_steps", "save_steps"):
            if steps := flags.get(name):
                setattr(state, name, math.ceil(steps * state.max_steps if steps < 1 else steps))
    elif kind == "step":
        state.global_step, state.epoch = event["step"], event["epoch"]
        state.num_input_tokens_seen += event["tokens"]
    elif kind == "log":
        state.log_history.append(event["metrics"] | {"step": event["step"]})
        state.total_flos = event["metrics"].get("total_flos", state.total_flos)
    elif kind == "saved" and saved is not None:
        state.best_metric, state.best_global_step = saved.best_metric, saved.best_global_step
        state.best_model_checkpoint = saved.best_model_checkpoint
