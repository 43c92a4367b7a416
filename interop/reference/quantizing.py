"""Loads a model as transformers does under bitsandbytes, and gives the values that its weights then have."""

from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch
import transformers as hf
from transformers.pytorch_utils import Conv1D

from reference.loading import from_pretrained

SCHEMES = ["nf4", "nf4-nested", "fp4", "fp4-nested", "int8"]
# bitsandbytes would compile its decoder anew for each odd shape.
torch.compiler.set_stance("force_eager")


def scheme_flags(scheme: str) -> dict[str, object]:
    if scheme == "int8":
        return dict(load_in_8bit=True)
    return dict(load_in_4bit=True, bnb_4bit_quant_type=scheme[:3], use_bnb_nested_quant=scheme.endswith("nested"))


def load_quantized(folder: Path, scheme: str, **options: Any) -> Any:
    """`options` go to BitsAndBytesConfig. The experts stay as they are, as transformers leaves them."""
    four_bit = dict(load_in_4bit=True, bnb_4bit_quant_type=scheme[:3], bnb_4bit_use_double_quant="nested" in scheme)
    config = hf.BitsAndBytesConfig(**(dict(load_in_8bit=True) if scheme == "int8" else four_bit), **options)
    model = from_pretrained(folder, torch.float32, quantization_config=config, device_map="cpu")
    for module in model.modules():
        # On such a CPU, evaluation would otherwise round everything to bf16.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def round_trip(matrix: torch.Tensor, scheme: str) -> torch.Tensor:
    """Quantises an [out, in] matrix, and decodes it."""
    if scheme == "int8":
        codes, absmax, _ = bnb.functional.int8_vectorwise_quant(matrix.half().contiguous())
        return int8_values(codes, absmax)
    options = dict(quant_type=scheme[:3], compress_statistics="nested" in scheme)
    return torch.as_tensor(
        bnb.functional.dequantize_4bit(*bnb.functional.quantize_4bit(matrix.contiguous(), **options))
    )


def int8_values(codes: torch.Tensor, absmax: torch.Tensor) -> torch.Tensor:
    return codes.float() * (absmax / 127)[:, None]


@torch.no_grad()
def quantize_experts(model: Any, scheme: str) -> None:
    """Gives each expert's matrices the values that bitsandbytes would leave of a linear layer's."""
    for module in model.modules():
        if type(module).__name__.endswith("Experts"):
            for matrix in [*module.gate_up_proj, *module.down_proj]:
                oriented = matrix.T if module.is_transposed else matrix
                oriented.copy_(round_trip(oriented, scheme))


def decoded_weights(model: Any) -> dict[str, torch.Tensor]:
    """Returns the values of a quantised model's parameters, in the shapes of the unquantised one's."""
    weights = {}
    for name, p in model.named_parameters():
        module, values = model.get_submodule(name.rpartition(".")[0]), p.detach()
        if isinstance(p, bnb.nn.Params4bit):
            values = bnb.functional.dequantize_4bit(p.data, p.quant_state)
        elif isinstance(p, bnb.nn.Int8Params):
            values = int8_values(p.data, module.state.SCB if p.SCB is None else p.SCB)
        is_conv1d = name.endswith("weight") and getattr(module, "source_cls", None) is Conv1D
        weights[name] = values.T if is_conv1d else values
    return weights
