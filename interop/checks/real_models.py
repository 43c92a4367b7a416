"""Real checkpoints from the Hub: SmolLM2 and Granite follow TRL's loss curve, and GPT-2 and Pythia start at
transformers' loss.

    python -m checks.real_models [MODEL...]

A quick run leaves out Granite.
"""

import json
import math
import random
from pathlib import Path

import torch
import transformers as hf
from datasets import disable_progress_bars
from huggingface_hub import snapshot_download

from reference.check_case import load, logged_steps, relative
from reference.float64_loop import mean_loss
from reference.make_case import encode
from support.harness import QUICK, Tally, named_parts, run_seed, sample, scratch, sft, write_texts
from support.synthetic import write_prose
from support.trl_run import train_with_trl

FOLLOWING_TRL = {
    "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "Granite": "ibm-granite/granite-4.0-350m",
}
PYTHIA = "EleutherAI/pythia-70m"
CURVE_BOUNDS = {"loss": 2e-4, "entropy": 2e-4, "grad_norm": 2e-3, "learning_rate": 1e-6, "num_tokens": 0, "epoch": 1e-9}
GPT2 = "openai-community/gpt2"
# Two spaces before a digit are where transformers' GPT2Tokenizer departs from SmolLM2's tokenizer.json.
AWKWARD = ["Sum:  12 +  30 = 42", "naïve café 数据 🙂\n\n\tend"]


def make_texts(seed: int, folder: Path) -> list[str]:
    """Returns 14 rows, or 6 in a quick run, so that an epoch in steps of four ends on a short step."""
    rng = random.Random(seed)
    write_prose(folder / "prose.jsonl", [rng.randint(3, 20) for _ in range(12)], rng)
    prose = [json.loads(line)["text"] for line in (folder / "prose.jsonl").read_text().splitlines()]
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


def main() -> None:
    hf.logging.disable_progress_bar()
    disable_progress_bars()
    seed = run_seed()
    tally = Tally()
    first_steps = {"GPT-2": check_gpt2, "Pythia": check_pythia}
    with scratch() as folder:
        texts = make_texts(seed, folder)
        for name in named_parts([*FOLLOWING_TRL, *first_steps], ["SmolLM2", *first_steps] if QUICK else None):
            with tally.attempt(name):
                if name in FOLLOWING_TRL:
                    check_curve(name, texts, seed, folder, tally)
                else:
                    first_steps[name](texts, folder, tally)
    tally.exit()


if __name__ == "__main__":
    main()
