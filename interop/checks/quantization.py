"""Weights are quantised to bitsandbytes' own bits, its checkpoints load as they are, and QLoRA follows PEFT over it.

python -m checks.quantization [FAMILY...] [large]
"""

import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from checks.experts import TEXTS, write_source
from reference.check_case import BOUNDS, load
from reference.families import FAMILIES
from reference.float64_loop import mean_loss
from reference.lora_case import ALL, Reference, adapted, last_eval_loss
from reference.quantizing import SCHEMES, decoded_weights, load_quantized, quantize_experts, scheme_flags
from reference.wrappers import TOWER
from support.harness import BINARY, Tally, events, named_parts, run, run_seed, sample, scratch, sft, write_texts

EVAL_LOSS_BOUND = 2e-5
# Three ranks cut these matrices within their nested blocks, and the largest has every level of PyTorch's summation.
LARGE = dict(hidden_size=1000, num_attention_heads=10, num_key_value_heads=2, head_dim=30, intermediate_size=8555)


class QuantizedReference(Reference):
    """PEFT's run over bitsandbytes, which computes only in fp32."""

    def __init__(self, family: str, scheme: str, seed: int, folder: Path, use_dora: bool = False) -> None:
        self.scheme = scheme
        super().__init__(family, ALL | dict(use_dora=use_dora), seed, folder, in_float64=False)

    def load_base(self) -> Any:
        model = load_quantized(self.base, self.scheme)
        quantize_experts(model, self.scheme)
        return model

    def inputs(self, ranks: int) -> dict[str, Any]:
        return super().inputs(ranks) | scheme_flags(self.scheme)

    def expect_followed(self, output: Path, name: str, tally: Tally) -> None:
        """`output` is a run in fp32 from the same adapter."""
        errors = self.errors(output)
        holds = all(error <= BOUNDS[kind][False] for kind, error in errors.items())
        with torch.no_grad():
            found = mean_loss(adapted(self.load_base(), output), self.rows).item()
        errors["eval_loss in PEFT"] = abs(last_eval_loss(output) - found)
        figures = "; ".join(f"{kind} {error:.1e}" for kind, error in errors.items())
        tally.expect(holds and errors["eval_loss in PEFT"] <= EVAL_LOSS_BOUND, f"{name}: {figures}")


def check_training(reference: QuantizedReference, name: str, tally: Tally) -> None:
    for ranks in (1, 3):
        output = reference.folder / f"out-{ranks}"
        sft(adapter_name_or_path=reference.folder / "start", output_dir=output, **reference.inputs(ranks))
        reference.expect_followed(output, f"{name}, {ranks} rank(s)", tally)


def first_loss(model: Path, out: Path, **flags: object) -> float:
    """Returns the loss of one step on three ranks, which changes no weight."""
    data = write_texts(out.parent / "texts.jsonl", TEXTS)
    sft(num_processes=3, model_name_or_path=model, dataset_name=data, output_dir=out, use_peft=True, bf16=False,
        max_length=48, max_steps=1, learning_rate=0, save_strategy="no", **flags)  # fmt: skip
    return float(events(out, "step")[0]["loss"])


def differing(got: dict[str, torch.Tensor], want: dict[str, torch.Tensor]) -> list[str]:
    return [name for name in want if not TOWER.search(name) and not got[name].equal(want[name])]


def check_bits(source: Path, scheme: str, name: str, folder: Path, tally: Tally) -> None:
    """A decoded weight is its code's value times its scale, so equal bits mean that both of those are equal."""
    theirs = load_quantized(source, scheme)
    quantize_experts(theirs, scheme)
    loss = first_loss(source, folder / "idle", **scheme_flags(scheme))
    run([BINARY, "merge", str(folder / "idle"), "--dequantize", "--output_dir", str(folder / "decoded")])
    wanted = decoded_weights(theirs)
    wrong = differing(dict(load(folder / "decoded", torch.float32).named_parameters()), wanted)
    tally.expect(not wrong, f"{name}: {len(wanted)} tensors decode to bitsandbytes' bits, but for {wrong or 'none'}")
    is_same = loss == first_loss(folder / "decoded", folder / "dense")
    tally.expect(is_same, f"{name}: the ranks' own shards give the decoded model's loss, to the bit")


def check_ready_made(source: Path, scheme: str, name: str, folder: Path, tally: Tally) -> None:
    """The checkpoint has its codes in bf16 elements, as for FSDP, and leaves some layers dense."""
    options = dict(bnb_4bit_quant_storage="bfloat16", llm_int8_skip_modules=["lm_head", "o_proj"])
    theirs, stored = load_quantized(source, scheme, **options), folder / "ready-made"
    theirs.save_pretrained(stored)
    for path in source.glob("token*"):
        shutil.copy(path, stored)
    loss = first_loss(stored, folder / "ready-idle")
    run([BINARY, "merge", str(folder / "ready-idle"), "--output_dir", str(folder / "ready-decoded")])
    wrong = differing(dict(load(folder / "ready-decoded", torch.float32).named_parameters()), decoded_weights(theirs))
    wrong += ["the loss"] * (loss != first_loss(folder / "ready-decoded", folder / "ready-dense"))
    tally.expect(not wrong, f"{name}: a ready-made checkpoint is held as it is, but for {wrong or 'nothing'}")
    # transformers has left any experts dense, so the flag quantises those and nothing else.
    is_same = loss == first_loss(stored, folder / "ready-asked", **scheme_flags(scheme))
    has_experts = any(name.endswith("experts") for name, _ in theirs.named_modules())
    tally.expect(is_same != has_experts, f"{name}: the flag changes only a ready-made checkpoint's experts", quiet=True)


def check_weights(family: str, scheme: str, tally: Tally, **sizes: int) -> None:
    name = f"{family}{', large,' * bool(sizes)} in {scheme}"
    with scratch() as folder, tally.attempt(name):
        write_source(family, folder / "source", **sizes)
        check_bits(folder / "source", scheme, name, folder, tally)
        check_ready_made(folder / "source", scheme, name, folder, tally)


def main() -> None:
    hf.logging.disable_progress_bar()
    hf.logging.set_verbosity_error()
    # On more threads PyTorch sums a nested offset in another order.
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    seed, tally = run_seed(), Tally()
    names = named_parts([*FAMILIES, "large"], [*sample(FAMILIES, 2, "quantised families"), "large"])
    for index, family in enumerate(FAMILIES, start=seed):
        if family in names:
            check_weights(family, SCHEMES[index % len(SCHEMES)], tally)
            # bitsandbytes' int8 quantises activations too, so it is no reference for training.
            scheme, use_dora = SCHEMES[index % 4], index % 7 == 0 and "moe" not in family
            name = f"{family} over {scheme}{' with DoRA' * use_dora}"
            with scratch() as folder, tally.attempt(name):
                check_training(QuantizedReference(family, scheme, index, folder, use_dora), name, tally)
    if "large" in names:
        for scheme in sample(SCHEMES, 1, "schemes on large matrices"):
            check_weights("llama", scheme, tally, num_hidden_layers=1, **LARGE)
    tally.exit()


if __name__ == "__main__":
    main()
