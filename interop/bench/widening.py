"""Gives PyTorch usable bf16 products on a CPU with no bf16 instructions.

Its own fallback there is 4 to 250 times slower than fp32, and a lead over that would mean nothing. Here the tensors
stay bf16, and each product widens its operands to fp32 as it goes, which is what shardtune does on such a CPU.
"""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch

# Widening a block at a time keeps a large head from adding gigabytes to the peak.
BLOCK = 8192
LIBRARY = torch.library.Library("aten", "IMPL")


def blocked_mm(a: torch.Tensor, b: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
    # An empty expert's gradient has a depth of zero, which is one block too.
    sizes = [max(size, 1) for size in (*a.shape, b.shape[1])]
    rows, depth, columns = ([slice(at, at + BLOCK) for at in range(0, size, BLOCK)] for size in sizes)
    out = a.new_empty(a.shape[0], b.shape[1]) if out is None else out
    for i, j in itertools.product(rows, columns):
        total = a[i, depth[0]].float() @ b[depth[0], j].float()
        for k in depth[1:]:
            total += a[i, k].float() @ b[k, j].float()
        out[i, j] = total
    return out


def whole(name: str) -> Callable[..., Any]:
    """Returns the operation `name` on widened operands."""

    def widen(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16 else value

    def run(*args: Any, out: torch.Tensor | None = None, **kwargs: Any) -> Any:
        result = getattr(torch.ops.aten, name)(*map(widen, args), **{key: widen(kwargs[key]) for key in kwargs})
        if isinstance(result, torch.Tensor):
            return result.bfloat16() if out is None else out.copy_(result)
        if name.endswith("backward"):
            return tuple(None if grad is None else grad.bfloat16() for grad in result)
        # Attention's log-sum-exp is fp32 in any case.
        return result[0].bfloat16(), result[1]

    return run


def replace_for_bf16(operation: str, replacement: Callable[..., Any]) -> None:
    stock = torch.library.get_kernel(f"aten::{operation}", "CPU")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if args[0].dtype == torch.bfloat16:
            return replacement(*args, **kwargs)
        return stock.call_boxed(keys, *args, **kwargs)

    with warnings.catch_warnings(action="ignore"):
        LIBRARY.impl(operation, kernel, "CPU", with_keyset=True)


def widen_bf16_products() -> None:
    """Compiled code calls the `out` forms."""
    for operation in ("mm", "mm.out"):
        replace_for_bf16(operation, blocked_mm)
    attention = "_scaled_dot_product_flash_attention_for_cpu"
    products = ["addmm", "addmm.out", "bmm", "bmm.out", "convolution", "convolution_backward"]
    for operation in [*products, attention, f"{attention}_backward"]:
        replace_for_bf16(operation, whole(operation.removesuffix(".out")))
