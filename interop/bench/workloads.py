"""Writes the benchmark inputs to a folder. It needs torch and transformers.

opt-350m/      OPT-350m's architecture with random weights, stored the way its Hub repository
               stores it: fp16 pytorch_model.bin, vocab.json + merges.txt, no tokenizer.json
smollm2-135m/  the real HuggingFaceTB/SmolLM2-135M-Instruct
full.jsonl     rows longer than 512 tokens: at --max_length 512 no trainer pads anything
ragged.jsonl   rows of about 30 to 500 tokens, as fine-tuning sets have them

With --add it adds one of these to such a folder. The models have random weights and SmolLM2's tokenizer.

pairs.jsonl    preference pairs, in which a prompt and an answer together are as ragged as those rows
long.jsonl     rows longer than 4,096 tokens
shared.jsonl   rows of 480 ids; each eight have a prompt of 384 in common, which holds no target
tools.jsonl    the sixteen chats of tool_chats.py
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

from bench.tool_chats import make_chats
from support.harness import REPOSITORY, write_rows
from support.pairs import Pair, strings
from support.synthetic import make_prose, write_opt_350m, write_prose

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


def write_pairs(path: Path) -> None:
    rng = random.Random(0)
    prompts = make_prose(ragged_counts(rng, 3.2, 5, 80), rng)
    chosen, rejected = (make_prose(ragged_counts(rng, 4.0, 15, 250), rng) for _ in range(2))
    write_rows(path, (strings(Pair(*texts)) for texts in zip(prompts, chosen, rejected, strict=True)))


def write_long(path: Path) -> None:
    write_prose(path, [4500] * 64, random.Random(0))


def write_shared(path: Path) -> None:
    """The rows hold ids, so that the lengths are exact for every model."""
    prompt_length, completion_length, rows_per_prompt = 384, 96, 8
    tokenizer = hf.AutoTokenizer.from_pretrained(path.parent / "smollm2-135m")
    rng = random.Random(0)

    def draw(length: int) -> list[int]:
        ids: list[int] = tokenizer(make_prose([length], rng)[0]).input_ids
        return ids[:length]

    rows = []
    for _ in range(32):
        prompt = draw(prompt_length)
        # Completions that began alike would share more than the prompt.
        by_first_id: dict[int, list[int]] = {}
        while len(by_first_id) < rows_per_prompt:
            completion = draw(completion_length)
            by_first_id[completion[0]] = completion
        for completion in by_first_id.values():
            rows.append(dict(input_ids=prompt + completion, labels=[-100] * prompt_length + completion))
    write_rows(path, rows)


def write_tools(path: Path) -> None:
    write_rows(path, make_chats())


ROW_WRITERS = {
    "pairs.jsonl": write_pairs,
    "long.jsonl": write_long,
    "shared.jsonl": write_shared,
    "tools.jsonl": write_tools,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--add", choices=[*RANDOM_MODELS, *ROW_WRITERS])
    args = parser.parse_args()
    if args.add in ROW_WRITERS:
        ROW_WRITERS[args.add](args.out / args.add)
    elif args.add:
        write_random_model(args.add, args.out)
    else:
        write_common(args.out)


if __name__ == "__main__":
    main()
