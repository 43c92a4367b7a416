"""Builds and loads transformers' model of a family: a causal language model, or the multimodal wrapper around one."""

from pathlib import Path
from typing import Any

import torch
import transformers as hf


def is_wrapper(config: Any) -> bool:
    return config.get_text_config() is not config


def is_router(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("Router")


def auto_class(config: Any) -> Any:
    """For some wrappers AutoModelForCausalLM drops the towers, whereas TRL trains and saves the whole model."""
    return hf.AutoModelForImageTextToText if is_wrapper(config) else hf.AutoModelForCausalLM


def from_pretrained(folder: Path, dtype: torch.dtype, **options: Any) -> Any:
    config = hf.AutoConfig.from_pretrained(folder)
    # PyTorch's grouped GEMM takes neither float64 nor odd sizes.
    options["experts_implementation"] = "eager"
    # SDPA cannot cap scores.
    if getattr(config, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"
    return auto_class(config).from_pretrained(folder, dtype=dtype, **options)
