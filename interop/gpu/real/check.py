"""What the parts share: the report folder, a deadline, and running commands under it."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from support.harness import INTEROP, RunFailed, flag_words

# Every warning of a slow path has this word.
FALLBACK = "fallback"


class Check:
    def __init__(self, binary: Path, device: str, report: Path, folder: Path) -> None:
        self.binary = str(binary.resolve())
        self.device = device
        self.on_gpu = device == "cuda"
        self.report = report
        self.folder = folder
        self.failures = 0
        self.deadline = 0.0
        self.name = ""
        report.mkdir(parents=True, exist_ok=True)
        # A part that runs alone adds to what the others have left.
        results = report / "results.json"
        self.results: dict[str, Any] = json.loads(results.read_text()) if results.exists() else {}
        # shardtune takes NVIDIA's libraries from the Python that it finds first.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        self.env = {"SHARDTUNE_CACHE": str(folder / "cache")} | os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1"}
        # PyTorch's side of the timings is a module of this folder.
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(INTEROP), os.environ.get("PYTHONPATH")]))
        if not self.on_gpu:
            self.env["CUDA_VISIBLE_DEVICES"] = ""
        elif torch.cuda.device_count() < 2:
            self.env["SHARDTUNE_SHARE_GPUS"] = "1"

    @contextlib.contextmanager
    def part(self, name: str, seconds: float) -> Iterator[None]:
        began, before = time.monotonic(), self.failures
        self.name, self.deadline, self.results[name] = name, began + seconds, {}
        (self.report / f"{name}.log").write_text("")
        device = torch.cuda.get_device_name() if self.on_gpu else "the CPU"
        self.say(f"== {name} on {device}, with torch {torch.__version__} and transformers {hf.__version__}")
        with self.attempt(name):
            yield
        self.record("failures", self.failures - before)
        self.say(f"{self.failures - before} failures in {time.monotonic() - began:.0f} s\n")

    def say(self, text: str) -> None:
        print(text, flush=True)
        with (self.report / "report.txt").open("a") as file:
            print(text, file=file)
        self.log(text)

    def log(self, text: str) -> None:
        with (self.report / f"{self.name}.log").open("a") as file:
            file.write(text + "\n")

    def record(self, key: str, value: object) -> None:
        self.results[self.name][key] = value
        (self.report / "results.json").write_text(json.dumps(self.results, indent=1) + "\n")

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Counts an exception inside the block as one failure."""
        try:
            yield
        except Exception as error:
            self.failures += 1
            self.log(traceback.format_exc())
            self.say(f"FAIL  {what}: {error}")

    def seconds_left(self) -> float:
        seconds = self.deadline - time.monotonic()
        if seconds < 1:
            raise RunFailed("no time was left for it")
        return seconds

    def run_to_end(self, command: Sequence[str]) -> tuple[str, int]:
        """Returns what the command printed, and its status. It gets half of the time left, so a hang spares others."""
        seconds = self.seconds_left() / 2
        with subprocess.Popen(
            command, env=self.env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
        ) as process:
            try:
                printed = process.communicate(timeout=seconds)[0]
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                printed = f"{process.communicate()[0]}\nstopped after {seconds:.0f} s"
            except KeyboardInterrupt:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        self.log(f"$ {shlex.join(command)}\n{printed}\n")
        return printed, process.returncode

    def run(self, command: Sequence[str]) -> str:
        printed, status = self.run_to_end(command)
        if status != 0:
            raise RunFailed(f"status {status}\n{printed[-1500:]}")
        return printed

    def train(self, flags: Mapping[str, object], may_fall_back: bool = False, command: str = "sft") -> Path:
        """Trains, and returns the output folder. A slow path is a failure, unless cuDNN cannot take the model."""
        output = Path(tempfile.mkdtemp(dir=self.folder))
        every: dict[str, object] = {"device": self.device, "num_processes": 1, "output_dir": output}
        every |= {"save_strategy": "no", "report_to": "none", "logging_steps": 1} | dict(flags)
        printed = self.run([self.binary, command, *flag_words(every)])
        if (slow := [line.strip() for line in printed.splitlines() if FALLBACK in line]) and not may_fall_back:
            raise RunFailed("\n".join(slow))
        return output
