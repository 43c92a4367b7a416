"""Experts go back out in the layout that they came in, and quantised weights are decoded to transformers' own bits.

python -m checks.experts
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from checks import model_files
from reference.check_case import load
from reference.families import FAMILIES
from reference.loading import from_pretrained
from reference.make_case import make_tokenizer, write_model
from support.harness import BINARY, Tally, run, run_seed, scratch, write_texts

Tensors = dict[str, torch.Tensor]
WEIGHTS = "model.safetensors"
TEXTS = ["the river carries seven green stones", "a shard of the weight"]
FP8_BLOCK = (8, 16)
BY_EXPERT = re.compile(r"experts\.\d+\.")


def write_source(name: str, folder: Path, **changes: Any) -> None:
    family = FAMILIES[name]
    fields = family.config_file(False, "", dict(vocab_size=352, bos_token_id=0, eos_token_id=0)) | changes
    write_model(family, fields, False, run_seed(), torch.bfloat16, folder)
    make_tokenizer(TEXTS, 300, **family.tokenizer).save_pretrained(folder)


def pass_through(source: Path, out: Path, dtype: str, **flags: object) -> None:
    """Three ranks cut the experts and the blocks of scales at odd places. Their update of zero may turn -0 into 0."""
    model_files.pass_through(source, write_texts(source.parent / "train.jsonl", TEXTS), out, dtype, **flags)


def merge_through(source: Path, out: Path, dtype: str) -> None:
    """Merging computes nothing on a weight that has no adapter."""
    pass_through(source, out / "adapter", dtype, use_peft=True, lora_target_modules="v_proj")
    run([BINARY, "merge", str(out / "adapter"), "--output_dir", str(out / "merged"), "--dtype", dtype])


def equal(got: Tensors, want: Tensors, signed_zeros: bool = False) -> bool:
    def same(a: torch.Tensor, b: torch.Tensor) -> bool:
        return a.dtype == b.dtype and a.equal(b) and (not signed_zeros or a.signbit().equal(b.signbit()))

    return got.keys() == want.keys() and all(same(got[name], want[name]) for name in want)


def expert_by_expert(tensors: Tensors) -> Tensors:
    split = {}
    for name, tensor in tensors.items():
        module, _, projection = name.rpartition(".")
        if not module.endswith("experts"):
            split[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if projection == "gate_up_proj" else [projection]
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                split[f"{module}.{expert}.{part}.weight"] = rows.clone()
    return split


def check_layout(family: str, by_expert: bool, folder: Path, tally: Tally) -> None:
    source, out = folder / "source", folder / "out"
    write_source(family, source)
    fused = {name: tensor.clone() for name, tensor in load(source, torch.bfloat16).state_dict().items()}
    stored = expert_by_expert(fused) if by_expert else fused
    save_file(stored, source / WEIGHTS, metadata={"format": "pt"})
    pass_through(source, out, "auto")
    holds = equal(load_file(out / WEIGHTS), stored) and equal(load(out, torch.bfloat16).state_dict(), fused)
    tally.expect(holds, f"{family}, {'expert by expert' if by_expert else 'fused'}: the export is the source")


def check_old_adapter(folder: Path, tally: Tally) -> None:
    """Under transformers 4, each projection of each expert was a module with an adapter of its own."""
    source, adapter, rank = folder / "source", folder / "adapter", 3
    write_source("qwen3_moe", source)
    targets, factors = ["q_proj", "gate_proj", "up_proj", "down_proj"], {}
    for name, weight in load_file(source / WEIGHTS).items():
        module = "base_model.model." + name.removesuffix(".weight")
        if module.endswith(tuple(targets)):
            factors[f"{module}.lora_A.weight"] = torch.randn(rank, weight.shape[1])
            factors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], rank)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, base_model_name_or_path=str(source))
    config.save_pretrained(adapter)
    save_file(factors, adapter / "adapter_model.safetensors")
    # Three ranks load it and save it in today's form.
    pass_through(source, folder / "again", "float32", adapter_name_or_path=adapter)
    for stored in (adapter, folder / "again"):
        run([BINARY, "merge", str(stored), "--output_dir", str(stored / "merged"), "--dtype", "float32"])
        merged, errors = load_file(stored / "merged" / WEIGHTS), []
        for name, weight in load_file(source / WEIGHTS).items():
            a, b = (factors.get("base_model.model." + name.replace("weight", f"lora_{x}.weight")) for x in "AB")
            update = 0 if a is None or b is None else 2 * b @ a
            errors.append((merged[name] - (weight.float() + update)).abs().max())
        # Python's own max would pass over a NaN.
        error = torch.stack(errors).max().item()
        tally.expect(error <= 1e-5, f"an adapter stored expert by expert merges within {error:.1e}, from {stored.name}")


def fp8(name: str, tensor: torch.Tensor) -> Tensors:
    """Every code but the two of NaN occurs, and the scales are no powers of two. The values' layer stays as it is."""
    if not name.endswith("proj.weight") or "v_proj" in name:
        return {name: tensor}
    codes = torch.randint(127, tensor.shape) + 128 * torch.randint(2, tensor.shape)
    scales = 1e-3 * torch.rand([size // block for size, block in zip(tensor.shape, FP8_BLOCK, strict=True)])
    return {name: codes.to(torch.uint8).view(torch.float8_e4m3fn), f"{name}_scale_inv": scales}


def mxfp4(name: str, tensor: torch.Tensor) -> Tensors:
    if tensor.ndim != 3:
        return {name: tensor}
    experts, inputs, outputs = tensor.shape
    scales = torch.randint(100, 125, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return {f"{name}_blocks": torch.randint(256, (*scales.shape, 16), dtype=torch.uint8), f"{name}_scales": scales}


def check_quantised(
    family: str, quantise: Callable[[str, torch.Tensor], Tensors], folder: Path, tally: Tally, **sizes: int
) -> None:
    source, method = folder / "source", quantise.__name__
    write_source(family, source, **sizes)
    stored = {k: v.clone() for item in load_file(source / WEIGHTS).items() for k, v in quantise(*item).items()}
    save_file(stored, source / WEIGHTS, metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = dict(quant_method=method)
    if quantise is fp8:
        config["quantization_config"] |= dict(weight_block_size=FP8_BLOCK, activation_scheme="dynamic")
    (source / "config.json").write_text(json.dumps(config))

    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
        out = folder / name
        merge_through(source, out, name)
        pass_through(source, out / "trained", name)
        decoding = (hf.FineGrainedFP8Config if quantise is fp8 else hf.Mxfp4Config)(dequantize=True)
        theirs = from_pretrained(source, dtype, quantization_config=decoding).to(dtype).state_dict()
        for export in (out / "merged", out / "trained"):
            what = f"{family} in {method}, {export.name} as {name}"
            holds = equal(load(export, dtype).state_dict(), theirs, signed_zeros=export.name == "merged")
            tally.expect(holds, f"{what}: all {len(theirs)} tensors are transformers'")
            is_plain = "quantization_config" not in json.loads((export / "config.json").read_text())
            layouts = {any(map(BY_EXPERT.search, names)) for names in (stored, load_file(export / WEIGHTS))}
            tally.expect(is_plain and len(layouts) == 1, f"{what}: unquantised, in the source's layout", quiet=True)


def main() -> None:
    hf.logging.disable_progress_bar()
    torch.manual_seed(run_seed())
    tally = Tally()
    for family in ("qwen3_moe", "qwen3_5_moe"):
        for by_expert in (False, True):
            with scratch() as folder, tally.attempt(family):
                check_layout(family, by_expert, folder, tally)
    with scratch() as folder, tally.attempt("an adapter from transformers 4"):
        check_old_adapter(folder, tally)
    for family in ("qwen3", "qwen3_moe"):
        with scratch() as folder, tally.attempt(f"{family} in FP8"):
            check_quantised(family, fp8, folder, tally)
    with scratch() as folder, tally.attempt("gpt_oss in MXFP4"):
        check_quantised("gpt_oss", mxfp4, folder, tally, hidden_size=64, intermediate_size=96)
    tally.exit()


if __name__ == "__main__":
    main()
