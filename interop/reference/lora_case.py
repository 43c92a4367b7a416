"""A parity case with an adapter: PEFT's own run of it, and how far an output is from that."""

import contextlib
import math
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load_file

from reference.check_case import load, logged_steps, relative
from reference.float64_loop import gradients, train, without_float32_casts
from reference.make_case import make_case
from reference.redrawing import redraw_until_clear
from reference.wrappers import TOWER
from support.harness import read_log

ALL: dict[str, Any] = dict(target_modules="all-linear")


def tensors(folder: Path) -> dict[str, torch.Tensor]:
    return {name: tensor.double() for name, tensor in load_file(folder / "adapter_model.safetensors").items()}


def load_base(base: Path, vocab_size: int | None) -> Any:
    model = load(base, torch.float32)
    if vocab_size:
        model.resize_token_embeddings(vocab_size)
    return model


def adapted(base: Any, adapter: Path, is_resized: bool = False) -> Any:
    """Loads an adapter as users do. It must hold every tensor that PEFT trains, and no tensor that PEFT lacks."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*(missing adapter keys|Unexpected keyword|fan_in_fan_out|tying)")
        if "lm_head.lora_A" in " ".join(tensors(adapter)) or is_resized:
            # PEFT says these of its own adapters too: of a head that is untied, and of GPT-2's one plain linear layer.
            warnings.filterwarnings("ignore", message=".*(a tied layer is part of|fan_in_fan_out is set to True)")
        model = peft.PeftModel.from_pretrained(base, adapter)
    stored, trained = tensors(adapter).keys(), trained_names(model)
    assert trained <= stored <= trained | model.state_dict().keys(), stored ^ trained
    return model.eval()


def trained_names(model: Any) -> set[str]:
    return set(peft.get_peft_model_state_dict(model, save_embedding_layers=False))


def with_random_adapter(base: Any, folder: Path, **fields: Any) -> Any:
    """Adds an adapter with these fields of LoraConfig, and saves it in `folder`."""
    # B starts at random too, so that the first step already depends on all of the adapter.
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=5, lora_alpha=3, init_lora_weights=False, **fields)
    model = peft.get_peft_model(base, config)
    # PEFT adapts a wrapper's towers too, where training on text leaves B at zero. shardtune leaves them out.
    for name, p in model.named_parameters():
        if TOWER.search(name) and "lora_B" in name:
            torch.nn.init.zeros_(p)
    model.save_pretrained(folder)
    return model


class Reference:
    """PEFT's run: CASE/start is the adapter that it began with, and CASE/end the one that it left."""

    def __init__(
        self,
        family: str,
        fields: dict[str, Any],
        seed: int,
        folder: Path,
        vocab_size: int | None = None,
        in_float64: bool = True,
    ) -> None:
        self.folder = folder
        self.base = folder / "model"
        self.case = make_case(family, seed, True, folder)
        self.vocab_size = vocab_size
        self.in_float64 = in_float64
        redraw_until_clear(partial(self.train, fields), seed)

    def load_base(self) -> Any:
        return load_base(self.base, self.vocab_size)

    def train(self, fields: dict[str, Any], seed: int) -> None:
        torch.manual_seed(seed)
        model = with_random_adapter(self.load_base(), self.folder / "start", **fields)
        self.trained = {name for name in trained_names(model) if not TOWER.search(name)}
        model = (model.double() if self.in_float64 else model).eval()
        self.rows = self.case["input_ids"]
        with without_float32_casts() if self.in_float64 else contextlib.nullcontext():
            self.flags = self.case["flags"] | dict(max_grad_norm=round(0.85 * gradients(model, self.rows)[2], 4))
            self.log = train(model, self.rows, self.flags)
        model.save_pretrained(self.folder / "end")

    def inputs(self, ranks: int) -> dict[str, Any]:
        rows = self.folder / "train.jsonl"
        inputs = dict(model_name_or_path=self.base, dataset_name=rows, eval_dataset_name=rows, eval_steps=8)
        return dict(self.flags | self.case["batch_flags"][ranks] | inputs, num_processes=ranks)

    def errors(self, output: Path) -> dict[str, float]:
        steps = list(zip(logged_steps(output), self.log, strict=True))
        errors = {key: max(relative(got[key], want[key]) for got, want in steps) for key in ("loss", "grad_norm")}
        start, end, got = map(tensors, (self.folder / "start", self.folder / "end", output))
        norms = [((got[key] - end[key]).norm().item(), (end[key] - start[key]).norm().item()) for key in self.trained]
        errors["update, one tensor"] = max(error / update for error, update in norms)
        errors["update, all tensors"] = math.hypot(*(n[0] for n in norms)) / math.hypot(*(n[1] for n in norms))
        return errors


def last_eval_loss(output: Path) -> float:
    return float([entry["eval_loss"] for entry in read_log(output) if "eval_loss" in entry][-1])
