"""With weight decay on, three ranks follow one-process TRL in fp32, and transformers loads the export whole.

    python -m checks.trl_curve [FAMILY...]

For a wrapper, TRL gets the tokenizer in place of the processor, which needs torchvision and adds nothing to text.
"""

import math
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers as hf

from reference.check_case import BOUNDS, Case, check_carried, load, logged_steps, relative
from reference.families import FAMILIES
from reference.make_case import make_case
from reference.redrawing import redraw_until_clear
from support.harness import Tally, named_parts, read_texts, run_seed, sample, scratch, sft
from support.trl_run import train_with_trl

# This bounds the difference of the losses themselves, which lie near 5, and not its share of them.
LOSS_BOUND = 1e-4


def worst_update(case: Case, ours: Any, theirs: Any) -> tuple[float, str]:
    """Returns the largest error of one tensor's update, in which a tensor that decays wrongly shows."""
    errors = []
    for name, start in case.start.items():
        got, want = (model.get_parameter(name).detach() - start.detach() for model in (ours, theirs))
        left_out = slice(*case.expected["zero_gradient"].get(name, [0, 0]))
        got[left_out] = want[left_out] = 0
        if got.any() or want.any():
            error = float((got - want).norm() / want.norm())
            errors.append((error if math.isfinite(error) else math.inf, name))
    return max(errors)


def check(family: str, folder: Path, tally: Tally) -> None:
    case, output = Case(folder), folder / "out"
    sft(num_processes=3, output_dir=output, save_strategy="no", **case.flags(3))
    exported = load(output)
    check_carried(folder, output)

    texts = read_texts(folder / "train.jsonl")
    model, tokenizer = load(folder / "model", torch.float32), hf.AutoTokenizer.from_pretrained(folder / "model")
    # GPT-2's class names no loss, and the Trainer would then count each row's first token as a target.
    model.loss_type = model.loss_type or "ForCausalLM"
    # TRL takes a step as one batch, since for some models it would weigh accumulated batches alike, and not their
    # tokens. Under longrope it takes a row at a time, or else the longest row would choose the factors of all.
    rope = getattr(model.config, "rope_parameters", None) or {}
    batch = 1 if rope.get("rope_type") == "longrope" else len(texts)
    shape = dict(per_device_train_batch_size=batch, gradient_accumulation_steps=len(texts) // batch)
    flags = case.expected["flags"] | shape
    pairs = list(zip(logged_steps(output), train_with_trl(model, tokenizer, texts, flags), strict=True))
    loss = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in pairs)
    norm = max(relative(ours["grad_norm"], theirs["grad_norm"]) for ours, theirs in pairs)
    # TRL leaves the key out where the coefficient is zero, and logs 0 for a Granite without experts.
    balanced = [(ours, theirs) for ours, theirs in pairs if theirs.get("aux_loss")]
    aux_loss = max((abs(ours["aux_loss"] - theirs["aux_loss"]) for ours, theirs in balanced), default=0)
    update, where = worst_update(case, exported, model)
    holds = max(loss, aux_loss) <= LOSS_BOUND and norm <= BOUNDS["grad_norm"][0]
    losses = f"loss {loss:.1e}" + (f"; aux_loss {aux_loss:.1e}" if aux_loss else "")
    claim = f"{family:16} {losses}; grad_norm {norm:.1e}; update {update:.1e} in {where}"
    tally.expect(holds and update <= BOUNDS["update, one tensor"][0], claim)


def main() -> None:
    hf.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    seed = run_seed()
    tally = Tally()
    for family in named_parts(FAMILIES, sample(FAMILIES, 3, "families against TRL")):
        with scratch() as folder, tally.attempt(family):
            redraw_until_clear(partial(make_case, family, odd=True, out=folder), seed + list(FAMILIES).index(family))
            check(family, folder, tally)
    tally.exit()


if __name__ == "__main__":
    main()
