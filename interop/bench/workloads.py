"""Writes the benchmark inputs to a folder. It needs torch and transformers.

opt-350m/      OPT-350m's architecture with random weights, stored the way its Hub repository
               stores it: fp16 pytorch_model.bin, vocab.json + merges.txt, no tokenizer.json
smollm2-135m/  the real HuggingFaceTB/SmolLM2-135M-Instruct
full.jsonl     rows longer than 512 tokens: at --max_length 512 no trainer pads anything
ragged.jsonl   rows of about 30 to 500 tokens, as fine-tuning sets have them

With --model it adds one of these to such a folder, with random weights and SmolLM2's tokenizer:

gemma-3-270m/  Gemma-3-270m's architecture
qwen3.5-0.8b/  the language model of Qwen3.5-0.8B, cut to 8 of its 24 layers so that FSDP2 fits in 24 GB
"""

import argparse
import json
import random
import shutil
from pathlib import Path

import torch
import transformers as hf
from huggingface_hub import snapshot_download

from support.harness import REPOSITORY
from support.synthetic import write_opt_350m, write_prose

RELEASED_CONFIGS = REPOSITORY / "crates/model/src/tests/configs"
# The file of the released config, and the number of its layers that are kept.
RANDOM_MODELS = {"gemma-3-270m": ("gemma-3-270m.json", 18), "qwen3.5-0.8b": ("Qwen3.5-0.8B.json", 8)}


def write_random_model(name: str, workloads: Path) -> None:
    file, layers = RANDOM_MODELS[name]
    released = json.loads((RELEASED_CONFIGS / file).read_text())["config"]
    fields = released.get("text_config", released)
    fields |= dict(num_hidden_layers=layers, layer_types=fields["layer_types"][:layers])
    torch.manual_seed(0)
    # The folder gets its name once it is whole.
    partial = workloads / f"{name}.partial"
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**fields), dtype=torch.bfloat16)
    model.save_pretrained(partial)
    for path in (workloads / "smollm2-135m").glob("token*.json"):
        shutil.copy(path, partial)
    partial.rename(workloads / name)


def write_common(out: Path) -> None:
    write_opt_350m(out / "opt-350m")
    snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        local_dir=out / "smollm2-135m",
        allow_patterns=["config.json", "generation_config.json", "token*.json", "model.safetensors"],
    )
    rng = random.Random(0)
    write_prose(out / "full.jsonl", [600] * 512, rng)
    ragged = [int(min(330, max(20, rng.lognormvariate(4.4, 0.7)))) for _ in range(512)]
    write_prose(out / "ragged.jsonl", ragged, rng)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", choices=RANDOM_MODELS)
    args = parser.parse_args()
    if args.model:
        write_random_model(args.model, args.out)
    else:
        write_common(args.out)


if __name__ == "__main__":
    main()
