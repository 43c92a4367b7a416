"""A random OPT-350m and rows of English prose, for the checks and the benchmarks."""

import json
import random
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import hf_hub_download
from transformers import OPTConfig, OPTModel

from support.harness import write_texts


def write_opt_350m(out: Path, layers: int = 24, hidden_size: int = 1024) -> None:
    """Writes random weights in the layout of the Hub repository. The checks ask for fewer and smaller layers."""
    config = OPTConfig(
        vocab_size=50272, hidden_size=hidden_size, word_embed_proj_dim=hidden_size // 2, ffn_dim=4 * hidden_size,
        num_hidden_layers=layers, num_attention_heads=max(2, hidden_size // 64), do_layer_norm_before=False,
        dropout=0.1, architectures=["OPTForCausalLM"],
    )  # fmt: skip
    torch.manual_seed(0)
    config.save_pretrained(out)
    torch.save(OPTModel(config).half().state_dict(), out / "pytorch_model.bin")

    # The vocabulary is GPT-2's, moved up to make room for OPT's four special tokens.
    gpt2 = json.loads(Path(hf_hub_download("openai-community/gpt2", "vocab.json")).read_text())
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *sorted(gpt2, key=gpt2.__getitem__)]
    (out / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    shutil.copy(hf_hub_download("openai-community/gpt2", "merges.txt"), out / "merges.txt")
    special = {"bos_token": "</s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "<pad>"}
    (out / "special_tokens_map.json").write_text(json.dumps(special))
    added = {name: {"content": text, "__type": "AddedToken"} for name, text in special.items()}
    (out / "tokenizer_config.json").write_text(json.dumps({**added, "add_bos_token": True}))


def make_prose(word_counts: list[int], rng: random.Random) -> list[str]:
    """Returns a text for each count, with that many consecutive words of Python's own documentation."""
    words = " ".join(topics[name] for name in sorted(topics)).split()
    starts = [rng.randrange(len(words) - count) for count in word_counts]
    return [" ".join(words[start : start + count]) for start, count in zip(starts, word_counts, strict=True)]


def write_prose(path: Path, word_counts: list[int], rng: random.Random) -> None:
    write_texts(path, make_prose(word_counts, rng))
