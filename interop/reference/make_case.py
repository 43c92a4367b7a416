"""Writes a parity case for a supervised fine-tuning trainer. It needs torch and transformers 5.

    python -m reference.make_case --family opt350 --out CASE [--seed 0] [--odd]

CASE/model/         tiny random checkpoint (float32, dropout 0) and its tokenizer
CASE/train.jsonl    24 texts of ragged length
CASE/expected.json  trainer flags, token ids, and each step's loss, grad norm and learning rate;
                    for a multimodal wrapper, also the tensors that must be carried unchanged
CASE/final/         the expected final weights, as a float64 checkpoint

Every optimizer step takes all 24 rows, so neither the shuffle nor the split over ranks can
change the numbers. Run a trainer with --model_name_or_path CASE/model --dataset_name CASE/train.jsonl,
expected.json's "flags", and its "batch_flags" for the number of ranks; then run check_case.py.
"""

import argparse
import contextlib
import json
import random
import re
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from reference.families import FAMILIES, VARIANTS, Family, Fields
from reference.float64_loop import gradients, mean_loss, train, without_float32_casts
from reference.loading import auto_class, from_pretrained, is_wrapper
from reference.wrappers import add_carried

ROWS = 24

# These are far from the defaults on purpose: a flag that is ignored or misapplied must show.
FLAGS: dict[str, Any] = {
    "dataset_text_field": "text",
    "max_length": None,  # Each family has its own.
    "max_steps": 8,
    "learning_rate": 0.004,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "weight_decay": 2.0,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-5,
    "max_grad_norm": None,  # Each case chooses its own, so that some steps clip and some do not.
    "bf16": False,
    "logging_steps": 1,
    "report_to": "none",
}
# Rows per device and accumulation steps, by the number of ranks. The three multiply to ROWS.
BATCH_SHAPES = {1: (6, 4), 2: (4, 3), 3: (4, 2), 4: (3, 2), 8: (3, 1)}

WORDS = """the a of and to in shard rank gather scatter weight gradient step token layer loss
river stone green quickly under seven carries don't we'll It's 7 42 2048 3.14 naïve café 数据 🙂""".split()

PROMPT = "the river carries seven green stones, don't we"

ROUTER = re.compile(r"(mlp\.gate|router|router\.proj)\.(weight|bias)$")


def make_texts(rng: random.Random, max_length: int) -> list[str]:
    # The two longest rows have more words than max_length, so they are truncated.
    lengths = [1, 2, max_length + 12, max_length + 22] + [rng.randint(3, 30) for _ in range(ROWS - 4)]
    rng.shuffle(lengths)
    gaps = [" "] * 12 + [", ", ". ", "\n", "  "]
    return ["".join(rng.choice(WORDS) + rng.choice(gaps) for _ in range(n)).strip() for n in lengths]


def make_tokenizer(
    texts: list[str], size: int, tokenizer_class: str, special_tokens: list[str], options: Fields | None = None
) -> Any:
    """Trains a byte-level BPE on `texts`. `special_tokens` get the first ids, and `options` go to the class."""
    kind = getattr(hf, tokenizer_class)
    trained = kind().train_new_from_iterator([texts], vocab_size=size - len(special_tokens) + 1, show_progress=False)
    bpe = json.loads(trained.backend_tokenizer.to_str())["model"]
    learnt = [piece for piece in sorted(bpe["vocab"], key=bpe["vocab"].get) if piece != "<|endoftext|>"]
    vocab = {piece: index for index, piece in enumerate(special_tokens + learnt)}
    return kind(vocab=vocab, merges=[tuple(merge) for merge in bpe["merges"]], **(options or {}))


def make_model(family: Family, config: Any, seed: int, dtype: torch.dtype) -> Any:
    model = auto_class(config).from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, p in model.named_parameters():
            scale = next((scale for suffix, scale in family.weight_scales.items() if name.endswith(suffix)), 1)
            p.copy_(scale * starting_weights(name, p, torch.randn(p.shape, generator=generator)))
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.copy_(0.5 + 0.4 * torch.rand(buffer.shape, generator=generator))
    return model


def starting_weights(name: str, initial: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Returns values with which every part of a layer matters. `initial` holds those that transformers gives."""
    if name.endswith("A_log"):
        # The first head remembers some 200 tokens, and the last forgets within one.
        return torch.linspace(-5, 1.5, len(noise)) + 0.1 * noise
    if ROUTER.search(name):
        # Of two opposite logits one is positive, so at first no token chooses the expert whose logit is zero.
        pairs = (len(noise) - 1) // 2
        return 0.1 * torch.cat([noise[:pairs], 0 * noise[pairs : pairs + 1], noise[pairs + 1 : -pairs], -noise[:pairs]])
    if name.endswith(("dt_bias", "sinks")) or initial.ndim == 3 and "experts" not in name:
        # A depthwise convolution sums only a few inputs.
        return 0.5 * noise
    if initial.ndim == 1 and name.endswith(("weight", "scale")):
        # A norm starts at 1, or at 0 if it multiplies by 1 + w.
        return initial + 0.2 * noise
    return 0.1 * noise


def write_model(family: Family, fields: Fields, verbatim: bool, seed: int, dtype: torch.dtype, folder: Path) -> Any:
    """Writes a random model, and returns its config. Unless `verbatim`, config.json is as transformers saves it."""
    folder.mkdir(parents=True, exist_ok=True)
    # The fields go through a file, since one can change the class that transformers picks.
    (folder / "config.json").write_text(json.dumps(fields))
    model = make_model(family, hf.AutoConfig.from_pretrained(folder), seed, dtype)
    model.save_pretrained(folder)
    if verbatim:
        (folder / "config.json").write_text(json.dumps(fields | {"architectures": [type(model).__name__]}, indent=2))
    return model.config


def write_checkpoint(
    name: str, texts: list[str], seed: int, odd: bool, dtype: torch.dtype, folder: Path
) -> tuple[Any, list[str]]:
    """Writes the random model of a family or a variant, with a tokenizer that is trained on `texts`.

    Returns that tokenizer, and the names of the tensors that an export must carry unchanged."""
    family = FAMILIES[VARIANTS.get(name, name)]
    vocab_size = 331 if odd else 352
    # The embedding has spare rows, as in the real OPT and Qwen.
    tokenizer = make_tokenizer(texts, vocab_size - 6, **family.tokenizer)
    tokens = dict(vocab_size=vocab_size, bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id)
    # A variant keeps its spellings and omissions, so that the trainer has to read them as transformers does.
    is_variant = name in VARIANTS
    config = write_model(family, family.config_file(odd, name, tokens), is_variant, seed, dtype, folder)
    carried = add_carried(folder, {} if is_variant else family.extra_tensors) if is_wrapper(config) else []
    tokenizer.save_pretrained(folder)
    return tokenizer, carried


def encode(tokenizer: Any, text: str, max_length: int) -> list[int]:
    """EOS is appended as text unless already there; truncation comes after, and may remove it."""
    if not text.endswith(tokenizer.eos_token):
        text += tokenizer.eos_token
    return list(tokenizer(text)["input_ids"][:max_length])


def zero_gradient_ranges(model: Any, family: Family) -> dict[str, list[int]]:
    """Returns {name: [start, stop)} of the elements that a comparison must leave out. Without RoPE, a key bias
    cancels in the softmax, and Adam only amplifies its rounding noise."""
    return {
        name: [index * model.config.hidden_size, (index + 1) * model.config.hidden_size]
        for name, _ in model.named_parameters()
        for suffix, index in family.key_bias.items()
        if name.endswith(suffix)
    }


def make_case(
    name: str, seed: int, odd: bool, out: Path, dtype: torch.dtype = torch.float32, keep_casts: bool = False
) -> dict[str, Any]:
    """Returns what expected.json holds. `name` is a family or a variant; the starting weights are `dtype`."""
    family_name = VARIANTS.get(name, name)
    family = FAMILIES[family_name]
    texts = make_texts(random.Random(seed), family.max_length)
    tokenizer, carried = write_checkpoint(name, texts, seed, odd, dtype, out / "model")
    # A trainer must not give this text a second EOS.
    texts[texts.index(min(texts, key=len))] += tokenizer.eos_token
    lines = [json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts]
    (out / "train.jsonl").write_text("".join(lines), encoding="utf-8")

    # The tokenizer and the model are loaded again, as a trainer will see them.
    tokenizer = hf.AutoTokenizer.from_pretrained(out / "model")
    rows = [encode(tokenizer, text, family.max_length) for text in texts]
    model = from_pretrained(out / "model", torch.float64).eval()
    with contextlib.nullcontext() if keep_casts else without_float32_casts():
        _, grads, norm = gradients(model, rows)
        stacked = [grad for name, grad in grads.items() if name.endswith("experts.down_proj")]
        assert not stacked or any(not expert.any() for grad in stacked for expert in grad), "no expert is empty"
        flags = dict(FLAGS, max_length=family.max_length, max_grad_norm=round(0.85 * norm, 2))
        log = train(model, rows, flags)
        with torch.no_grad():
            final_loss = mean_loss(model, rows).item()
    model.save_pretrained(out / "final")
    batch_flags = {
        ranks: dict(per_device_train_batch_size=size, gradient_accumulation_steps=steps)
        for ranks, (size, steps) in BATCH_SHAPES.items()
    }
    expected = dict(
        family=family_name,
        seed=seed,
        odd=odd,
        flags=flags,
        batch_flags=batch_flags,
        steps=log,
        final_loss=final_loss,
        zero_gradient=zero_gradient_ranges(model, family),
        input_ids=rows,
    )
    if carried:
        expected["carried"] = carried
    fields = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items()]
    (out / "expected.json").write_text("{\n" + ",\n".join(fields) + "\n}\n")
    return expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--family", required=True, choices=[*FAMILIES, *VARIANTS])
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--odd", action="store_true", help="use sizes that are no multiple of 16")
    args = parser.parse_args()
    hf.logging.disable_progress_bar()
    case = make_case(args.family, args.seed, args.odd, args.out)
    flags = dict(
        model_name_or_path=args.out / "model",
        dataset_name=args.out / "train.jsonl",
        **case["flags"],
        **case["batch_flags"][1],
    )
    print(" ".join(f"--{name} {value}" for name, value in flags.items()))  # These are the flags for one rank.


if __name__ == "__main__":
    main()
