"""Checks shardtune on a real GPU, and times it beside PyTorch, in under ten minutes with no network.

    real_gpu.py BINARY [--report FILE] [--device cpu]

It needs a Python with PyTorch and transformers, and the rest of this folder. It makes its own models, carries
on past failures, and writes all that it prints to one report. `--device cpu` tries the script itself, on small shapes.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import torch
import transformers as hf

from reference.check_case import Case, logged_steps
from reference.families import FAMILIES
from reference.float64_loop import avoid_relu_kinks
from reference.make_case import WORDS, make_case, make_tokenizer
from support.harness import INTEROP, RunFailed, scratch, write_texts

# Dense bf16 TFLOP/s, from NVIDIA's data sheets, by the first of these that the GPU's name contains.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
WARM_UP = 3


class Workload(NamedTuple):
    name: str
    family: str
    config: Any
    rows: int
    length: int
    steps: int


def workloads(on_gpu: bool) -> list[Workload]:
    opt: dict[str, int] = dict(vocab_size=50272, hidden_size=1024, word_embed_proj_dim=512, ffn_dim=4096)
    opt |= dict(num_hidden_layers=24, num_attention_heads=16)
    qwen: dict[str, int] = dict(vocab_size=151936, hidden_size=1536, intermediate_size=8960, num_hidden_layers=28)
    qwen |= dict(num_attention_heads=12, num_key_value_heads=2)
    small = {} if on_gpu else dict(num_hidden_layers=1, vocab_size=1024)
    sizes = (8, 1024, 13) if on_gpu else (2, 32, 5)
    suffix = "" if on_gpu else ", shrunk"
    return [
        Workload(f"OPT-350m{suffix}", "opt", hf.OPTConfig(do_layer_norm_before=False, **opt | small), *sizes),
        Workload(f"Qwen2.5-1.5B{suffix}", "qwen2", hf.Qwen2Config(tie_word_embeddings=True, **qwen | small), *sizes),
    ]


class GpuCheck:
    def __init__(self, args: argparse.Namespace, report: TextIO, folder: Path) -> None:
        self.binary = str(args.binary.resolve())
        self.device = args.device
        self.on_gpu = args.device == "cuda"
        self.report = report
        self.folder = folder
        self.failures = 0
        self.began = time.monotonic()
        self.limit = 60 * args.minutes
        # shardtune takes NVIDIA's libraries from the Python that it finds first.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        self.env = os.environ | {"PATH": path, "SHARDTUNE_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
        if not self.on_gpu:
            self.env["CUDA_VISIBLE_DEVICES"] = ""
        elif torch.cuda.device_count() < 2:
            self.env["SHARDTUNE_SHARE_GPUS"] = "1"

    def log(self, text: str) -> None:
        for stream in (sys.stdout, self.report):
            print(text, file=stream, flush=True)

    @contextlib.contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failures += 1
            self.log(f"FAIL  {what}: {error}")

    def run(self, command: list[str], share: float) -> str:
        """Gives the command, and all that it starts, a share of the time limit or what is left of it."""
        seconds = min(share * self.limit, self.began + self.limit - time.monotonic())
        if seconds < 1:
            raise RunFailed("no time was left for it")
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
        if process.returncode != 0:
            raise RunFailed(f"status {process.returncode}\n{printed[-6000:]}")
        return printed

    def sft(self, flags: Mapping[str, object], share: float) -> str:
        every = {"device": self.device, "save_strategy": "no", "report_to": "none"} | dict(flags)
        return self.run([self.binary, "sft", *(f"--{name}={value}" for name, value in every.items())], share)

    def train_case(self, case: Case, ranks: int, bf16: bool) -> Path:
        output = case.folder.with_name(f"{case.folder.name}-{ranks}-{bf16}")
        self.sft(case.flags(ranks) | {"output_dir": output, "num_processes": ranks, "bf16": bf16}, 0.1)
        return output

    def parity(self) -> None:
        """Checks every family on one rank, and then two of them on two."""
        runs: list[tuple[str, Case, bool, Future[Path]]] = []
        with ThreadPoolExecutor(4) as pool:
            for seed, (family, odd) in enumerate(itertools.product(FAMILIES, [False, True])):
                name = f"{family}-odd" if odd else family
                with self.attempt(f"making {name}"):
                    avoid_relu_kinks(partial(make_case, family, odd=odd, out=self.folder / name), seed)
                    case = Case(self.folder / name)
                    for ranks, bf16 in itertools.product(
                        [1, 2] if name in ("qwen3", "gpt2-odd") else [1], [False, True]
                    ):
                        what = f"{name} on {ranks} in {'bf16' if bf16 else 'fp32'}"
                        runs.append((what, case, bf16, pool.submit(self.train_case, case, ranks, bf16)))
            for what, case, bf16, output in runs:
                with self.attempt(what):
                    worst = case.compare(output.result(), bf16)[-1]
                    if worst.ratio > 1:
                        raise RunFailed(worst)
                    self.log(f"ok    {what}: {worst.details()}")

    def write_workload(self, workload: Workload, folder: Path) -> float:
        """Returns the FLOPs of one token."""
        rng = random.Random(0)
        # A word is at least one token, so every row is truncated to the full length.
        texts = [" ".join(rng.choices(WORDS, k=workload.length)) for _ in range(32 * workload.rows)]
        torch.manual_seed(0)
        with torch.device(self.device):
            model = hf.AutoModelForCausalLM.from_config(workload.config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        make_tokenizer(texts[:4], 512, **FAMILIES[workload.family].tokenizer).save_pretrained(folder)
        write_texts(folder / "rows.jsonl", texts)
        gemm_weights = sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))
        del model
        torch.cuda.empty_cache()
        config = workload.config
        return float(6 * (gemm_weights + config.num_hidden_layers * config.hidden_size * workload.length))

    def time_ours(self, workload: Workload, folder: Path, accumulation: int) -> dict[str, float]:
        output = folder / f"out-{accumulation}"
        flags = {"model_name_or_path": folder, "dataset_name": folder / "rows.jsonl", "output_dir": output}
        printed = self.sft(
            flags | {
                "num_processes": 1, "bf16": True, "max_length": workload.length, "max_steps": workload.steps,
                "per_device_train_batch_size": workload.rows, "gradient_accumulation_steps": accumulation,
                "learning_rate": 2e-5, "lr_scheduler_type": "constant", "logging_steps": 1,
            }, 0.15,
        )  # fmt: skip
        for warning in (line for line in printed.splitlines() if line.startswith("warning")):
            self.log(warning)
        events = map(json.loads, (output / "events.jsonl").read_text().splitlines())
        steps = [event for event in events if event["event"] == "step"]
        tokens = sum(step["tokens"] for step in steps[WARM_UP:])
        seconds = steps[-1]["time"] - steps[WARM_UP - 1]["time"]
        for weights in output.glob("*.safetensors"):
            weights.unlink()
        return logged_steps(output)[-1] | {"tokens_per_second": tokens / seconds}

    def time_pytorch(self, workload: Workload, folder: Path, *more: str) -> dict[str, float]:
        command = [sys.executable, str(INTEROP / "bench/peer.py"), "torch", str(folder), str(folder / "rows.jsonl")]
        flags = {"batch": workload.rows, "max_length": workload.length, "steps": workload.steps, "warmup": WARM_UP}
        printed = self.run([*command, "--bf16", *more, *(f"--{name}={value}" for name, value in flags.items())], 0.25)
        objects = [json.loads(line) for line in printed.splitlines() if line.startswith('{"')]
        return {name: value for each in objects for name, value in each.items()}

    def benchmark(self, workload: Workload) -> None:
        folder = self.folder / f"timed-{workload.family}"
        flops_per_token = self.write_workload(workload, folder)
        name = torch.cuda.get_device_name() if self.on_gpu else ""
        peak = next((1e12 * peak for model, peak in PEAKS.items() if model in name), None)
        self.log(f"\n{workload.name}, bf16, {workload.rows} rows of {workload.length} tokens a step")
        self.log(f"{'':28}{'tokens/s':>10}{'ours / this':>13}{'of peak':>9}{'loss':>9}{'grad norm':>11}")
        ours = float("nan")
        trainers: dict[str, Callable[[], dict[str, float]]] = {
            "shardtune": lambda: self.time_ours(workload, folder, 1),
            "PyTorch, eager": lambda: self.time_pytorch(workload, folder),
            "PyTorch, compiled": lambda: self.time_pytorch(workload, folder, "--compile"),
            "shardtune, 8 times the rows": lambda: self.time_ours(workload, folder, 8),
        }
        for trainer, measure in trainers.items():
            with self.attempt(trainer):
                result = measure()
                speed = result["tokens_per_second"]
                ours = speed if trainer == "shardtune" else ours
                share = f"{speed * flops_per_token / peak:.0%}" if peak else "-"
                numbers = f"{share:>9}{result['loss']:9.4f}{result['grad_norm']:11.4f}"
                self.log(f"{trainer:28}{speed:10.0f}{ours / speed:13.2f}{numbers}")

    def run_all(self) -> None:
        self.log(f"torch {torch.__version__}, transformers {hf.__version__}\n\n== doctor")
        with self.attempt("doctor"):
            self.log(self.run([self.binary, "doctor", "--device", self.device, "--num_processes", "2"], 0.2))
        self.log("== parity, on one rank and on two")
        self.parity()
        self.log("\n== speed")
        for workload in workloads(self.on_gpu):
            with self.attempt(workload.name):
                self.benchmark(workload)
        self.log(f"\n{self.failures} failures in {time.monotonic() - self.began:.0f} s")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--minutes", type=float, default=9, help="what has not run by then counts as failed")
    args = parser.parse_args()
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with args.report.open("w") as report, scratch() as folder:
        check = GpuCheck(args, report, folder)
        check.run_all()
    return int(check.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
