"""How far the auxiliary loss's gradient strays if it is not given the whole step's counts of choices.

    python -m bench.aux_loss MODEL DATA

A step is four micro-batches of two rows. The errors are those of the routers' weights, relative to the exact gradient.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from reference.loading import is_router

MICRO_BATCHES, ROWS, LENGTH = 4, 2, 512


@torch.no_grad()
def route(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the routers' inputs and probabilities, both [layers, tokens, ...], and each expert's count of choices."""
    seen: list[tuple[torch.Tensor, ...]] = []
    routers = filter(is_router, model.modules())
    hooks = [router.register_forward_hook(lambda _, x, out: seen.append((x[0], out[0], out[2]))) for router in routers]
    model.model(ids)
    for hook in hooks:
        hook.remove()
    inputs, logits, choices = map(torch.stack, zip(*seen, strict=True))
    return inputs, logits.softmax(-1), choices.flatten().bincount(minlength=logits.shape[-1]).float()


def gradient(inputs: torch.Tensor, probabilities: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Returns the gradient of Σ share of choices · probability, through the softmax."""
    shares = counts / counts.sum()
    return (probabilities * (shares - (probabilities @ shares)[..., None])).mT @ inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    args = parser.parse_args()
    texts = [json.loads(line)["text"] for line in args.data.read_text().splitlines()[: MICRO_BATCHES * ROWS]]
    ids = hf.AutoTokenizer.from_pretrained(args.model)(texts, truncation=True, max_length=LENGTH).input_ids
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    routed = [route(model, rows) for rows in torch.tensor(ids).split(ROWS)]
    own = torch.stack([counts for *_, counts in routed])

    def total(counts: torch.Tensor) -> torch.Tensor:
        return torch.stack([gradient(x, p, given) for (x, p, _), given in zip(routed, counts, strict=True)]).sum(0)

    exact = total(own.sum(0).expand_as(own))
    for name, counts in (("each micro-batch's own counts", own), ("the counts so far", own.cumsum(0))):
        print(f"{name}: {(total(counts) - exact).norm() / exact.norm():.0%}")


if __name__ == "__main__":
    main()
