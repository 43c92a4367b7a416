"""Write the benchmark inputs to a folder. Needs torch and transformers.

opt-350m/      OPT-350m's architecture with random weights, stored the way its Hub repository
               stores it: fp16 pytorch_model.bin, vocab.json + merges.txt, no tokenizer.json
smollm2-135m/  the real HuggingFaceTB/SmolLM2-135M-Instruct
full.jsonl     rows longer than 512 tokens: at --max_length 512 no trainer pads anything
ragged.jsonl   rows of about 30 to 500 tokens, as fine-tuning sets have them
"""

import argparse
import json
import random
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from transformers import OPTConfig, OPTModel


def write_opt_350m(out: Path, layers: int = 24, width: int = 1024) -> None:
    """The checks ask for fewer and narrower layers."""
    config = OPTConfig(
        vocab_size=50272, hidden_size=width, word_embed_proj_dim=width // 2, ffn_dim=4 * width,
        num_hidden_layers=layers, num_attention_heads=max(2, width // 64), do_layer_norm_before=False,
        dropout=0.1, architectures=["OPTForCausalLM"],
    )  # fmt: skip
    torch.manual_seed(0)
    config.save_pretrained(out)
    torch.save(OPTModel(config).half().state_dict(), out / "pytorch_model.bin")

    # GPT-2's vocabulary, moved up to make room for OPT's four special tokens.
    gpt2 = json.loads(Path(hf_hub_download("openai-community/gpt2", "vocab.json")).read_text())
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(gpt2, key=gpt2.__getitem__)]
    (out / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    shutil.copy(hf_hub_download("openai-community/gpt2", "merges.txt"), out / "merges.txt")
    special = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    (out / "special_tokens_map.json").write_text(json.dumps(special))
    added = {name: {"content": text, "__type": "AddedToken"} for name, text in special.items()}
    (out / "tokenizer_config.json").write_text(json.dumps({**added, "add_bos_token": True}))


def write_rows(path: Path, word_counts: list[int], rng: random.Random) -> None:
    words = " ".join(topics[name] for name in sorted(topics)).split()
    with path.open("w") as file:
        for count in word_counts:
            start = rng.randrange(len(words) - count)
            print(json.dumps({"text": " ".join(words[start : start + count])}), file=file)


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
    write_rows(out / "full.jsonl", [600] * 512, rng)
    ragged = [int(min(330, max(20, rng.lognormvariate(4.4, 0.7)))) for _ in range(512)]
    write_rows(out / "ragged.jsonl", ragged, rng)


if __name__ == "__main__":
    main()
