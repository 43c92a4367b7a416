"""Write a parity case for a supervised fine-tuning trainer. Needs torch and transformers 5.

    make_case.py --family opt350 --out CASE [--seed 0] [--odd]

CASE/model/         tiny random checkpoint (float32, dropout 0) and its tokenizer
CASE/train.jsonl    24 texts of ragged length
CASE/expected.json  trainer flags, token ids, and each step's loss, grad norm and learning rate
CASE/final/         the expected final weights, as a float64 checkpoint

Every optimizer step takes all 24 rows, so neither the shuffle nor the split over ranks can
change the numbers. Run a trainer with --model_name_or_path CASE/model --dataset_name CASE/train.jsonl,
expected.json's "flags", and its "batch_flags" for the number of ranks; then run check_case.py.

The loop is float64, except that transformers computes RMSNorm and the rotary angles in float32.
"""

import argparse
import contextlib
import json
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers as hf

FAMILIES = ["opt350", "opt", "gpt2", "llama", "llama3", "mistral", "qwen2", "qwen3"]
ROWS = 24
T = TypeVar("T")

YARN = dict(rope_type="yarn", rope_theta=500.0, factor=4.0, original_max_position_embeddings=32)
WINDOW = dict(use_sliding_window=True, sliding_window=7)
ALTERNATING = ["sliding_attention", "full_attention"]
# A family, and fields of its config that change the mathematics.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "linear": ("llama", dict(rope_parameters=dict(rope_type="linear", rope_theta=500.0, factor=4.0))),
    "yarn": ("qwen2", dict(rope_parameters=YARN)),
    "yarn-betas": ("qwen3", dict(rope_parameters=YARN | dict(beta_fast=3.0, beta_slow=0.2, truncate=False))),
    "yarn-mscale": ("llama", dict(rope_parameters=YARN | dict(mscale=2.0, mscale_all_dim=0.5))),
    "yarn-factor": ("llama", dict(rope_parameters=YARN | dict(attention_factor=0.8))),
    "llama-attention-bias": ("llama", dict(attention_bias=True, hidden_act="gelu")),
    "llama-mlp-bias": ("llama", dict(mlp_bias=True, hidden_act="relu", head_dim=12)),
    "llama-pad-in-rows": ("llama", dict(pad_token_id=1, hidden_act="gelu_pytorch_tanh")),
    "llama-tied-pad-in-rows": ("llama3", dict(pad_token_id=1, num_key_value_heads=1)),
    "mistral-no-window": ("mistral", dict(sliding_window=None, tie_word_embeddings=True)),
    "mistral-layer-types": ("mistral", dict(layer_types=ALTERNATING, head_dim=12)),
    "qwen2-late-window": ("qwen2", WINDOW | dict(max_window_layers=1, layer_types=None)),
    "qwen3-layer-types": ("qwen3", WINDOW | dict(layer_types=ALTERNATING)),
    "qwen3-bias-untied": ("qwen3", dict(attention_bias=True, tie_word_embeddings=False)),
    "gpt2-unscaled": ("gpt2", dict(scale_attn_weights=False, activation_function="gelu_fast")),
    "gpt2-scaled-by-depth": ("gpt2", dict(scale_attn_by_inverse_layer_idx=True, activation_function="swish")),
    "gpt2-untied": ("gpt2", dict(tie_word_embeddings=False, layer_norm_epsilon=1e-2, n_inner=None)),
    "opt-no-bias": ("opt", dict(enable_bias=False, activation_function="gelu")),
    "opt-plain-norms": ("opt", dict(layer_norm_elementwise_affine=False, pad_token_id=2)),
    "opt-no-final-norm": ("opt", dict(_remove_final_layer_norm=True, word_embed_proj_dim=24)),
    "opt350-untied": ("opt350", dict(tie_word_embeddings=False, layer_norm_elementwise_affine=False)),
}

# Far from the defaults on purpose: a flag that is ignored or misapplied must show.
FLAGS: dict[str, Any] = {
    "dataset_text_field": "text",
    "max_length": 48,
    "max_steps": 8,
    "learning_rate": 0.004,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "weight_decay": 2.0,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-5,
    "max_grad_norm": None,  # chosen per case, so that some steps clip and some do not
    "bf16": False,
    "logging_steps": 1,
    "report_to": "none",
}
# ranks: (rows per device, accumulation steps); the product of the three is ROWS.
SPLITS = {1: (6, 4), 2: (4, 3), 3: (4, 2), 4: (3, 2), 8: (3, 1)}

WORDS = """the a of and to in shard rank gather scatter weight gradient step token layer loss
river stone green quickly under seven carries don't we'll It's 7 42 2048 3.14 naïve café 数据 🙂""".split()

PROMPT = "the river carries seven green stones, don't we"


def make_texts(rng: random.Random) -> list[str]:
    lengths = [1, 2, 60, 70] + [rng.randint(3, 30) for _ in range(ROWS - 4)]  # 60, 70: truncated
    rng.shuffle(lengths)
    gaps = [" "] * 12 + [", ", ". ", "\n", "  "]
    return ["".join(rng.choice(WORDS) + rng.choice(gaps) for _ in range(n)).strip() for n in lengths]


def make_tokenizer(family: str, texts: list[str], size: int) -> Any:
    """Byte-level BPE with the family's habits for BOS, EOS and padding tokens."""
    end = "<|endoftext|>"
    kind: Any
    roles: dict[str, Any]
    if family.startswith("opt"):  # </s> both opens and closes a text
        kind, specials = hf.GPT2Tokenizer, ["<s>", "<pad>", "</s>"]
        roles = dict(bos_token="</s>", eos_token="</s>", unk_token="</s>", pad_token="<pad>", add_bos_token=True)
    elif family == "gpt2":  # adds nothing, has no pad token
        kind, specials, roles = hf.GPT2Tokenizer, [end], {}
    elif family.startswith("qwen"):  # adds nothing, splits with a different pattern
        kind, specials, roles = hf.Qwen2Tokenizer, [end], {}
    else:  # adds BOS, has no pad token
        kind, specials = hf.GPT2Tokenizer, ["<unk>", "<s>", "</s>"]
        roles = dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>", add_bos_token=True)
    trained = kind().train_new_from_iterator([texts], vocab_size=size - len(specials) + 1, show_progress=False)
    bpe = json.loads(trained.backend_tokenizer.to_str())["model"]
    pieces = specials + [p for p in sorted(bpe["vocab"], key=bpe["vocab"].get) if p != end]
    return kind(vocab={p: i for i, p in enumerate(pieces)}, merges=[tuple(m) for m in bpe["merges"]], **roles)


def make_config(family: str, vocab: int, odd: bool, tokenizer: Any) -> Any:
    width, heads, ffn, embed, wide_head = (60, 6, 101, 27, 14) if odd else (64, 4, 160, 32, 32)
    common = dict(vocab_size=vocab, bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id)
    if family == "gpt2":
        return hf.GPT2Config(
            n_embd=width,
            n_head=heads,
            n_layer=2,
            n_inner=ffn,
            n_positions=128,
            resid_pdrop=0.0,
            embd_pdrop=0.0,
            attn_pdrop=0.0,
            **common,
        )
    common.update(hidden_size=width, num_attention_heads=heads, num_hidden_layers=2, max_position_embeddings=128)
    if family.startswith("opt"):
        return hf.OPTConfig(
            ffn_dim=ffn,
            dropout=0.0,
            pad_token_id=1,
            do_layer_norm_before=family == "opt",
            word_embed_proj_dim=width if family == "opt" else embed,
            **common,
        )
    common.update(intermediate_size=ffn, num_key_value_heads=heads if family == "llama" else 2)
    rope = dict(rope_type="default", rope_theta=500.0)
    if family == "llama":
        return hf.LlamaConfig(rms_norm_eps=1e-5, **common)
    if family == "llama3":  # the frequencies fall in all three bands: kept, blended, divided
        rope.update(
            rope_type="llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=32,
        )
        return hf.LlamaConfig(rope_parameters=rope, tie_word_embeddings=True, **common)
    if family == "mistral":
        return hf.MistralConfig(rope_parameters=rope, sliding_window=11, **common)
    if family == "qwen2":
        return hf.Qwen2Config(rope_parameters=rope, **common)
    return hf.Qwen3Config(rope_parameters=rope, head_dim=wide_head, tie_word_embeddings=True, **common)


def make_model(config: Any, seed: int, dtype: torch.dtype = torch.float32) -> Any:
    model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, p in model.named_parameters():
            noise = torch.randn(p.shape, generator=generator)
            is_norm_weight = p.ndim == 1 and name.endswith("weight")
            p.copy_(1 + 0.2 * noise if is_norm_weight else 0.1 * noise)
    return model


def encode(tokenizer: Any, text: str) -> list[int]:
    """EOS is appended as text unless already there; truncation comes after, and may cut it off."""
    if not text.endswith(tokenizer.eos_token):
        text += tokenizer.eos_token
    return list(tokenizer(text)["input_ids"][: FLAGS["max_length"]])


def mean_loss(model: Any, rows: list[list[int]]) -> torch.Tensor:
    """Next-token cross-entropy averaged over all targets. Rows run singly, so nothing is padded."""
    total = torch.zeros((), dtype=torch.float64)
    for row in map(torch.tensor, rows):
        logits = model(input_ids=row[None], use_cache=False).logits[0]
        total = total + torch.nn.functional.cross_entropy(logits[:-1], row[1:], reduction="sum")
    return total / sum(len(row) - 1 for row in rows)


def greedy(model: Any, prompt: list[int], count: int) -> dict[str, Any]:
    ids = torch.tensor([prompt])
    text = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return dict(max_new_tokens=count, prompt_tokens=prompt, tokens=text[0, len(prompt) :].tolist())


def learning_rate(flags: dict[str, Any], done: int) -> float:
    """The rate for the step that follows `done` finished steps: 0 for the first one."""
    peak, warmup, total = float(flags["learning_rate"]), int(flags["warmup_steps"]), int(flags["max_steps"])
    if done < warmup:
        return peak * done / warmup
    return peak * (1 + math.cos(math.pi * (done - warmup) / (total - warmup))) / 2


def trainable(model: Any) -> list[torch.Tensor]:
    return [p for p in model.parameters() if p.requires_grad]


def gradients(model: Any, rows: list[list[int]]) -> tuple[float, tuple[torch.Tensor, ...], float]:
    loss = mean_loss(model, rows)
    grads = torch.autograd.grad(loss, trainable(model))
    return loss.item(), grads, math.sqrt(sum(g.square().sum().item() for g in grads))


def train(model: Any, rows: list[list[int]], flags: dict[str, Any]) -> list[dict[str, float]]:
    """Clipped AdamW, written out. Returns the log, one entry a step."""
    params = trainable(model)
    moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in params]
    b1, b2, log = flags["adam_beta1"], flags["adam_beta2"], []
    for step in range(1, flags["max_steps"] + 1):
        loss, grads, norm = gradients(model, rows)
        clip = min(1.0, flags["max_grad_norm"] / (norm + 1e-6))
        lr = learning_rate(flags, step - 1)
        with torch.no_grad():
            for p, g, (m, v) in zip(params, grads, moments, strict=True):
                m.lerp_(clip * g, 1 - b1)
                v.lerp_((clip * g) ** 2, 1 - b2)
                if p.ndim > 1:  # matrices and embeddings decay; biases and norm weights do not
                    p *= 1 - lr * flags["weight_decay"]
                p -= lr * (m / (1 - b1**step)) / ((v / (1 - b2**step)).sqrt() + flags["adam_epsilon"])
        log.append(dict(step=step, loss=loss, grad_norm=norm, learning_rate=lr, num_tokens=step * sum(map(len, rows))))
    return log


class NearKink(Exception):
    """A ReLU's input is so near zero that float32 may put it on the other side."""


def clear_of_kinks(make: Callable[[int], T], seed: int) -> T:
    """Calls `make` with `seed`, and with later ones until no ReLU in its training is within rounding of zero.
    One that flips moves the gradient norm by about 1e-4, in any float32 trainer."""

    def look(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if isinstance(module, torch.nn.ReLU) and inputs[0].requires_grad and inputs[0].abs().min() < 1e-6:
            raise NearKink

    with torch.nn.modules.module.register_module_forward_pre_hook(look):
        while True:
            with contextlib.suppress(NearKink):
                return make(seed)
            seed += 1000


def zero_gradient_ranges(model: Any) -> dict[str, list[int]]:
    """Without rotary positions a key bias cancels in the softmax, and Adam only amplifies its
    rounding noise. Returns {name: [start, stop)} of the elements that a check must leave out."""
    width = model.config.hidden_size
    suffix, span = {"opt": ("k_proj.bias", [0, width]), "gpt2": ("c_attn.bias", [width, 2 * width])}.get(
        model.config.model_type, ((), [])
    )
    return {name: span for name, _ in model.named_parameters() if name.endswith(suffix)}


def make_case(name: str, seed: int, odd: bool, out: Path, dtype: torch.dtype = torch.float32) -> dict[str, Any]:
    """Returns what expected.json holds. `name` is a family or a variant; the starting weights are `dtype`."""
    family, changes = VARIANTS.get(name, (name, {}))
    texts = make_texts(random.Random(seed))
    vocab = 331 if odd else 352
    tokenizer = make_tokenizer(family, texts, vocab - 6)  # spare rows, as in real OPT and Qwen
    texts[texts.index(min(texts, key=len))] += tokenizer.eos_token  # must not get a second EOS
    config = make_config(family, vocab, odd, tokenizer)
    if changes:  # through a file, since a field can change the class that transformers picks
        (out / "model").mkdir(parents=True, exist_ok=True)
        (out / "model" / "config.json").write_text(json.dumps(config.to_dict() | changes))
        config = hf.AutoConfig.from_pretrained(out / "model")
    model = make_model(config, seed, dtype)
    model.save_pretrained(out / "model")
    tokenizer.save_pretrained(out / "model")
    lines = [json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts]
    (out / "train.jsonl").write_text("".join(lines), encoding="utf-8")

    tokenizer = hf.AutoTokenizer.from_pretrained(out / "model")  # as a trainer will see it
    rows = [encode(tokenizer, text) for text in texts]
    model = model.double().eval()
    flags = dict(FLAGS, max_grad_norm=round(0.85 * gradients(model, rows)[2], 2))
    log = train(model, rows, flags)
    with torch.no_grad():
        final_loss = mean_loss(model, rows).item()
    model.save_pretrained(out / "final")
    batch_flags = {
        ranks: dict(per_device_train_batch_size=size, gradient_accumulation_steps=steps)
        for ranks, (size, steps) in SPLITS.items()
    }
    expected = dict(
        family=family,
        seed=seed,
        odd=odd,
        flags=flags,
        batch_flags=batch_flags,
        steps=log,
        final_loss=final_loss,
        zero_gradient=zero_gradient_ranges(model),
        input_ids=rows,
    )
    fields = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items()]
    (out / "expected.json").write_text("{\n" + ",\n".join(fields) + "\n}\n")
    return expected


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--family", required=True, choices=[*FAMILIES, *VARIANTS])
    parser.add_argument("--out", required=True, type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--odd", action="store_true", help="vocabulary and widths that are no multiple of 16")
    args = parser.parse_args()
    hf.logging.disable_progress_bar()
    case = make_case(args.family, args.seed, args.odd, args.out)
    flags = dict(
        model_name_or_path=args.out / "model",
        dataset_name=args.out / "train.jsonl",
        **case["flags"],
        **case["batch_flags"][1],
    )
    print(" ".join(f"--{name} {value}" for name, value in flags.items()))  # the flags for one rank


if __name__ == "__main__":
    main()
