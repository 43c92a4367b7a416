"""LoRA trains as PEFT does, PEFT loads what we save, and a merged model is the adapted one.

lora.py [CASE...]

The reference is make_case.py's float64 loop over PEFT's own model, from an adapter that PEFT saved.
"""

import json
import math
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from safetensors.torch import load_file

from check_case import BOUNDS, load, logged_steps, relative
from harness import BINARY, Tally, fresh_seed, run, scratch, sft, sft_command
from make_case import FAMILIES, clear_of_kinks, gradients, make_case, mean_loss, train

ALL: dict[str, Any] = dict(target_modules="all-linear")
TIED: dict[str, Any] = dict(modules_to_save=["lm_head"], ensure_weight_tying=True)
# A family, and fields of LoraConfig.
CASES: dict[str, tuple[str, dict[str, Any]]] = {family: (family, ALL) for family in FAMILIES} | {
    "default-targets": ("opt350", dict(use_rslora=True)),
    "gpt2-tied-head": ("gpt2", TIED),
    "qwen3-tied-head": ("qwen3", ALL | dict(modules_to_save=["lm_head", "q_norm"], ensure_weight_tying=True)),
    "saved-modules": ("llama", ALL | dict(modules_to_save=["embed_tokens", "lm_head", "norm", "down_proj"])),
    "last-block": ("mistral", dict(target_modules=["o_proj", "up_proj", "absent"], layers_to_transform=[1])),
    "head-only": ("opt350", dict(target_modules=["project_out"])),
    "patterns": (
        "qwen2",
        dict(
            target_modules=r".*\.(k|v|down)_proj",
            exclude_modules=["0.self_attn.v_proj"],
            rank_pattern={"k_proj": 3},
            alpha_pattern={r"1\.mlp\..*": 20},
        ),
    ),
}


def tensors(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor.double() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}


def adapted(base: Path, adapter: Path) -> Any:
    """As users load one; it must hold every tensor that PEFT expects, and no other."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(missing adapter keys|Unexpected keyword|fan_in_fan_out|tying)")
        model = peft.PeftModel.from_pretrained(load(base, torch.float32), adapter)
    expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    assert tensors(adapter).keys() == expected, tensors(adapter).keys() ^ expected
    return model.double().eval()


class Reference:
    """PEFT's run: CASE/start is the adapter that it began with, and CASE/end the one that it left."""

    def __init__(self, name: str, seed: int, folder: Path) -> None:
        family, fields = CASES[name]
        self.folder, self.base, self.case = folder, folder / "model", make_case(family, seed, True, folder)
        clear_of_kinks(partial(self.train, fields), seed)

    def train(self, fields: dict[str, Any], seed: int) -> None:
        torch.manual_seed(seed)
        # B starts at random too, so that the first step already depends on all of the adapter.
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=5, lora_alpha=3, init_lora_weights=False, **fields)
        model = peft.get_peft_model(load(self.base, torch.float32), config)
        model.save_pretrained(self.folder / "start")
        model, self.rows = model.double().eval(), self.case["input_ids"]
        self.flags = self.case["flags"] | dict(max_grad_norm=round(0.85 * gradients(model, self.rows)[2], 4))
        self.log = train(model, self.rows, self.flags)
        model.save_pretrained(self.folder / "end")

    def inputs(self, ranks: int) -> dict[str, Any]:
        (self.folder / "test.jsonl").write_bytes((self.folder / "train.jsonl").read_bytes())
        inputs = dict(model_name_or_path=self.base, dataset_name=self.folder, eval_strategy="steps", eval_steps=8)
        return dict(self.flags | self.case["batch_flags"][ranks] | inputs, num_processes=ranks)

    def errors(self, output: Path) -> dict[str, float]:
        steps = list(zip(logged_steps(output), self.log, strict=True))
        errors = {key: max(relative(got[key], want[key]) for got, want in steps) for key in ("loss", "grad_norm")}
        start, end, got = map(tensors, (self.folder / "start", self.folder / "end", output))
        norms = [((got[name] - end[name]).norm().item(), (end[name] - start[name]).norm().item()) for name in end]
        errors["update, one tensor"] = max(error / update for error, update in norms)
        errors["update, all tensors"] = math.hypot(*(n[0] for n in norms)) / math.hypot(*(n[1] for n in norms))
        return errors


@torch.no_grad()
def check_output(reference: Reference, output: Path, name: str, tally: Tally) -> None:
    model = adapted(reference.base, output)
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    ours = [entry["eval_loss"] for entry in history if "eval_loss" in entry][-1]
    error = abs(ours - mean_loss(model, reference.rows).item())
    tally.expect(error <= 1e-5, f"{name}: PEFT finds our eval_loss within {error:.1e}")

    run([BINARY, "merge", str(output), "--output_dir", str(output / "merged")])
    merged, ids = load(output / "merged"), torch.tensor([max(reference.rows, key=len)])
    error = (merged(input_ids=ids).logits - model(input_ids=ids).logits).abs().max().item()
    tally.expect(error <= 1e-5, f"{name}: merged and unmerged logits agree within {error:.1e}")
    is_tied = merged.lm_head.weight is merged.get_input_embeddings().weight
    tally.expect(is_tied == load(reference.base).config.tie_word_embeddings, f"{name}: the tie stays", quiet=True)


def check_training(reference: Reference, name: str, tally: Tally) -> None:
    for ranks, strategy, bf16 in [(1, "FULL_SHARD", False), (3, "FULL_SHARD", False), (2, "NO_SHARD", True)]:
        output = reference.folder / f"out-{ranks}"
        flags = reference.inputs(ranks) | dict(fsdp_sharding_strategy=strategy, bf16=bf16)
        sft(adapter_name_or_path=reference.folder / "start", output_dir=output, **flags)
        errors = reference.errors(output)
        holds = all(error <= BOUNDS[kind][bf16] for kind, error in errors.items())
        figures = "; ".join(f"{kind} {error:.1e}" for kind, error in errors.items())
        tally.expect(holds, f"{name}, {ranks} rank(s), {'bf16' if bf16 else 'fp32'}: {figures}")
    check_output(reference, reference.folder / "out-3", name, tally)


def check_new_adapter(reference: Reference, name: str, tally: Tally) -> None:
    """The flags choose the modules that PEFT's fields do. Dropout is on, and must be off in evaluation."""
    fields, output = CASES[name][1], reference.folder / "new"
    command = sft_command(use_peft=True, lora_r=5, lora_dropout=0.2, output_dir=output, **reference.inputs(2))
    for field in fields.keys() & {"target_modules", "modules_to_save"}:
        command += [f"--lora_{field}", *([fields[field]] if isinstance(fields[field], str) else fields[field])]
    run(command + ["--use_rslora"] * ("use_rslora" in fields))
    shapes = [{key: value.shape for key, value in tensors(at).items()} for at in (output, reference.folder / "start")]
    tally.expect(shapes[0] == shapes[1], f"{name}: a new adapter has PEFT's {len(shapes[1])} tensors")
    check_output(reference, output, f"{name}, new", tally)


def main() -> None:
    hf.logging.disable_progress_bar()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    seed, tally = fresh_seed(), Tally()
    for name in sys.argv[1:] or CASES:
        with scratch() as folder, tally.attempt(name):
            reference = Reference(name, seed + list(CASES).index(name), folder)
            check_training(reference, name, tally)
            if name not in ("last-block", "patterns"):  # these have fields that no flag sets
                check_new_adapter(reference, name, tally)
    tally.exit()


if __name__ == "__main__":
    main()
