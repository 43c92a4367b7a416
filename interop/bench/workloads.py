"""Writes the benchmark inputs to a folder. It needs torch and transformers.

opt-350m/      OPT-350m's architecture with random weights, stored the way its Hub repository
               stores it: fp16 pytorch_model.bin, vocab.json + merges.txt, no tokenizer.json
smollm2-135m/  the real HuggingFaceTB/SmolLM2-135M-Instruct
full.jsonl     rows longer than 512 tokens: at --max_length 512 no trainer pads anything
ragged.jsonl   rows of about 30 to 500 tokens, as fine-tuning sets have them
"""

import argparse
import random
from pathlib import Path

from huggingface_hub import snapshot_download

from support.synthetic import write_opt_350m, write_prose


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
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


if __name__ == "__main__":
    main()
