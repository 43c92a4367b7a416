"""Real checkpoints from the Hub: SmolLM2 and Granite follow TRL's loss curve, and GPT-2 and Pythia start at
transformers' loss. SmolLM2 follows TRL's DPO too, whose first loss is ln 2 however the rows are batched.

    python -m checks.real_models [SmolLM2] [Granite] [GPT-2] [Pythia] [DPO] [DPO-LoRA] [ln-2]

A quick run leaves out Granite, and one of the two runs of DPO.
"""

import json
import math
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from datasets import disable_progress_bars
from huggingface_hub import snapshot_download

from reference.check_case import load, logged_steps, relative
from reference.float64_loop import mean_loss
from reference.lora_case import ALL, with_random_adapter
from reference.make_case import encode
from reference.preference_case import LN_2_BOUNDS, largest_difference
from support.harness import (
    QUICK,
    Tally,
    read_log,
    run_parts,
    run_seed,
    sample,
    scratch,
    sft,
    train,
    write_rows,
    write_texts,
)
from support.pairs import Format, Pair, Row, messages, strings
from support.synthetic import make_prose
from support.trl_run import train_with_trl, trl_log

FOLLOWING_TRL = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Granite": "ibm-granite/granite-4.0-350m",
}
PYTHIA = "EleutherAI/pythia-70m"
CURVE_BOUNDS = {"loss": 2e-4, "entropy": 2e-4, "grad_norm": 2e-3, "learning_rate": 1e-6, "num_tokens": 0, "epoch": 1e-9}
GPT2 = "openai-community/gpt2"
# Two spaces before a digit are where transformers' GPT2Tokenizer departs from SmolLM2's tokenizer.json.
AWKWARD = ["Sum:  12 +  30 = 42", "naïve café 数据 🙂\n\n\tend"]
DPO_BOUND = 1e-3
# Each of these takes six pairs a step.
BATCHINGS: list[dict[str, object]] = [
    dict(num_processes=1, per_device_train_batch_size=6),
    dict(num_processes=3, per_device_train_batch_size=2),
    dict(num_processes=2, per_device_train_batch_size=1, gradient_accumulation_steps=3),
    dict(num_processes=2, per_device_train_batch_size=3, micro_batch_tokens=64, activation_checkpointing=True),
]


def make_texts(seed: int) -> list[str]:
    """Returns 14 rows, or 6 in a quick run, so that an epoch in steps of four ends on a short step."""
    rng = random.Random(seed)
    prose = make_prose([rng.randint(3, 20) for _ in range(12)], rng)
    return sample(prose, 4, "rows of prose") + AWKWARD


def check_curve(name: str, texts: list[str], seed: int, folder: Path, tally: Tally) -> None:
    repository = FOLLOWING_TRL[name]
    flags = dict(num_train_epochs=2, learning_rate=5e-5, seed=seed, bf16=False, logging_steps=1, save_strategy="no")
    out, data = folder / name, write_texts(folder / "train.jsonl", texts)
    sft(num_processes=2, model_name_or_path=repository, dataset_name=data, output_dir=out,
        per_device_train_batch_size=2, **flags)  # fmt: skip
    # These load offline, so that transformers has to read the cache as shardtune's download left it.
    model = hf.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32, local_files_only=True)
    source = hf.PreTrainedTokenizerFast.from_pretrained(repository, local_files_only=True)
    curve = train_with_trl(model, source, texts, flags | dict(per_device_train_batch_size=4))
    pairs = list(zip(logged_steps(out), curve, strict=True))
    tally.expect(len(pairs) == 2 * math.ceil(len(texts) / 4), f"{name}: two epochs take {len(pairs)} steps")
    for key, bound in CURVE_BOUNDS.items():
        error = max(relative(ours[key], theirs[key]) for ours, theirs in pairs)
        tally.expect(error <= bound, f"{name}: {key} is within {error:.1e} of TRL's (bound {bound:.0e})")

    load(out, torch.float32)
    exported, chat = hf.AutoTokenizer.from_pretrained(out), [{"role": "user", "content": AWKWARD[0]}]
    tally.expect(exported(texts).input_ids == source(texts).input_ids, f"{name}: the export splits text as trained")
    rendered = [tokenizer.apply_chat_template(chat, tokenize=False) for tokenizer in (exported, source)]
    tally.expect(rendered[0] == rendered[1], f"{name}: the export keeps the chat template")


def check_first_loss(name: str, model: str | Path, bound: float, texts: list[str], folder: Path, tally: Tally) -> None:
    out = folder / f"{name}-out"
    sft(num_processes=2, model_name_or_path=model, dataset_name=write_texts(folder / "train.jsonl", texts),
        output_dir=out, per_device_train_batch_size=len(texts) // 2, max_length=48, max_steps=1, bf16=False,
        logging_steps=1, save_strategy="no")  # fmt: skip

    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    reference = hf.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float64).eval()
    with torch.no_grad():
        want = mean_loss(reference, [encode(tokenizer, text, 48) for text in texts]).item()
    error = relative(logged_steps(out)[0]["loss"], want)
    tally.expect(error <= bound, f"{name}: the first loss is within {error:.1e} of transformers' (bound {bound:.0e})")
    load(out, torch.float32)


def check_gpt2(texts: list[str], folder: Path, tally: Tally) -> None:
    names = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    snapshot, model = Path(snapshot_download(GPT2, allow_patterns=names)), folder / "gpt2"
    model.mkdir()
    for name in names[1:]:
        (model / name).symlink_to(snapshot / name)
    config = json.loads((snapshot / "config.json").read_text()) | dict(embd_pdrop=0, attn_pdrop=0, resid_pdrop=0)
    (model / "config.json").write_text(json.dumps(config))
    check_first_loss("GPT-2", model, 1e-5, texts, folder, tally)


def check_pythia(texts: list[str], folder: Path, tally: Tally) -> None:
    """Pythia magnifies rounding, so that no fp32 curve can be followed: TRL's own first gradient norm may be 2e-4 from
    float64's, and its fourth loss 4e-3."""
    check_first_loss("Pythia", PYTHIA, CURVE_BOUNDS["loss"], texts, folder, tally)


def make_preferences(form: Format) -> list[Row]:
    """Returns six pairs of short and ragged prose."""
    rng = random.Random(run_seed())
    prompts, chosen, rejected = (make_prose([rng.randint(2, 12) for _ in range(6)], rng) for _ in range(3))
    return [form(Pair(*texts)) for texts in zip(prompts, chosen, rejected, strict=True)]


def check_dpo(folder: Path, tally: Tally, with_adapter: bool) -> None:
    """The second epoch meets the pairs again, so that their rewards are far from zero."""
    repository, name = FOLLOWING_TRL["SmolLM2"], "DPO-LoRA" if with_adapter else "DPO"
    rows, out = make_preferences(messages if with_adapter else strings), folder / name
    flags: dict[str, Any] = dict(num_train_epochs=2, learning_rate=3e-4 if with_adapter else 1e-5, seed=run_seed())
    flags |= dict(bf16=False, logging_steps=1, save_strategy="no")
    inputs = dict(model_name_or_path=repository, dataset_name=write_rows(folder / "pairs.jsonl", rows))
    model = hf.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)
    if with_adapter:
        torch.manual_seed(run_seed())
        model = with_random_adapter(model, folder / "start", **ALL)
        inputs |= dict(adapter_name_or_path=folder / "start")
    train("dpo", num_processes=3, per_device_train_batch_size=1, output_dir=out, **inputs, **flags)
    flags |= dict(per_device_train_batch_size=3, pad_to_multiple_of=None)
    theirs = trl_log("dpo", model, hf.PreTrainedTokenizerFast.from_pretrained(repository), rows, flags)
    worst = largest_difference(read_log(out), theirs)
    tally.expect(worst.error <= DPO_BOUND, f"{name}: SmolLM2 is within {worst}")
    fall = math.log(2) - logged_steps(out)[-1]["loss"]
    tally.expect(fall >= 50 * DPO_BOUND, f"{name}: the loss falls by {fall:.2f}")


def check_ln_2(folder: Path, tally: Tally) -> None:
    """Before the first update the policy is the reference, so any other loss is a difference between the passes."""
    data = write_rows(folder / "pairs.jsonl", make_preferences(strings))
    for bf16, bound in LN_2_BOUNDS.items():
        for batching in sample(BATCHINGS, 1, f"batchings with --bf16 {bf16}"):
            with scratch() as out:
                train("dpo", model_name_or_path=FOLLOWING_TRL["SmolLM2"], dataset_name=data, output_dir=out, bf16=bf16,
                      max_length=32, max_steps=1, logging_steps=1, save_strategy="no", **batching)  # fmt: skip
                error = abs(logged_steps(out)[0]["loss"] - math.log(2))
            tally.expect(error <= bound, f"with --bf16 {bf16} and {batching}, DPO starts {error:.1e} from ln 2")


def main() -> None:
    hf.logging.disable_progress_bar()
    disable_progress_bars()
    seed = run_seed()
    texts = make_texts(seed)
    parts: dict[str, Callable[[Path, Tally], None]] = {
        **{name: partial(check_curve, name, texts, seed) for name in FOLLOWING_TRL},
        "GPT-2": partial(check_gpt2, texts),
        "Pythia": partial(check_pythia, texts),
        "DPO": partial(check_dpo, with_adapter=False),
        "DPO-LoRA": partial(check_dpo, with_adapter=True),
        "ln-2": check_ln_2,
    }
    quick = ["SmolLM2", "GPT-2", "Pythia", *sample(["DPO", "DPO-LoRA"], 1, "runs of DPO"), "ln-2"]
    run_parts(parts, quick if QUICK else None)


if __name__ == "__main__":
    main()
