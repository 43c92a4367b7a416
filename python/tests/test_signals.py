"""A script trains in a process group of its own, which gets signals as from a terminal or from Jupyter."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from jobs import ENDLESS, MODEL, SHORT, TEXTS, by_command, events, rows, weights
from shardtune import SFTConfig, SFTTrainer, Stopped

SCRIPT = f"""
import json, signal
from shardtune import SFTConfig, SFTTrainer

class Announce:
    def on_step_end(self, args, state, control, **more):
        if state.global_step == 1:
            print("training", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)
rows = list(map(json.loads, open({TEXTS!r})))
config = SFTConfig("out", num_processes=2, **{ENDLESS})
trainer = SFTTrainer({MODEL!r}, config, train_dataset=rows, callbacks=[Announce])
try:
    trainer.train()
except KeyboardInterrupt:
    trainer.save_model("copy")
    print(trainer.state.global_step)
"""


@pytest.fixture
def script() -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT], stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            assert any(line.endswith("training\n") for line in process.stdout or [])
            yield process
        finally:
            process.kill()


def test_an_interrupt_saves_and_a_new_trainer_resumes(script: subprocess.Popen[str]) -> None:
    os.killpg(script.pid, signal.SIGINT)
    step = int(script.communicate()[0].split()[-1])
    assert weights("copy") == weights(f"out/checkpoint-{step}") and events("end")[0]["exit_code"] == 130
    flags: dict[str, Any] = dict(ENDLESS, num_processes=2, max_steps=step + 1)
    SFTTrainer(MODEL, SFTConfig("out", **flags), train_dataset=rows()).train(resume_from_checkpoint=True)
    assert weights("out") == by_command(**flags)


def test_a_terminal_gets_a_progress_bar() -> None:
    ours, theirs = os.openpty()
    with subprocess.Popen([sys.executable, "-c", SCRIPT], stdout=subprocess.DEVNULL, stderr=theirs) as process:
        os.close(theirs)
        with open(ours) as terminal, contextlib.ExitStack() as stack:
            stack.callback(process.kill)
            drawn = next(line for line in terminal if "loss" in line)
            process.send_signal(signal.SIGINT)
            assert "─" in drawn and "/1000000" in drawn and process.wait() == 0


def test_the_job_of_a_killed_script_saves_and_stops(script: subprocess.Popen[str]) -> None:
    script.kill()
    with open("out/.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
    assert events("saved")[-1]["step"] == events("step")[-1]["step"]
    # The next call removes the rows that the script left behind.
    assert list(Path("out/_inputs").iterdir())
    SFTTrainer(MODEL, SFTConfig("out", **SHORT), train_dataset=rows()).plan()
    assert not Path("out/_inputs").exists()


def test_a_signal_from_elsewhere_is_an_exception() -> None:
    class Preempt:
        def on_step_end(self, *_: object, **more: object) -> None:
            os.kill(events("start")[0]["rank_pids"][0], signal.SIGTERM)
            self.__dict__["on_step_end"] = lambda *_, **more: None

    trainer = SFTTrainer(MODEL, SFTConfig("out", **ENDLESS), train_dataset=TEXTS, callbacks=[Preempt])
    with pytest.raises(Stopped, match="SIGTERM") as stopped:
        trainer.train()
    assert stopped.value.exit_status == 143 and Path(f"out/checkpoint-{trainer.state.global_step}").is_dir()
