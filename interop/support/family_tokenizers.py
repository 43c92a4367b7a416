"""Tokenizer files laid out as each family's are: the real ones where they are open, or else with a small vocabulary."""

import json
import random
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import transformers as hf
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from support.chats import text

# Combining marks and changes of case are where the families' expressions for words differ.
MARKED_WORDS = "किताब पढ़ें น้ำดื่ม camelCase"
CONTROL_TOKEN = re.compile(r'<\|[\w"]+\|?>|<\w+\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]')
Writer = Callable[[Path, str], None]


def learn_merges(spell: Callable[[str], str], alphabet: list[str]) -> dict[str, Any]:
    """Merges are learnt on whole texts, so that a wrong split into words shows in the ids."""
    rng = random.Random(0)
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, special_tokens=alphabet, show_progress=False)
    learner.train_from_iterator([spell(text(rng, 4)) for _ in range(900)] + [spell(MARKED_WORDS)] * 30, trainer)
    model = json.loads(learner.to_str())["model"]
    return dict(vocab=model["vocab"], merges=[tuple(pair) for pair in model["merges"]])


def byte_level() -> dict[str, Any]:
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return learn_merges(lambda line: spelling.pre_tokenize_str(line)[0][0], sorted(spelling.alphabet()))


def sentencepiece(*special: str) -> dict[str, Any]:
    """As in the real vocabularies, no token joins a line's end to a word."""
    alphabet = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    return learn_merges(lambda line: re.sub("[ \n]", "▁", line), alphabet)


def add_bos(tokenizer: Any) -> None:
    bos = (tokenizer.bos_token, tokenizer.bos_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])


def save(tokenizer: Any, folder: Path, template: str, rstrip: bool = False, **config: object) -> None:
    controls = sorted(set(CONTROL_TOKEN.findall(template)))
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False, rstrip=rstrip) for token in controls])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def qwen(folder: Path, template: str) -> None:
    """Qwen3.5's files name this class too."""
    tokenizer = hf.Qwen2Tokenizer(**byte_level(), eos_token="<|im_end|>", unk_token=None, image_token="<|image_pad|>")
    save(tokenizer, folder, template)


def gemma(folder: Path, template: str, adds_bos: bool = True) -> None:
    tokenizer = hf.GemmaTokenizer(**sentencepiece("<pad>", "<eos>", "<bos>", "<unk>", "<mask>"))
    if adds_bos:
        add_bos(tokenizer)
    save(tokenizer, folder, template)


def phi3(folder: Path, template: str) -> None:
    """Its control tokens take the spaces after them, and its files split otherwise than the class that they name."""
    tokenizer = hf.LlamaTokenizer(**sentencepiece("<unk>", "<s>", "</s>"), eos_token="<|endoftext|>")
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None
    save(tokenizer, folder, template, rstrip=True)


def generic(folder: Path, template: str, bos: str, eos: str) -> None:
    tokenizer = hf.Qwen2Tokenizer(**byte_level(), bos_token=bos, eos_token=eos, unk_token=None)
    add_bos(tokenizer)
    save(tokenizer, folder, template, tokenizer_class="TokenizersBackend")


def gpt2_named(folder: Path, template: str) -> None:
    """OLMo 3's and Phi-4's files name GPT-2's class, which would split their text wrongly."""
    save(hf.Qwen2Tokenizer(**byte_level()), folder, template, tokenizer_class="GPT2Tokenizer")


def real(name: str, folder: Path, _template: str) -> None:
    snapshot_download(name, allow_patterns=["*token*.json", "*.jinja"], local_dir=folder)


lfm2 = partial(generic, bos="<|startoftext|>", eos="<|im_end|>")

# A parity case, which supplies the config; the tokenizer; and the template's name in TRL's package.
MODELS: list[tuple[str, Writer, str | None]] = [
    ("qwen3_5", qwen, "qwen3_5_nothink"),
    ("qwen2_5_vl", qwen, "qwen2_5_vl"),
    ("qwen3_vl", qwen, "qwen3_vl"),
    ("gemma2", gemma, "gemma"),
    ("gemma3", gemma, "gemma3"),
    ("gemma4", partial(gemma, adds_bos=False), "gemma4_v5"),
    ("lfm2", lfm2, "lfm2_v2"),
    ("lfm2", lfm2, "lfm2_2_5_v4"),
    ("phi3", phi3, "phi3_5"),
    ("phi3", gpt2_named, "phi4"),
    ("olmo3", gpt2_named, "olmo3_instruct_v3"),
    ("mistral3", partial(generic, bos="<s>", eos="</s>"), "mistral_medium_3_5"),
    ("granite", partial(real, "ibm-granite/granite-3.3-2b-instruct"), None),
    ("granitemoehybrid", partial(real, "ibm-granite/granite-4.0-350m"), None),
    ("gpt_neox", partial(real, "EleutherAI/pythia-70m"), None),
]
