"""The GPU back end trains correctly on simulated GPUs (crates/cuda/simulator), and fails cleanly.

cargo xtask gpu-sim [--quick] [PART...]
"""

import collections
import itertools
import json
import math
import os
import random
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from checks.quantization import QuantizedReference
from checks.sharing import KINDS, expect_agreement, tree_cases
from gpu.suite import SIMULATOR, Finished, GpuRun, Suite
from reference.check_case import logged_steps, relative
from reference.families import FAMILIES
from reference.preference_case import BOUND, LN_2_BOUNDS, Log, PreferenceCase, largest_difference
from reference.quantizing import SCHEMES, scheme_flags
from support.harness import (
    BINARY,
    FIXTURES,
    QUICK,
    REPOSITORY,
    RunFailed,
    events,
    flag_words,
    named_parts,
    read_log,
    sample,
    scratch,
    sft_command,
    train_command,
)

KERNELS = REPOSITORY / "crates/cuda/kernels"
LIBRARY_CALLS = {"cuBLASLt", "cuBLASLt TF32", "cuDNN", "ncclAllGather", "ncclReduceScatter", "ncclAllReduce"}
FALLBACK_WARNING = "slower fallback, not on cuDNN"


def kernels(suite: Suite) -> None:
    """`doctor` passes, and on its way runs every kernel and library call."""
    ended = suite.start(lambda _: [BINARY, "doctor"], {"GPU_SIM_COUNT": "2"})
    failures = [line for line in ended.printed.splitlines() if not line.startswith("ok")]
    suite.tally.expect(ended.status == 0, f"doctor, {ended.printed.count('ok  ')} checks: {' '.join(failures)}")
    lines = (line for source in KERNELS.iterdir() for line in source.read_text().splitlines())
    names = {line.partition(") ")[2].partition("(")[0] for line in lines if line.startswith("KERNEL(")}
    missed = (names | LIBRARY_CALLS) - set(ended.trace)
    suite.tally.expect(len(names) > 0 and not missed, f"of {len(names)} kernels it misses {missed or 'none'}")
    if QUICK:
        return
    ended = suite.start(lambda _: [BINARY, "doctor"], {"GPU_SIM_COUNT": "1", "GPU_SIM_FAULT": "kernels-fault"})
    failed = [line[10:].partition(":")[0] for line in ended.printed.splitlines() if line.startswith("FAIL  GPU ")]
    expected = [f"{name} in {dtype}" for dtype in ("fp32", "bf16") for name in ("embedding lookups", "RoPE", "routing")]
    passed = ended.status == 1 and failed == expected and "ok    GPU cuDNN's attention\n" in ended.printed
    suite.tally.expect(passed, f"two faulty kernels fail only their own checks: {failed}")


def parity(suite: Suite) -> None:
    """SHARDTUNE_CASE names the families to run, with commas between them."""
    named = os.environ.get("SHARDTUNE_CASE")
    families = named.split(",") if named else sample(FAMILIES, 4, "families")
    if QUICK:
        settings = itertools.cycle([(False, 2, True), (True, 3, False)])
        suite.expect_parity(GpuRun(family, *next(settings)) for family in families)
    else:
        suite.expect_parity(
            itertools.starmap(GpuRun, itertools.product(families, [False, True], [1, 3], [False, True]))
        )


def settings(suite: Suite) -> None:
    """Flags and machines that take another path through the back end train correctly too."""
    hopper, ampere, refused, fp32, offloaded, default = suite.expect_parity([
        GpuRun("mistral", bf16=True),
        GpuRun("mistral", bf16=True, env={"GPU_SIM_CAPABILITY": "80"}),
        GpuRun(bf16=True, env={"GPU_SIM_FAULT": "cudnn-refuses"}),
        GpuRun(ranks=2, flags={"fsdp_sharding_strategy": "NO_SHARD", "profile": True}),
        GpuRun(ranks=2, bf16=True, flags={"fsdp_offload_params": True, "activation_checkpointing": True}),
        GpuRun(ranks=2, flags={"num_processes": None, "device": "auto", "gpu_ids": "5,3"}),
    ])  # fmt: skip
    expect = suite.tally.expect
    two_by_two = {"parallelism_config_dp_shard_size": 2, "parallelism_config_dp_replicate_size": 2}
    expect(
        all(e.count("cuDNN") and FALLBACK_WARNING not in e.printed for e in (hopper, ampere)),
        "bf16 attention is cuDNN's",
    )
    expect(
        all(ended.printed.count(FALLBACK_WARNING) == 1 for ended in (refused, fp32)),
        "the fallback is announced once",
    )
    expect(hopper.count("cuDNN plan") <= 4, f"ragged steps compile {hopper.count('cuDNN plan')} plans")
    expect(hopper.count("device block") == 2, "device memory is taken twice: on opening the GPU, and for the plan")
    expect(suite.train(GpuRun("mistral", bf16=True)).count("NVRTC") == 0, "compiled kernels come from the cache")
    expect(offloaded.count("pinned block") > 2 * hopper.count("pinned block"), "offloaded state is pinned")
    expect("Simulated GPU 5" in default.printed and "ncclAllGather" in default.trace, "auto takes the GPUs named")
    older, lopsided = suite.expect_parity([
        GpuRun("mistral", bf16=True, env={"GPU_SIM_FAULT": "cudnn-9.19"}),
        GpuRun(ranks=2, bf16=True, env={"GPU_SIM_FAULT": "cudnn-refuses-on-1"}),
    ])  # fmt: skip
    expect(older.count("cuDNN") > 0 and FALLBACK_WARNING not in older.printed, "an older cuDNN gets no empty slot")
    expect(lopsided.printed.count(FALLBACK_WARNING) == 1, "a slow path on another rank than the first is announced")
    (tf32,) = suite.expect_parity([GpuRun(flags={"tf32": True})], loosely=True)
    expect("cuBLASLt TF32" in tf32.trace and "cuBLASLt" not in tf32.trace, "--tf32 reaches every GEMM")
    suite.expect_parity([
        GpuRun("gpt2", True, 3, flags={"fsdp_sharding_strategy": "SHARD_GRAD_OP", "micro_batch_tokens": 100}),
        GpuRun("opt350", True, 2, flags={"fsdp_offload_params": True}),
        GpuRun(ranks=8, bf16=True),
        GpuRun("qwen2", ranks=2, bf16=True, flags={"fsdp_sharding_strategy": "NO_SHARD", "micro_batch_tokens": 100}),
        GpuRun("llama", ranks=4, bf16=True, flags=two_by_two),
        GpuRun("qwen2", ranks=2, env={"NCCL_COMM_BLOCKING": "0"}),
        GpuRun("qwen2", env={"GPU_SIM_FAULT": "cublas-refuses"}),
        GpuRun(ranks=2, env={"CUDA_VISIBLE_DEVICES": "6", "SHARDTUNE_SHARE_GPUS": "1"}),
    ])  # fmt: skip


def resident(suite: Suite) -> None:
    """Weights that stay gathered are gathered again after each update, and train as the others do."""
    runs = [
        GpuRun(family, ranks=ranks, bf16=bf16, flags={"max_resident_units": units, "micro_batch_tokens": 100})
        for family, ranks, bf16, units in [("llama", 2, True, None), ("opt350", 3, False, None), ("qwen3", 2, False, 3)]
    ]
    for ended, units in zip(suite.expect_parity(runs), (4, 4, 3), strict=True):
        claim = f"{units} of 4 units stay gathered"
        suite.tally.expect(claim in ended.printed, claim)


def dropout(suite: Suite) -> None:
    """With the CPU's masks the numbers are the CPU's, within the fp32 bounds; other masks move them far more."""
    model = suite.changed_model("gpt2", True, resid_pdrop=0.2, embd_pdrop=0.1, attn_pdrop=0.1)

    def steps(ranks: int, **flags: object) -> list[dict[str, float]]:
        return logged_steps(
            suite.train(GpuRun("gpt2", True, ranks, flags={"model_name_or_path": model} | flags)).output
        )

    cpu, gpu, reseeded = steps(1, device="cpu"), steps(2), steps(1, device="cpu", seed=7)
    for key, bound in (("loss", 1e-5), ("grad_norm", 1e-4)):
        same, other = (max(relative(a[key], b[key]) for a, b in zip(x, cpu, strict=True)) for x in (gpu, reseeded))
        claim = f"with dropout, {key} is within {same:.1e} of the CPU's, and with other masks {other:.1e} away"
        suite.tally.expect(same <= bound < other, claim)


def numbers(ended: Finished) -> list[float]:
    ended.ensure_success()
    log = read_log(ended.output)
    return [entry[key] for entry in log for key in ("loss", "grad_norm", "eval_loss") if key in entry]


def expect_as_on_cpu(suite: Suite, name: str, wanted: Finished, ended: Finished) -> None:
    error = max(itertools.starmap(relative, zip(numbers(ended), numbers(wanted), strict=True)))
    suite.tally.expect(error <= 1e-5, f"{name} is within {error:.1e} of the CPU")


def features(suite: Suite) -> None:
    """Adapters, evaluation and resuming give on GPUs what they give on the CPU."""
    rows = suite.case("llama", False).folder / "train.jsonl"
    flags = {"use_peft": True, "lora_target_modules": "all-linear", "lora_dropout": 0.1, "max_steps": 4}
    flags |= {"dataset_name": rows, "test_split_size": 4, "eval_strategy": "steps", "eval_steps": 4}
    flags |= {"save_strategy": "steps", "save_steps": 2, "max_length": 12, "fsdp_offload_params": True}
    flags |= {"max_resident_units": None}
    cpu, gpu = (suite.train(GpuRun("llama", ranks=2, flags=flags | {"device": device})) for device in ("cpu", "cuda"))
    resumed = suite.train(GpuRun("llama", flags=flags | {"resume_from_checkpoint": gpu.output / "checkpoint-2"}))
    pairs = {"LoRA with evaluation on 2 GPUs": [cpu, gpu], "its checkpoint, resumed on 1,": [cpu, resumed]}
    on_tables: dict[str, dict[str, object]] = {
        "LoRA with trainable token rows": {"lora_trainable_token_indices": "1,2,5"},
        "LoRA on the embedding and the head": {"lora_target_modules": "embed_tokens,lm_head"},
    }
    for name, more in on_tables.items():
        more = more | {"use_peft": True, "max_steps": 2, "dataset_name": rows, "max_length": 12}
        pairs[name] = [suite.train(GpuRun("llama", flags=more | {"device": device})) for device in ("cpu", "cuda")]
    for name, (wanted, ended) in pairs.items():
        expect_as_on_cpu(suite, name, wanted, ended)


def qlora(suite: Suite) -> None:
    """QLoRA follows PEFT over bitsandbytes."""
    for scheme, ranks in sample(itertools.product(SCHEMES[:4], (1, 3)), 1, "QLoRA runs"):
        reference = QuantizedReference("qwen2", scheme, suite.seed, suite.folder / f"{scheme}-{ranks}")
        flags = reference.inputs(ranks) | {"adapter_name_or_path": reference.folder / "start", "save_strategy": "no"}
        ended = suite.train(GpuRun("qwen2", ranks=ranks, flags=flags))
        ended.ensure_success()
        reference.expect_followed(ended.output, f"QLoRA over {scheme} on {ranks}", suite.tally)


def offloading(suite: Suite) -> None:
    """Frozen weights in host memory train as those on the GPU do. The least memory that fits puts them there."""
    for ranks in (1, 2):
        flags = {"use_peft": True, "load_in_4bit": True, "fsdp_offload_params": True, "max_steps": 2, "max_length": 12}
        flags |= {"activation_checkpointing": True, "micro_batch_tokens": 12}
        roomy = GpuRun("llama", ranks=ranks, flags=flags)
        tight = replace(roomy, flags=flags | {"max_memory": int((suite.plan(roomy)["memory"]["total"] - 9000) / 0.9)})
        ended = suite.train(tight)
        holds = "units lie in host memory" in ended.printed and numbers(ended) == numbers(suite.train(roomy))
        suite.tally.expect(holds, f"{tight} offloads frozen weights, and logs the same numbers")


def methods(suite: Suite) -> None:
    """The other formats, adapters, losses and optimizers give on two GPUs what they give on the CPU."""
    lora: dict[str, object] = {"use_peft": True, "lora_target_modules": "all-linear"}
    runs: list[tuple[str, dict[str, object]]] = [
        ("gpt_oss", lora | scheme_flags("nf4-nested")),
        ("qwen3_moe", lora | scheme_flags("int8") | {"lora_dropout": 0}),
        ("gpt2", lora | scheme_flags("fp4") | {"use_dora": True}),
        ("llama", {"optim": "adamw_8bit", "fsdp_offload_params": True, "label_smoothing_factor": 0.1}),
        ("qwen2", {"loss_type": "dft", "neftune_noise_alpha": 5, "frozen_parameters": "proj.weight"}),
    ]
    for family, flags in sample(runs, 2, "methods"):
        short = flags | {"max_steps": 3, "warmup_steps": 0, "max_length": 12}
        cpu, gpu = (suite.train(GpuRun(family, ranks=2, flags=short | {"device": name})) for name in ("cpu", "cuda"))
        expect_as_on_cpu(suite, str(GpuRun(family, ranks=2, flags=flags)), cpu, gpu)


def preferences(suite: Suite) -> None:
    """DPO and KTO log on GPUs what they log on the CPU, within the bound that holds the CPU to TRL."""

    def log(command: str, ranks: int, device: str, **more: object) -> Log:
        # Each number of ranks has a case, and the CPU a cache, so that no run finds another's reference.
        case = PreferenceCase("qwen2", suite.seed + ranks, suite.folder / f"preferences-{ranks}")
        env = {"SHARDTUNE_CACHE": str(suite.folder / "cpu-cache")} if device == "cpu" else {}
        flags = case.flags(command, ranks) | {"num_train_epochs": 1, "max_length": 24, "max_resident_units": 0} | more
        ended = suite.start(lambda out: train_command(command, output_dir=out, device=device, **flags), env)
        ended.ensure_success()
        return read_log(ended.output)

    # WPO's weights need one more statistic of the logits.
    weighted: dict[str, object] = {"loss_type": ["sigmoid", "sft"], "use_weighting": True}
    for command, flags in (("dpo", weighted), ("kto", {})):
        for ranks in sample([1, 3], 1, f"numbers of GPUs for {command}"):
            worst = largest_difference(log(command, ranks, "cuda", **flags), log(command, ranks, "cpu", **flags))
            suite.tally.expect(worst.error <= BOUND, f"{command} on {ranks} is within {worst}")
    error = abs(log("dpo", 2, "cuda", bf16=True, max_steps=1)[0]["loss"] - math.log(2))
    suite.tally.expect(error <= LN_2_BOUNDS[True], f"in bf16, DPO starts {error:.1e} from ln 2")


def sharing(suite: Suite) -> None:
    """Shared prefixes change no metric and no gradient."""

    def train(command: str, flags: dict[str, Any]) -> Path:
        flags |= {"device": "cuda", "max_resident_units": 0}
        env = {"SHARDTUNE_CACHE": tempfile.mkdtemp(dir=suite.folder)}
        ended = suite.start(lambda output: train_command(command, output_dir=output, **flags), env)
        ended.ensure_success()
        return ended.output

    cases = [case for kind, families in KINDS.items() for case in tree_cases(kind) if case.family == families[0]]
    for case in sample([replace(case, max_words=15) for case in cases if case.command != "kto"], 1, "trees"):
        expect_agreement(case, suite.folder, train, suite.tally)


def generation(suite: Suite) -> None:
    """A batch of prompts of different lengths gets the greedy tokens that it gets on the CPU."""
    prompts = [word for text in ("river", "the green stone by the river", "7") for word in ("--prompt", text)]

    def tokens(family: str, device: str) -> list[list[int]]:
        command = [BINARY, "generate", str(FIXTURES / family / "model"), "--json", "--device", device, *prompts]
        ended = suite.start(lambda _: [*command, "--max_new_tokens", "4"], {})
        ended.ensure_success()
        return [json.loads(line)["tokens"] for line in ended.printed.splitlines() if line.startswith("{")]

    for family in sample(["qwen3_5", "gemma4", "gpt_oss", "lfm2"], 1, "generating families"):
        cpu, gpu = (tokens(family, device) for device in ("cpu", "cuda"))
        suite.tally.expect(len(cpu) == 3 and gpu == cpu, f"{family} generates {gpu}, and on the CPU {cpu}")


def judging(suite: Suite) -> None:
    """Samples between steps are the CPU's and change no weight, and `eval` gives the logged loss on other GPUs."""
    prompts = suite.folder / "prompts.txt"
    prompts.write_text("river\nthe green stone by the river\n7\n")
    family = sample(["qwen3", "qwen3_5", "gpt_oss"], 1, "families that are judged")[0]
    data = {"dataset_name": FIXTURES / family / "train.jsonl", "test_split_size": 3, "max_length": 12}
    plain = data | {"model_name_or_path": FIXTURES / family / "model", "eval_strategy": "steps", "eval_steps": 1}
    plain |= {"max_steps": 2, "per_device_train_batch_size": 1, "num_processes": 2, "max_resident_units": 1}
    sampling = plain | {"sample_prompts": prompts, "sample_max_new_tokens": 2}

    def finish(command: Callable[[Path], list[str]]) -> Finished:
        ended = suite.start(command, {})
        ended.ensure_success()
        return ended

    def train(flags: Mapping[str, object], device: str, bf16: bool) -> Path:
        return finish(lambda output: sft_command(output_dir=output, device=device, bf16=bf16, **flags)).output

    cpu, gpu = (train(sampling, device, bf16=False) for device in ("cpu", "cuda"))
    wanted, got = ([event["samples"] for event in events(output, "samples")] for output in (cpu, gpu))
    suite.tally.expect(len(wanted) == 2 and got == wanted, f"{family} samples on 2 GPUs what it does on the CPU")
    logged = [log["metrics"]["eval_loss"] for log in events(gpu, "log") if "eval_loss" in log["metrics"]][-1]
    flags = flag_words(data | {"device": "cuda", "bf16": False, "num_processes": 3})
    printed = finish(lambda _: [BINARY, "eval", str(gpu), str(gpu / "checkpoint-2"), "--json", *flags]).printed
    losses = [json.loads(line)["metrics"]["eval_loss"] for line in printed.splitlines() if line.startswith("{")]
    error = max(abs(loss - logged) for loss in losses)
    suite.tally.expect(len(losses) == 2 and error <= 1e-6, f"eval on 3 GPUs is within {error:.1e} of the log")
    if not QUICK:
        weights = {(train(job, "cuda", bf16=True) / "model.safetensors").read_bytes() for job in (plain, sampling)}
        suite.tally.expect(len(weights) == 1, "in bf16, the weights are the same with and without samples")


def write_ids(path: Path, lengths: Iterable[int]) -> Path:
    """Writes rows of these lengths, whose tokens the tiny models all have."""
    rng = random.Random(0)
    path.write_text("".join(json.dumps({"input_ids": rng.choices(range(300), k=n)}) + "\n" for n in lengths))
    return path


def counts(suite: Suite) -> None:
    """The cost model, which computes nothing, counts what a step really launches, moves and communicates."""
    rows = write_ids(suite.folder / "even.jsonl", [48] * 24)
    long_rows = write_ids(suite.folder / "long.jsonl", [129] * 24)
    # The cost model takes routing to be even, as it is where every token chooses every expert.
    even_routing = suite.changed_model("gpt_oss", False, num_experts_per_tok=12)
    runs = (
        GpuRun("qwen2"),
        GpuRun("qwen3", ranks=2, flags={"micro_batch_tokens": 200}),
        GpuRun("llama", ranks=2, flags={"micro_batch_tokens": 200, "max_resident_units": None}),
        GpuRun("gpt2", ranks=2, flags={"fsdp_sharding_strategy": "NO_SHARD", "activation_checkpointing": True}),
        GpuRun("qwen3_5", flags={"dataset_name": long_rows}),
        GpuRun("gemma4", ranks=2, flags={"micro_batch_tokens": 200}),
        GpuRun("lfm2"),
        GpuRun("qwen2", ranks=2, flags={"use_peft": True, "load_in_4bit": True, "use_dora": True}),
        GpuRun("llama", flags={"optim": "adamw_8bit"}),
        GpuRun("gpt_oss", ranks=2, flags={"micro_batch_tokens": 200, "model_name_or_path": even_routing}),
    )
    for run in sample(runs, 4, "jobs to count"):
        run.bf16, run.flags = True, {"dataset_name": rows, "logging_steps": 100, **run.flags}
        run.env = {"GPU_SIM_FAULT": "is-an-h100"}
        with suite.tally.attempt(str(run)):
            # Loading and the export are the same in both runs, so they differ by one step.
            shorter, longer = (count_work(suite, run, steps) for steps in (2, 3))
            longer.subtract(shorter)
            estimate = suite.plan(run)["estimate"]
            modelled = {key: estimate[key] for key in ("launches", "collectives", "host_waits")} | estimate["gemms"]
            real = {key: count for key, count in longer.items() if count and "bytes" not in key}
            differing = {key for key in modelled | real if modelled.get(key, 0) != real.get(key, 0)}
            suite.tally.expect(
                not differing, f"{run}: {real['launches']} launches; counts differ in {differing or 'none'}"
            )
            for key in ("kernel_bytes", "optimizer_bytes", "collective_bytes"):
                claim = f"{key} is {longer[key]}, and the model has {estimate[key]}"
                suite.tally.expect(abs(estimate[key] - longer[key]) <= 0.02 * longer[key], claim)


def count_work(suite: Suite, run: GpuRun, steps: int) -> collections.Counter[str]:
    """Returns the simulator's counts for the first GPU, under the names of the plan's estimate."""
    file = Path(tempfile.mkdtemp(dir=suite.folder)) / "counts"
    ended = suite.train(
        replace(run, flags={**run.flags, "max_steps": steps}, env={**run.env, "GPU_SIM_COUNTS": str(file)})
    )
    if ended.status != 0 or any("share_of_peak" not in step for step in events(ended.output, "step")):
        raise RunFailed(str(ended))
    counter: collections.Counter[str] = collections.Counter()
    for kind, name, size in (line.split("\t") for line in file.read_text().splitlines()):
        counter[{"collective": "collectives", "host wait": "host_waits"}.get(kind, "launches")] += 1
        counter[name] += kind == "GEMM"
        counter[f"{'optimizer' if name in ('adamw', 'adamw_8bit', 'sum_blocks') else kind}_bytes"] += int(size)
    return counter


def plans(suite: Suite) -> None:
    """A long run on ragged rows compiles few attention plans, even on a cuDNN that takes no empty slot."""
    rng = random.Random(suite.seed)
    rows = write_ids(suite.folder / "ragged.jsonl", (min(300, 2 + int(rng.paretovariate(1.3))) for _ in range(3001)))
    flags = {"dataset_name": rows, "max_length": 300, "max_steps": 1000, "packing": True, "logging_steps": 500}
    flags |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "learning_rate": 1e-4}
    model = hf.LlamaConfig(
        vocab_size=304, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1
    )
    folder = shutil.copytree(suite.case("llama", False).folder / "model", suite.folder / "smallest")
    hf.AutoModelForCausalLM.from_config(model).save_pretrained(folder)
    ended = suite.train(
        GpuRun("llama", bf16=True, flags=flags | {"model_name_or_path": folder}, env={"GPU_SIM_FAULT": "cudnn-9.19"})
    )
    compiled = ended.count("cuDNN plan")
    passed = ended.status == 0 and FALLBACK_WARNING not in ended.printed and 0 < compiled <= 8
    suite.tally.expect(passed, f"a thousand ragged steps compile {compiled} plans" if ended.status == 0 else str(ended))


def sabotage(suite: Suite) -> None:
    """Injected faults fail a parity case, which shows that the suite can notice them."""
    for fault in ("compute-skips-waits", "collectives-skip-waits", "swapped-transpose"):
        run = GpuRun("llama", ranks=2, flags={"ddp_timeout": 20}, env={"GPU_SIM_FAULT": fault})
        passed, detail = suite.compare(run, suite.train(run))
        suite.tally.expect(not passed, f"{fault} fails the case: {' '.join(detail.split())[-200:]}")


def failures(suite: Suite) -> None:
    stalled = GpuRun(ranks=2, flags={"ddp_timeout": 10}, env={"GPU_SIM_FAULT": "collective-stalls"})
    suite.expect_error(stalled, "rank ", "waited 10 s in a reduce-scatter")
    hung = GpuRun(ranks=2, flags={"ddp_timeout": 10}, env={"GPU_SIM_FAULT": "driver-hangs"})
    suite.expect_error(hung, "the NVIDIA driver has not answered for 10 s")
    suite.expect_error(GpuRun(ranks=2, env={"GPU_SIM_FAULT": "collective-fails"}), "rank 1", "in a reduce-scatter")
    suite.expect_error(GpuRun(ranks=3, env={"CUDA_VISIBLE_DEVICES": "2,4"}), "3 ranks need 3 GPUs")
    suite.expect_error(GpuRun(flags={"gpu_ids": 8}), "--gpu_ids names GPU 8")
    suite.expect_error(GpuRun(env={"GPU_SIM_MEBIBYTES": "1000"}), "does not fit")
    for nothing in ({"GPU_SIM_COUNT": "0"}, {"CUDA_VISIBLE_DEVICES": ""}):
        suite.expect_error(GpuRun(env=nothing), "--device cuda needs an NVIDIA GPU")
    (on_cpu,) = suite.expect_parity([GpuRun(flags={"device": "auto"}, env={"GPU_SIM_COUNT": "0"})])
    suite.tally.expect(not on_cpu.trace, "auto trains on the CPU where there is no GPU")

    # A GPU that is there but cannot be used is never passed over.
    auto = {"device": "auto"}
    suite.expect_error(GpuRun(flags=auto, env={"GPU_SIM_CAPABILITY": "75"}), "older than Ampere")
    suite.expect_error(GpuRun(flags=auto, env={"GPU_SIM_FAULT": "old-driver"}), "update it")
    suite.expect_error(GpuRun(flags=auto, env={"GPU_SIM_FAULT": "old-cudnn"}), "9.10.2 or later", "pip install")
    libraries = {path.name for path in SIMULATOR.glob("*.so.*")}
    for missing in sorted(libraries - {"libcuda.so.1"}):
        folder = suite.folder / f"without-{missing}"
        folder.mkdir()
        for name in libraries - {missing}:
            (folder / name).symlink_to(SIMULATOR / name)
        nowhere = dict.fromkeys(["LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME"], str(folder))
        suite.expect_error(GpuRun(ranks=2, flags=auto, env=nowhere), f"{missing} is not in", "pip install")


PARTS = {
    part.__name__: part
    for part in (
        kernels,
        parity,
        settings,
        resident,
        dropout,
        features,
        qlora,
        offloading,
        methods,
        preferences,
        sharing,
        generation,
        judging,
        counts,
        plans,
        sabotage,
        failures,
    )
}
QUICK_PARTS = [
    "kernels",
    "parity",
    "resident",
    "qlora",
    "methods",
    "preferences",
    "sharing",
    "generation",
    "judging",
    "counts",
    "sabotage",
    "failures",
]


def main() -> None:
    names = named_parts(PARTS, QUICK_PARTS if QUICK else None)
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with scratch() as folder:
        suite = Suite(folder)
        for name in names:
            print(f"== {name}", flush=True)
            with suite.tally.attempt(name):
                PARTS[name](suite)
    suite.tally.exit()


if __name__ == "__main__":
    main()
