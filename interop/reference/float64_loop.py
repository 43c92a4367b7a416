"""The reference trainer: a float64 loop over transformers' own model, with clipped AdamW written out."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers as hf
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from reference.loading import is_router


@contextlib.contextmanager
def without_float32_casts() -> Iterator[None]:
    """transformers casts to float32 for norms, RoPE angles, softmax and the delta rule, even in a float64 model.
    Inside this block, those casts are to float64."""
    with contextlib.ExitStack() as stack:
        # Integers that are divided take the default dtype.
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        stack.enter_context(mock.patch.multiple(torch, float32=torch.float64, float=torch.float64))
        stack.enter_context(mock.patch.object(torch.Tensor, "float", torch.Tensor.double))
        yield


def mean_loss(model: Any, rows: list[list[int]]) -> torch.Tensor:
    """Returns the next-token cross-entropy, averaged over all targets, plus the auxiliary loss of all rows together.
    Rows run singly, so nothing is padded."""
    config = model.config.get_text_config()
    # Granite's config has a coefficient even where it has no experts.
    has_experts = any(map(is_router, model.modules()))
    coefficient = getattr(config, "router_aux_loss_coef", 0) if has_experts else 0
    options = dict(output_router_logits=True) if coefficient else {}
    total = torch.zeros((), dtype=torch.float64)
    router_logits: list[torch.Tensor] = []
    for row in map(torch.tensor, rows):
        output = model(input_ids=row[None], use_cache=False, **options)
        total = total + torch.nn.functional.cross_entropy(output.logits[0, :-1], row[1:], reduction="sum")
        router_logits += output.router_logits if coefficient else []
    loss = total / sum(len(row) - 1 for row in rows)
    if coefficient:
        experts = router_logits[0].shape[-1]
        loss = loss + coefficient * load_balancing_loss_func(tuple(router_logits), experts, config.num_experts_per_tok)
    return loss


def greedy(model: Any, prompt: list[int], count: int) -> dict[str, Any]:
    """Returns the greedy completion of `prompt`, under the keys of `shardtune generate --json`."""
    ids = torch.tensor([prompt])
    text = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return dict(max_new_tokens=count, prompt_tokens=prompt, tokens=text[0, len(prompt) :].tolist())


def learning_rate(flags: dict[str, Any], done: int) -> float:
    """Returns the learning rate of the step that follows `done` finished steps. The first step has 0."""
    peak, warmup, total = float(flags["learning_rate"]), int(flags["warmup_steps"]), int(flags["max_steps"])
    if done < warmup:
        return peak * done / warmup
    return peak * (1 + math.cos(math.pi * (done - warmup) / (total - warmup))) / 2


def gradients(model: Any, rows: list[list[int]]) -> tuple[float, dict[str, torch.Tensor], float]:
    """Returns the loss, the gradients by name, and their norm. Text gives a tower no gradient, not even zero."""
    loss = mean_loss(model, rows)
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    found = torch.autograd.grad(loss, list(trainable.values()), allow_unused=True)
    grads = {name: g for name, g in zip(trainable, found, strict=True) if g is not None}
    return loss.item(), grads, math.sqrt(sum(g.square().sum().item() for g in grads.values()))


def decay_parameter_names(model: Any) -> set[str]:
    # The method reads nothing from its trainer.
    return set(hf.Trainer.get_decay_parameter_names(None, model))


def train(model: Any, rows: list[list[int]], flags: dict[str, Any]) -> list[dict[str, float]]:
    """Trains on all rows in every step. Returns the log, with one entry for each step."""
    params = dict(model.named_parameters())
    moments = {name: (torch.zeros_like(p), torch.zeros_like(p)) for name, p in params.items()}
    decaying = decay_parameter_names(model)
    b1, b2, log = flags["adam_beta1"], flags["adam_beta2"], []
    for step in range(1, flags["max_steps"] + 1):
        loss, grads, norm = gradients(model, rows)
        clip = min(1.0, flags["max_grad_norm"] / (norm + 1e-6))
        lr = learning_rate(flags, step - 1)
        with torch.no_grad():
            for name, g in grads.items():
                p, (m, v) = params[name], moments[name]
                m.lerp_(clip * g, 1 - b1)
                v.lerp_((clip * g) ** 2, 1 - b2)
                if name in decaying:
                    p *= 1 - lr * flags["weight_decay"]
                p -= lr * (m / (1 - b1**step)) / ((v / (1 - b2**step)).sqrt() + flags["adam_epsilon"])
        log.append(dict(step=step, loss=loss, grad_norm=norm, learning_rate=lr, num_tokens=step * sum(map(len, rows))))
    return log
