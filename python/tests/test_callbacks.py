from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

import pytest

from jobs import ENDLESS, MODEL, SHORT, TEXTS, by_command, events, rows, shardtune, weights
from shardtune import EarlyStoppingCallback, SFTConfig, SFTTrainer, TrainerCallback, UsageError
from standins.hub import TOKEN, Hub


def trainer_of(*callbacks: Any, **flags: Any) -> SFTTrainer:
    config = SFTConfig("out", **SHORT | flags)
    return SFTTrainer(MODEL, config, train_dataset=rows(), eval_dataset=TEXTS, callbacks=callbacks)


class Recorder:
    def __init__(self) -> None:
        self.calls: list[str] = []
        self.logs: list[dict[str, Any]] = []
        self.history: list[dict[str, Any]] = []

    def __getattr__(self, hook: str) -> Any:
        def record(args: Any, state: Any, control: Any, **more: Any) -> None:
            if hook != "on_event":
                self.calls.append(f"{hook[3:]}:{state.global_step}")
            if hook == "on_log":
                self.logs.append(more["logs"] | {"step": state.global_step})
            self.history = state.log_history

        return record


class Stop(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
        control.should_training_stop = state.global_step >= 2


class Hang(TrainerCallback):
    release = threading.Event()

    def on_train_begin(self, *_: Any, **more: Any) -> None:
        self.release.wait()


def test_hooks_come_in_order_with_the_state_of_their_event() -> None:
    recorder = Recorder()
    trainer = trainer_of(recorder, per_device_train_batch_size=12, max_steps=3, logging_steps=2, eval_strategy="epoch")
    trainer.train()
    assert " ".join(recorder.calls) == (
        "init_end:0 train_begin:0 epoch_begin:0 step_begin:0 step_end:1 step_begin:1 step_end:2 epoch_end:2 log:2 "
        "log:2 evaluate:2 epoch_begin:2 step_begin:2 step_end:3 log:3 evaluate:3 save:3 epoch_end:3 log:3 train_end:3"
    )
    assert recorder.logs == recorder.history == trainer.state.log_history


def test_callbacks_that_raise_hang_or_steer_change_no_weight(caplog: pytest.LogCaptureFixture) -> None:
    class Raise(TrainerCallback):
        def on_step_end(self, *_: Any, **more: Any) -> None:
            raise SystemExit("from the callback")

    class Steer(TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **more: Any) -> None:
            control.should_save = True
            state.global_step = 100

    recorder = Recorder()
    trainer = trainer_of(Hang, Raise, Steer, recorder)
    trainer.callback_timeout = 0.5
    assert trainer.train().global_step == 2
    assert weights("out") == by_command() and recorder.calls[-1] == "train_end:2"
    for warning in ("Hang.on_train_begin has not returned", "Raise.on_step_end raised", "set should_save"):
        assert sum(warning in message for message in caplog.messages) == 1


def test_a_stopped_run_is_saved_scored_uploaded_and_resumed(hub: Hub) -> None:
    trainer = trainer_of(Hang, Stop, **ENDLESS, hub_model_id="tuned", hub_token=TOKEN, logging_steps=1)
    trainer.callback_timeout = 0.5
    step = trainer.train().global_step
    stopped = weights(f"out/checkpoint-{step}")
    assert weights("out") == stopped and len(trainer.state.log_history) == step
    trainer.save_model("copy")
    assert weights("copy") == stopped and not list(Path("copy").glob("exp_avg*"))
    shardtune("generate", "copy", "--prompt=to", "--max_new_tokens=1")
    assert trainer.evaluate()["eval_loss"] < trainer_of().evaluate()["eval_loss"]
    trainer.push_to_hub()
    assert {"model.safetensors", "config.json", "tokenizer.json"} <= hub.committed.keys()
    assert not [name for name in hub.committed if "exp_avg" in name or "state" in name]

    recorder = Recorder()
    trainer.callbacks = [recorder]
    trainer.args.max_steps = step + 1
    trainer.train(resume_from_checkpoint=True)
    assert weights("out") == by_command(**ENDLESS | {"max_steps": step + 1})
    assert recorder.calls[0] == f"init_end:{step}" and recorder.history == trainer.state.log_history


def test_a_stopped_run_saves_its_best_checkpoint_if_asked() -> None:
    # The loss falls, so the first checkpoint has the greatest.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = trainer_of(Stop, **ENDLESS, **best, eval_strategy="steps", eval_steps=1)
    assert trainer.train().global_step > 1 == trainer.state.best_global_step
    assert weights("out") == weights("out/checkpoint-1")


def test_early_stopping_becomes_flags() -> None:
    callback = EarlyStoppingCallback(early_stopping_patience=2, early_stopping_threshold=100)
    flags = ENDLESS | {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    assert trainer_of(callback, **flags).train().global_step == 3
    assert events("end")[0]["exit_code"] == 0


def test_a_hook_inside_the_step_is_refused() -> None:
    class Clip(TrainerCallback):
        def on_pre_optimizer_step(self) -> None: ...

    with pytest.raises(UsageError, match="Clip.on_pre_optimizer_step"):
        trainer_of(Clip)
