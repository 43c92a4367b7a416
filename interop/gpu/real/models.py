"""Random models of real shapes, written once each. On the CPU they are shrunk."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from gpu.real.check import Check
from reference.families import FAMILIES
from reference.make_case import WORDS, make_tokenizer

QWEN: dict[str, Any] = dict(model_type="qwen2", vocab_size=151936, hidden_size=1536, intermediate_size=8960)
QWEN |= dict(num_hidden_layers=28, num_attention_heads=12, num_key_value_heads=2, tie_word_embeddings=True)
OPT: dict[str, Any] = dict(model_type="opt", vocab_size=50272, hidden_size=1024, word_embed_proj_dim=512, ffn_dim=4096)
OPT |= dict(num_hidden_layers=24, num_attention_heads=16, do_layer_norm_before=False)
SHALLOW = QWEN | dict(num_hidden_layers=2, vocab_size=32000, tie_word_embeddings=False)
QWEN3_5: dict[str, Any] = dict(model_type="qwen3_5_text", vocab_size=248320, hidden_size=1024, intermediate_size=3584)
QWEN3_5 |= dict(num_hidden_layers=24, num_attention_heads=8, num_key_value_heads=2, linear_num_value_heads=16)
QWEN3_5 |= dict(tie_word_embeddings=True)
GEMMA3: dict[str, Any] = dict(model_type="gemma3_text", vocab_size=262144, hidden_size=1152, intermediate_size=6912)
GEMMA3 |= dict(num_hidden_layers=26, num_attention_heads=4, num_key_value_heads=1, sliding_window=512)
# Its last two layers share the keys and values of the first two.
GEMMA4 = SHALLOW | dict(model_type="gemma4_text", num_hidden_layers=4, num_kv_shared_layers=2, num_attention_heads=8)
GEMMA4 |= dict(layer_types=["sliding_attention", "full_attention"] * 2, vocab_size_per_layer_input=32000)
# The reference takes one row at a time, and so has no auxiliary loss.
EXPERTS: dict[str, Any] = dict(num_local_experts=32, num_experts_per_tok=4, router_aux_loss_coef=0.0)
CONFIGS = {
    "Qwen3.5-0.8B": QWEN3_5,
    "Gemma-3-1B": GEMMA3,
    "Qwen2.5-1.5B": QWEN,
    "OPT-350m": OPT,
    # Four of its 48 layers fill one GPU.
    "Qwen3-30B-A3B": dict(
        model_type="qwen3_moe", vocab_size=151936, hidden_size=2048, num_hidden_layers=4, head_dim=128
    ),
    # Two of Qwen's blocks, and variants of those that take other kernels.
    "shallow": SHALLOW,
    "heads of 256": SHALLOW | dict(model_type="qwen3", head_dim=256, num_attention_heads=8),
    "heads of 512": SHALLOW | dict(model_type="qwen3", head_dim=512, num_attention_heads=8),
    "window": SHALLOW | dict(model_type="mistral", sliding_window=300, vocab_size=50257),
    "delta net": QWEN3_5 | dict(num_hidden_layers=4, vocab_size=32000, linear_num_value_heads=32),
    "short convolution": SHALLOW | dict(model_type="lfm2", layer_types=["conv", "full_attention"]),
    "soft caps": SHALLOW | dict(model_type="gemma2", sliding_window=300),
    "per-layer embeddings": GEMMA4,
    "experts": SHALLOW | EXPERTS | dict(model_type="qwen3_moe", moe_intermediate_size=384),
    "sinks": SHALLOW | EXPERTS | dict(model_type="gpt_oss", intermediate_size=384, head_dim=64),
}
SHRUNK = dict(num_hidden_layers=1, vocab_size=1021, hidden_size=192, intermediate_size=256, ffn_dim=256)


def config_of(check: Check, name: str) -> dict[str, Any]:
    fields = CONFIGS[name]
    if check.on_gpu:
        return fields
    shrunk = fields | {key: value for key, value in SHRUNK.items() if key in fields}
    if "layer_types" in fields:
        shrunk["num_hidden_layers"] = len(fields["layer_types"])
    return shrunk


def model_folder(check: Check, name: str) -> Path:
    folder = check.folder / name.replace(" ", "-")
    if folder.exists():
        return folder
    fields = config_of(check, name)
    torch.manual_seed(0)
    with torch.device(check.device):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**fields), dtype=torch.bfloat16)
    if fields["model_type"] == "gemma4_text":
        # Gemma 4 does not scale its scores. With norm weights of 1, PyTorch's own bf16 gradients are 90% off.
        for module, weight in model.named_parameters():
            if module.endswith("k_norm.weight"):
                weight.data *= len(weight) ** -0.5
    # The experts stay fused, under the names that their gradients have.
    model.save_pretrained(folder, save_original_format=False)
    texts = [" ".join(random.Random(0).choices(WORDS, k=4000))]
    make_tokenizer(texts, 512, **FAMILIES[fields["model_type"].removesuffix("_text")].tokenizer).save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    return folder


def ragged_lengths(count: int, longest: int, rng: random.Random) -> list[int]:
    """Returns lengths like a fine-tuning set's: most are a fraction of the longest, and a few reach it."""
    return [max(2, min(longest, round(longest * rng.lognormvariate(-1.8, 0.9)))) for _ in range(count)]
