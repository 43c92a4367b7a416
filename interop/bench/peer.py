"""Times the PyTorch stack on a workload from workloads.py. The last line printed is JSON.

  peer.py trl   MODEL DATA [--bf16]             TRL's SFTTrainer, one process
  peer.py dpo   MODEL DATA [--bf16]             TRL's DPOTrainer, one process
  peer.py torch MODEL DATA [--bf16]             a bare loop with fused AdamW, one process
  python -m bench.ranks 2 bench.peer torch ...  the same under FSDP2

All take the rows in the file's order, keep fp32 master weights and clip to 1.0. Throughput counts real
(unpadded) tokens over all ranks after the warm-up steps. --compile compiles each block and the loss.
--lora (one process) trains rank-16 PEFT adapters on all linear layers, over a base frozen in the
compute type or, with --load_in_4bit, in bitsandbytes' nf4.
--widen is for a CPU with no bf16 instructions: see widening.py.

TRL recomputes activations only with --checkpointing. With --precompute its DPO takes the reference's
log-probabilities from one pass. That pass's time is shared among the steps by their tokens, so DATA
must hold only their rows.
"""

import argparse
import itertools
import json
import os
import resource
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TrainerCallback

from bench.progress import Progress, now
from bench.widening import widen_bf16_products

CUDA = torch.cuda.is_available()
WORLD = int(os.environ.get("WORLD_SIZE", 1))
RANK = int(os.environ.get("RANK", 0))

Row = dict[str, Any]


def blocks_of(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ in model._no_split_modules]


def compile_blocks(args: argparse.Namespace, model: Any) -> None:
    for block in blocks_of(model):
        block.compile(dynamic=args.dynamic)


def compile_trl_loss(args: argparse.Namespace) -> None:
    """On a CPU, TRL works through the logits with many separate operations, which gain much from being fused."""
    from trl.kernels import chunked_logprob

    for name in ("_forward_tile", "_backward_tile"):
        setattr(chunked_logprob, name, torch.compile(getattr(chunked_logprob, name), dynamic=args.dynamic))


def run_trl(args: argparse.Namespace, model: Any, tokenizer: Any, rows: list[Row], progress: Progress) -> None:
    import trl
    from datasets import Dataset

    config, trainer = (trl.DPOConfig, trl.DPOTrainer) if args.peer == "dpo" else (trl.SFTConfig, trl.SFTTrainer)

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *_: Any, **__: Any) -> None:
            progress.end_step()

    class TimedTrainer(trainer):  # type: ignore[misc, valid-type]
        def _precompute_ref_logps(self, *given: Any) -> Any:
            began = now()
            dataset = super()._precompute_ref_logps(*given)
            progress.end_reference_pass(len(dataset), now() - began)
            return dataset

        def get_batch_samples(self, *given: Any) -> Any:
            batches, targets = super().get_batch_samples(*given)
            progress.begin_step(sum(int(batch["attention_mask"].sum()) for batch in batches))
            return batches, targets

        def training_step(self, model: Any, batch: Any, *given: Any) -> Any:
            loss = super().training_step(model, batch, *given)
            progress.end_micro_batch(int(batch["attention_mask"].sum()))
            return loss

    precomputing = dict(precompute_ref_log_probs=True) if args.precompute else {}
    with tempfile.TemporaryDirectory(dir=args.journal and args.journal.parent) as out:
        flags = config(
            out, max_steps=args.steps, per_device_train_batch_size=args.batch, logging_steps=1,
            max_length=args.max_length, bf16=args.bf16, use_cpu=not CUDA, report_to="none",
            gradient_accumulation_steps=args.accumulation, activation_checkpointing=args.checkpointing,
            save_strategy="no", disable_tqdm=True, train_sampling_strategy="sequential", **precomputing,
        )  # fmt: skip
        dataset = Dataset.from_list(rows)
        timed = TimedTrainer(model, args=flags, train_dataset=dataset, processing_class=tokenizer, callbacks=[Clock])
        if args.compile:
            for each in filter(None, [timed.model, getattr(timed, "ref_model", None)]):
                compile_blocks(args, each)
            compile_trl_loss(args)
        timed.train()


def encode(row: Row, tokenizer: Any, max_length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the ids and labels that TRL makes of a row."""
    if "input_ids" in row:
        ids = row["input_ids"]
    elif "messages" in row:
        ids = tokenizer.apply_chat_template(row["messages"]).input_ids
    else:
        ids = tokenizer(row["text"] + tokenizer.eos_token).input_ids
    labels: Any = row.get("labels", ids)
    return torch.tensor(ids[:max_length]), torch.tensor(labels[:max_length])


def collate(encoded: list[tuple[torch.Tensor, torch.Tensor]], pad_id: int) -> dict[str, torch.Tensor]:
    ids = [ids for ids, _ in encoded]
    return dict(
        input_ids=pad_sequence(ids, batch_first=True, padding_value=pad_id),
        attention_mask=pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        labels=pad_sequence([labels for _, labels in encoded], batch_first=True, padding_value=-100),
    )


def run_torch(args: argparse.Namespace, model: Any, tokenizer: Any, rows: list[Row], progress: Progress) -> None:
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if CUDA else torch.device("cpu")
    model.to(device).train()
    if args.compile:
        compile_blocks(args, model)
        base = model.get_base_model() if args.lora else model
        base.loss_function = torch.compile(base.loss_function, dynamic=args.dynamic)
    if WORLD > 1:
        dist.init_process_group("nccl" if CUDA else "gloo")
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if args.bf16 else None)
        for unit in [*blocks_of(model), model]:
            fully_shard(unit, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0.0, fused=True)

    stream = (encode(row, tokenizer, args.max_length) for row in itertools.cycle(rows))
    for _ in range(args.steps):
        micro_batches = [list(itertools.islice(stream, args.batch * WORLD)) for _ in range(args.accumulation)]
        counts = [sum(len(ids) for ids, _ in encoded) for encoded in micro_batches]
        progress.begin_step(sum(counts))
        for encoded, tokens in zip(micro_batches, counts, strict=True):
            batch = collate(encoded[RANK::WORLD], tokenizer.pad_token_id)
            with torch.autocast(device.type, torch.bfloat16, enabled=args.bf16 and WORLD == 1):
                loss = model(**{name: value.to(device) for name, value in batch.items()}, use_cache=False).loss
            (loss / args.accumulation).backward()
            progress.end_micro_batch(tokens)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        progress.end_step()
    if RANK == 0:
        print(json.dumps({"loss": loss.item(), "grad_norm": norm.item()}))
    if WORLD > 1:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer", choices=["trl", "dpo", "torch"])
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--dynamic", action="store_const", const=True, help="compile for rows of any length at once")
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
    parser.add_argument("--journal", type=Path, help="where to report progress")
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
    progress = Progress(args.journal if RANK == 0 else None, args.accumulation)
    (run_torch if args.peer == "torch" else run_trl)(args, model, tokenizer, rows, progress)

    result = {
        "tokens_per_second": round(progress.tokens_per_second(args.warmup), 1),
        "reference_seconds": progress.reference_seconds,
        "rank0_peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }
    if CUDA:
        result["rank0_peak_gpu_mb"] = torch.cuda.max_memory_reserved() >> 20
    if RANK == 0:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
