"""Draws a case again where float32 rounding could send a trainer down the other side of a discontinuity."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from reference.loading import is_router

T = TypeVar("T")

# How near an activation may come to a kink. One that crosses it moves the gradient norm by about 1e-4.
KINK_MARGIN = 1e-6
# How near the last chosen logit of a token may come to the next, as a share of the logits' standard deviation.
TIE_MARGIN = 1e-5
# About one draw in two is clear.
MAX_DRAWS = 40


class TooNear(Exception):
    """A value is within rounding of a kink or a tie."""


def reject_kinks(module: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    if isinstance(module, torch.nn.ReLU) and inputs[0].requires_grad:
        distances = inputs[0]
    elif type(module).__name__ == "GptOssExperts":
        x, chosen = inputs[:2]
        gate_up = torch.einsum("th,tkho->tko", x, module.gate_up_proj[chosen]) + module.gate_up_proj_bias[chosen]
        distances = torch.cat([gate_up[..., ::2], gate_up[..., 1::2].abs()]) - module.limit
    else:
        return
    if distances.abs().min() < KINK_MARGIN:
        raise TooNear


def reject_ties(module: torch.nn.Module, _: Any, output: Any) -> None:
    if is_router(module):
        scores, _, chosen = output
        # Gemma's router returns probabilities.
        logits = scores.log() if type(module).__name__.startswith("Gemma") else scores
        best = logits.topk(chosen.shape[-1] + 1).values
        if (best[:, -2] - best[:, -1]).min() < TIE_MARGIN * logits.std(-1).mean():
            raise TooNear


def redraw_until_clear(make: Callable[[int], T], seed: int) -> T:
    """Calls `make` with `seed`, and with later ones until no model that it runs comes near a kink or a tie."""
    hooks = torch.nn.modules.module
    before, after = hooks.register_module_forward_pre_hook, hooks.register_module_forward_hook
    with before(torch.no_grad()(reject_kinks)), after(torch.no_grad()(reject_ties)):
        for draw in range(MAX_DRAWS):
            with contextlib.suppress(TooNear):
                return make(seed + 1000 * draw)
    raise TooNear(f"all of {MAX_DRAWS} draws come near a kink or a tie")
