"""Times the PyTorch stack on a workload from workloads.py. The last line printed is JSON.

  peer.py trl   MODEL DATA [--bf16]             TRL's SFTTrainer, one process
  peer.py dpo   MODEL DATA [--bf16]             TRL's DPOTrainer, one process
  peer.py torch MODEL DATA [--bf16 --compile]   a bare loop with fused AdamW, one process
  torchrun --nproc_per_node 2 --master_addr 127.0.0.1 peer.py torch ...   the same under FSDP2

All keep fp32 master weights and clip to 1.0. Throughput counts real (unpadded) tokens over all
ranks after the warm-up steps. --lora (one process) trains rank-16 PEFT adapters on all linear
layers, over a base frozen in the compute type or, with --load_in_4bit, in bitsandbytes' nf4.
--widen is for a CPU with no bf16 instructions: see widening.py.

TRL recomputes activations only with --checkpointing. With --precompute its DPO takes the reference's
log-probabilities from one pass. That pass's time is shared among the steps by their tokens, so DATA
must hold only their rows.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback

from bench.widening import widen_bf16_products

CUDA = torch.cuda.is_available()
WORLD = int(os.environ.get("WORLD_SIZE", 1))
RANK = int(os.environ.get("RANK", 0))

Rows = list[dict[str, str]]


@dataclass
class Progress:
    # The time and the running token count before the first step and after each step.
    marks: list[tuple[float, int]]
    # What a pass over the rows took before the first step.
    reference_seconds: float = 0


def now() -> float:
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def run_trl(args: argparse.Namespace, model: Any, tokenizer: Any, rows: Rows) -> Progress:
    import trl
    from datasets import Dataset

    progress = Progress([])

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if not progress.marks:
                progress.marks.append((now(), 0))

        def on_log(self, *_: Any, **given: Any) -> None:
            logs = given["logs"]
            if "loss" in logs:
                progress.marks.append((now(), int(logs["num_tokens"])))

    class TimedDpoTrainer(trl.DPOTrainer):  # type: ignore[misc]
        def _precompute_ref_logps(self, *given: Any) -> Any:
            began = now()
            dataset = super()._precompute_ref_logps(*given)
            progress.reference_seconds += now() - began
            return dataset

    config, trainer = (trl.DPOConfig, TimedDpoTrainer) if args.peer == "dpo" else (trl.SFTConfig, trl.SFTTrainer)
    precomputing = dict(precompute_ref_log_probs=True) if args.precompute else {}
    with tempfile.TemporaryDirectory() as out:
        flags = config(
            out, max_steps=args.steps, per_device_train_batch_size=args.batch, logging_steps=1,
            max_length=args.max_length, bf16=args.bf16, use_cpu=not CUDA, report_to="none",
            gradient_accumulation_steps=args.accumulation, activation_checkpointing=args.checkpointing,
            save_strategy="no", disable_tqdm=True, **precomputing,
        )  # fmt: skip
        trainer(
            model, args=flags, train_dataset=Dataset.from_list(rows), processing_class=tokenizer, callbacks=[Clock]
        ).train()
    return progress


def run_torch(args: argparse.Namespace, model: Any, tokenizer: Any, rows: Rows) -> Progress:
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if CUDA else torch.device("cpu")
    model.to(device).train()
    blocks = [m for m in model.modules() if type(m).__name__ in model._no_split_modules]
    if args.compile:
        for block in blocks:
            block.compile()
        model.loss_function = torch.compile(model.loss_function)
    if WORLD > 1:
        dist.init_process_group("nccl" if CUDA else "gloo")
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if args.bf16 else None)
        for unit in [*blocks, model]:
            fully_shard(unit, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0.0, fused=True)

    marks, tokens = [(now(), 0)], 0
    for step in range(args.steps):
        for first in range(step * args.accumulation, (step + 1) * args.accumulation):
            texts = [rows[(first * args.batch * WORLD + i) % len(rows)]["text"] for i in range(args.batch * WORLD)]
            encoded = tokenizer(texts, truncation=True, max_length=args.max_length).input_ids
            batch = tokenizer.pad({"input_ids": encoded[RANK::WORLD]}, return_tensors="pt").to(device)
            labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
            with torch.autocast(device.type, torch.bfloat16, enabled=args.bf16 and WORLD == 1):
                loss = model(**batch, labels=labels, use_cache=False).loss
            (loss / args.accumulation).backward()
            tokens += sum(map(len, encoded))
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        marks.append((now(), tokens))
    if RANK == 0:
        print(json.dumps({"loss": loss.item(), "grad_norm": norm.item()}))
    if WORLD > 1:
        dist.destroy_process_group()
    return Progress(marks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer", choices=["trl", "dpo", "torch"])
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--checkpointing", action="store_true")
    parser.add_argument("--precompute", action="store_true")
    parser.add_argument("--widen", action="store_true")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--load_in_4bit", action="store_true")
    parser.add_argument("--batch", type=int, default=4, help="rows per process and batch")
    parser.add_argument("--accumulation", type=int, default=1, help="batches per step")
    parser.add_argument("--max_length", type=int, default=512)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--warmup", type=int, default=2)
    args = parser.parse_args()
    if args.widen:
        widen_bf16_products()

    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
    dtype = torch.bfloat16 if args.lora and args.bf16 else torch.float32
    nf4: dict[str, Any] = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    quantization = dict(quantization_config=BitsAndBytesConfig(**nf4)) if args.load_in_4bit else {}
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **quantization)
    # As in TRL and in shardtune, a mixture of experts trains with its auxiliary loss.
    if getattr(model.config, "router_aux_loss_coef", 0):
        model.config.output_router_logits = True
    if args.lora:
        from peft import LoraConfig, get_peft_model

        lora = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(model, lora)
    with open(args.data) as file:
        rows = [json.loads(line) for line in file]
    progress = (run_torch if args.peer == "torch" else run_trl)(args, model, tokenizer, rows)

    (start, before), (end, after) = progress.marks[args.warmup], progress.marks[-1]
    seconds = end - start + progress.reference_seconds * (after - before) / after
    result = {
        "tokens_per_second": round((after - before) / seconds, 1),
        "first_step_began": time.time() - (now() - progress.marks[0][0]),
        "reference_seconds": progress.reference_seconds,
        "rank0_peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    if CUDA:
        result["rank0_peak_gpu_mb"] = torch.cuda.max_memory_reserved() >> 20
    if RANK == 0:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
