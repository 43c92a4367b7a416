"""Writes the benchmark inputs to a folder. It needs torch and transformers.

opt-350m/      OPT-350m's architecture with random weights, stored the way its Hub repository
               stores it: fp16 pytorch_model.bin, vocab.json + merges.txt, no tokenizer.json
smollm2-135m/  the real HuggingFaceTB/SmolLM2-135M-Instruct
full.jsonl     rows longer than 512 tokens: at --max_length 512 no trainer pads anything
ragged.jsonl   rows of about 30 to 500 tokens, as fine-tuning sets have them

With --add it adds one of these to such a folder. The models have random weights and SmolLM2's tokenizer.

pairs.jsonl    preference pairs, in which a prompt and an answer together are as ragged as those rows
gemma-3-270m/  Gemma-3-270m's architecture
qwen3.5-0.8b/  the language model of Qwen3.5-0.8B, cut to 8 of its 24 layers so that FSDP2 fits in 24 GB
moe-64x8/      six layers of Qwen3-30B-A3B at half its width, with 64 experts of which 8 are active
"""

import argparse
import json
import random
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from huggingface_hub import snapshot_download

from support.harness import REPOSITORY, write_rows
from support.pairs import Pair, strings
from support.synthetic import make_prose, write_opt_350m, write_prose

PAIRS = "pairs.jsonl"
RELEASED_CONFIGS = REPOSITORY / "crates/model/src/tests/configs"
MOE: dict[str, Any] = dict(model_type="qwen3_moe", vocab_size=49152, hidden_size=1024, num_hidden_layers=6)
MOE |= dict(num_attention_heads=16, num_key_value_heads=2, head_dim=128, tie_word_embeddings=True)
MOE |= dict(num_experts=64, num_experts_per_tok=8, moe_intermediate_size=384, norm_topk_prob=True)


def first_layers(file: str, layers: int) -> dict[str, Any]:
    released = json.loads((RELEASED_CONFIGS / file).read_text())["config"]
    fields: dict[str, Any] = released.get("text_config", released)
    return fields | dict(num_hidden_layers=layers, layer_types=fields["layer_types"][:layers])


RANDOM_MODELS = {
    "gemma-3-270m": first_layers("gemma-3-270m.json", 18),
    "qwen3.5-0.8b": first_layers("Qwen3.5-0.8B.json", 8),
    "moe-64x8": MOE,
}


def write_random_model(name: str, workloads: Path) -> None:
    fields = RANDOM_MODELS[name]
    torch.manual_seed(0)
    # The folder gets its name once it is whole.
    partial = workloads / f"{name}.partial"
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**fields), dtype=torch.bfloat16)
    model.save_pretrained(partial)
    for path in (workloads / "smollm2-135m").glob("token*.json"):
        shutil.copy(path, partial)
    partial.rename(workloads / name)


def ragged_counts(rng: random.Random, log_median: float, least: int, most: int) -> list[int]:
    """Returns the numbers of words in 512 texts."""
    return [int(min(most, max(least, rng.lognormvariate(log_median, 0.7)))) for _ in range(512)]


def write_common(out: Path) -> None:
    write_opt_350m(out / "opt-350m")
    snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        local_dir=out / "smollm2-135m",
        allow_patterns=["config.json", "generation_config.json", "token*.json", "model.safetensors"],
    )
    rng = random.Random(0)
    write_prose(out / "full.jsonl", [600] * 512, rng)
    write_prose(out / "ragged.jsonl", ragged_counts(rng, 4.4, 20, 330), rng)


def write_pairs(out: Path) -> None:
    rng = random.Random(0)
    prompts = make_prose(ragged_counts(rng, 3.2, 5, 80), rng)
    chosen, rejected = (make_prose(ragged_counts(rng, 4.0, 15, 250), rng) for _ in range(2))
    write_rows(out / PAIRS, (strings(Pair(*texts)) for texts in zip(prompts, chosen, rejected, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--add", choices=[*RANDOM_MODELS, PAIRS])
    args = parser.parse_args()
    if args.add == PAIRS:
        write_pairs(args.out)
    elif args.add:
        write_random_model(args.add, args.out)
    else:
        write_common(args.out)


if __name__ == "__main__":
    main()
