"""Judges real sizes: a first step's loss and every gradient against PyTorch's in fp32, on the same rows.

With a learning rate and an epsilon of 1, AdamW's first update is -g / (|g| + 1). So the export gives away the
gradients. Evaluation, resuming and generation are judged here too, on the same models.
"""

import json
import math
import random
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file

from gpu.real.check import FALLBACK, Check
from gpu.real.models import config_of, model_folder, ragged_lengths
from reference.check_case import BOUNDS, logged_steps, relative
from reference.make_case import PROMPT
from support.harness import RunFailed, events

LORA_RANK, LORA_ALPHA = 16, 32
LORA = {"use_peft": True, "lora_r": LORA_RANK, "lora_alpha": LORA_ALPHA, "lora_dropout": 0}
ONE_STEP = {"max_steps": 1, "learning_rate": 1, "lr_scheduler_type": "constant", "adam_epsilon": 1, "max_grad_norm": 0}
Rows = list[list[int]]


@dataclass
class Job:
    name: str
    model: str = "shallow"
    ragged: bool = True
    flags: Mapping[str, object] = field(default_factory=dict)
    # cuDNN takes neither fp32, nor heads of 512, nor a soft cap.
    may_fall_back: bool = False
    shares_prefixes: bool = False


JOBS = [
    Job("the 1.5B shape on full rows", "Qwen2.5-1.5B", ragged=False),
    Job("ragged rows"),
    Job("packed rows", flags={"packing": True}),
    Job("LoRA on Q and V", flags=LORA),
    Job("LoRA on all linear layers", flags=LORA | {"lora_target_modules": "all-linear"}),
    Job("8-bit AdamW", flags={"optim": "adamw_8bit"}),
    Job("offload and activation checkpointing", flags={"fsdp_offload_params": True, "activation_checkpointing": True}),
    Job("two ranks, sharded", flags={"num_processes": 2, "micro_batch_tokens": 2048, "max_resident_units": 0}),
    Job("two ranks, kept gathered", flags={"num_processes": 2, "micro_batch_tokens": 2048}),
    Job("two ranks, replicated", flags={"num_processes": 2, "fsdp_sharding_strategy": "NO_SHARD"}),
    Job("fp32", flags={"bf16": False}, may_fall_back=True),
    Job("heads of 256 with QK norm", "heads of 256"),
    Job("heads of 512 with QK norm", "heads of 512", may_fall_back=True),
    Job("a sliding window and an odd vocabulary", "window"),
    Job("a delta net and gated attention", "delta net"),
    Job("a delta net in fp32", "delta net", flags={"bf16": False}, may_fall_back=True),
    Job("a short convolution", "short convolution"),
    Job("soft caps and norms on the branches", "soft caps", may_fall_back=True),
    Job("per-layer embeddings on two ranks", "per-layer embeddings", flags={"num_processes": 2}, may_fall_back=True),
    Job("experts on two ranks", "experts", flags={"num_processes": 2, "max_resident_units": 0}),
    Job("sinks, and experts with biases", "sinks"),
    Job("shared prefixes", shares_prefixes=True),
    Job("shared prefixes and a sliding window", "window", shares_prefixes=True),
    Job("shared prefixes and a delta net", "delta net", shares_prefixes=True),
]
QLORA = LORA | {"lora_target_modules": "all-linear", "load_in_4bit": True, "use_bnb_nested_quant": True}


def make_rows(check: Check, job: Job) -> Rows:
    rng, vocab_size = random.Random(0), config_of(check, job.model)["vocab_size"]
    longest = (2048 if job.ragged else 1024) if check.on_gpu else 40
    lengths = [longest, *ragged_lengths(36, longest, rng)] if job.ragged else [longest] * 8
    rows = [[rng.randrange(vocab_size) for _ in range(length)] for length in lengths]
    if not job.shares_prefixes:
        return rows
    # All rows have one opening, and every third goes on with the first row for longer, so the tree forks twice.
    openings = [rows[0][: longest // (2 if index % 3 == 0 else 4) + 1] for index in range(len(rows))]
    return [(opening + row)[:longest] for opening, row in zip(openings, rows, strict=True)]


def flags_of(check: Check, job: Job) -> dict[str, object]:
    """Returns the flags under which each step takes all rows."""
    rows, data = make_rows(check, job), check.folder / f"{job.name}.jsonl"
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    flags = {"model_name_or_path": model_folder(check, job.model), "dataset_name": data, "bf16": True}
    return flags | {"max_length": len(rows[0]), "per_device_train_batch_size": len(rows)} | dict(job.flags)


def load(check: Check, name: str) -> Any:
    return hf.AutoModelForCausalLM.from_pretrained(model_folder(check, name), dtype=torch.float32).to(check.device)


def differentiate(model: Any, rows: Rows) -> float:
    """Leaves the gradients of the mean loss in the model, and returns that loss."""
    targets, total = sum(len(row) - 1 for row in rows), 0.0
    for row in rows:
        ids = torch.tensor(row, device=model.device)
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="sum") / targets
        torch.autograd.backward(loss)
        total += loss.item()
    return total


def gradient_pairs(model: Any, output: Path) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """Yields each trained tensor's name, our update with its sign turned, and PyTorch's gradient."""
    saved: dict[str, torch.Tensor] = {}
    for file in output.glob("*.safetensors"):
        saved |= load_file(file, device=str(model.device))
    is_adapter = (output / "adapter_config.json").exists()
    for name, weight in model.named_parameters():
        module = "base_model.model." + name.removesuffix(".weight")
        if not is_adapter:
            yield name, weight - saved[name], weight.grad
        elif (a := saved.get(f"{module}.lora_A.weight")) is not None:
            # B starts at zero, so A has no gradient yet, and B's follows from the weight's.
            yield name, -saved[f"{module}.lora_B.weight"], LORA_ALPHA / LORA_RANK * weight.grad @ a.T


@torch.no_grad()
def first_step_errors(model: Any, loss: float, output: Path) -> dict[str, float]:
    norms = {
        name: torch.stack([(ours - theirs / (theirs.abs() + 1)).norm(), theirs.norm()]).tolist()
        for name, ours, theirs in gradient_pairs(model, output)
    }
    error, norm = (math.hypot(*column) for column in zip(*norms.values(), strict=True))
    (logged,) = logged_steps(output)
    return {
        "loss": relative(logged["loss"], loss),
        "grad_norm": relative(logged["grad_norm"], norm),
        "update, all tensors": relative(norm + error, norm),
        "update, one tensor": max(relative(norm + error, norm) for error, norm in norms.values()),
    }


def judge(check: Check, name: str, errors: Mapping[str, float], bf16: bool = True) -> None:
    """The errors are relative, and have the parity cases' bounds."""
    check.record(name, errors)
    details = ", ".join(f"{kind} {error:.1e}" for kind, error in errors.items())
    if not all(error <= BOUNDS[kind][bf16] for kind, error in errors.items()):
        raise RunFailed(details)
    check.say(f"ok    {name}: {details}")


def ensure_shared(output: Path) -> None:
    (step,) = events(output, "step")
    if not step.get("tokens_computed", step["tokens"]) < step["tokens"]:
        raise RunFailed("no prefix was shared")


def judge_qlora(check: Check, job: Job) -> None:
    """The reference is the base as the CPU decodes it, which a merge with an untrained adapter writes out."""
    flags, decoded = ONE_STEP | flags_of(check, job), check.folder / job.name
    untrained = check.train(flags | {"learning_rate": 0})
    check.run([check.binary, "merge", str(untrained), "--dequantize", "--output_dir", str(decoded)])
    model: Any = hf.AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32)
    loss = differentiate(model.to(check.device), make_rows(check, job))
    judge(check, job.name, first_step_errors(model, loss, check.train(flags)))
    shutil.rmtree(decoded)


def train_and_resume(check: Check, flags: Mapping[str, object]) -> tuple[Path, Path]:
    """Both runs end at step 4. The first evaluates its starting weights, and the second starts from its step 2."""
    flags = {**flags, "max_steps": 4, "learning_rate": 1e-4, "eval_strategy": "steps", "eval_on_start": True}
    flags |= {"eval_dataset_name": flags["dataset_name"], "eval_steps": 4}
    whole = check.train(flags | {"save_strategy": "steps", "save_steps": 2})
    return whole, check.train(flags | {"resume_from_checkpoint": whole / "checkpoint-2"})


def judge_resumed(check: Check, loss: float, runs: "Future[tuple[Path, Path]]") -> None:
    whole, resumed = runs.result()
    judge(check, "evaluation", {"loss": relative(events(whole, "log")[0]["metrics"]["eval_loss"], loss)})
    wanted, got = logged_steps(whole)[-1], logged_steps(resumed)[-1]
    judge(check, "resuming", {kind: relative(got[kind], wanted[kind]) for kind in ("loss", "grad_norm")})


@torch.no_grad()
def judge_generation(check: Check, model: Any, printed: "Future[str]") -> None:
    """A random model's best two logits are often a rounding error apart, so a token need only be close to the best."""
    if FALLBACK in printed.result():
        raise RunFailed(printed.result())
    completion = json.loads(next(line for line in printed.result().splitlines() if line.startswith("{")))
    prompt, tokens = completion["prompt_tokens"], completion["tokens"]
    logits = model(input_ids=torch.tensor([prompt + tokens], device=model.device)).logits[0, len(prompt) - 1 : -1]
    shortfall = ((logits.max(dim=1).values - logits[range(len(tokens)), tokens]) / logits.std(dim=1)).max().item()
    claim = f"{len(tokens)} greedy tokens are within {shortfall:.3f} standard deviations of the best logit"
    if not shortfall < 0.1:
        raise RunFailed(claim)
    check.say(f"ok    generation: {claim}")


def run_all(check: Check) -> None:
    shallow = Job("resuming")
    # Writing a model needs the GPU's memory and this thread, so all are written first.
    flags = {job.name: flags_of(check, job) for job in [*JOBS, shallow]}
    generate = [check.binary, "generate", str(model_folder(check, shallow.model)), "--device", check.device, "--bf16"]
    generate += ["--json", "--raw", "--prompt", 20 * PROMPT, "--max_new_tokens", "32"]
    largest, *others = JOBS
    with ThreadPoolExecutor(4) as pool:
        # The largest job and its reference each need most of the GPU.
        with check.attempt(largest.name):
            output, model = check.train(ONE_STEP | flags[largest.name]), load(check, largest.model)
            loss = differentiate(model, make_rows(check, largest))
            judge(check, largest.name, first_step_errors(model, loss, output))
            shutil.rmtree(output)
        model = None
        torch.cuda.empty_cache()

        resumed = pool.submit(train_and_resume, check, flags[shallow.name])
        generated = pool.submit(check.run, generate)
        outputs = [pool.submit(check.train, ONE_STEP | flags[job.name], job.may_fall_back) for job in others]
        for name, shares in dict.fromkeys((job.model, job.shares_prefixes) for job in others):
            model = load(check, name)
            loss = differentiate(model, make_rows(check, Job("", name, shares_prefixes=shares)))
            for job, future in zip(others, outputs, strict=True):
                if (job.model, job.shares_prefixes) == (name, shares):
                    with check.attempt(job.name):
                        if shares:
                            ensure_shared(future.result())
                        errors = first_step_errors(model, loss, future.result())
                        judge(check, job.name, errors, bf16=flags[job.name]["bf16"] is True)
            if name == shallow.model and not shares:
                with check.attempt("evaluation and resuming"):
                    judge_resumed(check, loss, resumed)
                with check.attempt("generation"):
                    judge_generation(check, model, generated)
    del model
    for job in (Job("QLoRA", flags=QLORA), Job("QLoRA on two ranks", flags=QLORA | {"num_processes": 2})):
        with check.attempt(job.name):
            judge_qlora(check, job)
    torch.cuda.empty_cache()
