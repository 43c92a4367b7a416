"""Every chat template in TRL's package, and Granite's, renders chats of every form as transformers does.

python -m checks.templates [FILE.jinja ...]
"""

import datetime
import importlib.util
import json
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest import mock

import tokenizers
import transformers
from huggingface_hub import snapshot_download
from transformers.utils import chat_template_utils

from support.harness import BINARY, RunFailed, Tally, flag_words, sample, scratch
from support.template_chats import ASSISTANT_SENTINELS, CHATS, SENTINEL, Row, as_json, forms

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
SPELLINGS = [*(bytes([byte]) for byte in range(256)), *(token.encode() for token in TOKENS.values())]
NOW = datetime.datetime(2025, 3, 4, tzinfo=datetime.UTC)
MIN_SHARE_MASKED = 0.9
# TRL has no copy of these models' templates.
HUB_MODELS = ["ibm-granite/granite-3.3-2b-instruct", "ibm-granite/granite-4.0-350m"]
FORMS = {name: forms(row) for name, row in CHATS.items()}
GENERATION = re.compile(r"\{%[-+]?\s*generation\b")
# This matches parts or a result printed as Python prints them, or JSON text quoted once more.
GARBLED = re.compile(r"'type': '(text|thinking)'|\\\"place\\\"")
REASONING_TAG = re.compile(r"</?think>|<\|channel>thought|<channel\|>|\s")
REASONING_BLOCK = re.compile(r"<think>.*?</think>|\s", re.DOTALL)


@dataclass
class Text:
    """A rendering, and for each of its characters whether it is trained."""

    text: str
    trained: list[bool]

    def __str__(self) -> str:
        edges = zip([False, *self.trained], [*self.trained, False], [*self.text, ""], strict=True)
        return "".join(("⟧⟦"[now] if now != before else "") + character for before, now, character in edges)


@dataclass
class TemplateOutcome:
    """What became of the chats under one template."""

    faults: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    masked: dict[str, Text] = field(default_factory=dict)
    is_declared: bool = False


def make_model(folder: Path) -> Path:
    """Writes a config, and a tokenizer with a token for each byte, so that masks can be read as text."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    tokenizer.add_special_tokens(list(TOKENS.values()))
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENS))
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, vocab_size=258)
    config = dict(model_type="llama", architectures=["LlamaForCausalLM"], max_position_embeddings=65536, **sizes)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def ours(model: Path, template: Path, names: list[str], masked: bool) -> tuple[dict[str, Text], dict[str, str]]:
    """Returns the chats that are accepted, and the reason for each that is not."""
    data, names = model.parent / f"{template.stem}.jsonl", list(names)
    refused: dict[str, str] = {}
    flags = dict(model_name_or_path=model, chat_template_path=template, dataset_name=data, assistant_only_loss=masked)
    command = [BINARY, "plan", "--json", "--show_rows", "99", "--max_length", "None", "--dataset_num_proc", "1"]
    command += flag_words(flags)
    while names:
        data.write_text("".join(as_json(CHATS[name]) + "\n" for name in names), encoding="utf-8")
        done = subprocess.run(command, text=True, capture_output=True, timeout=60)
        if done.returncode == 0:
            return dict(zip(names, map(decode, json.loads(done.stdout)["train"]["rows"]), strict=True)), refused
        if not (line := re.search(r"\.jsonl: line (\d+)", done.stderr)):
            raise RunFailed(f"{template.stem}: {done.stderr.strip()}")
        refused[names.pop(int(line[1]) - 1)] = done.stderr.strip()
    return {}, refused


def decode(row: Row) -> Text:
    tokens = [SPELLINGS[token] for token in row["input_ids"]]
    labels = [label for token, label in zip(tokens, row["labels"], strict=True) for _ in token]
    data = b"".join(tokens)
    # A character is trained if its first byte is. Its other UTF-8 bytes begin with the bits 10.
    trained = [label != -100 for byte, label in zip(data, labels, strict=True) if byte >> 6 != 0b10]
    return Text(data.decode(), trained)


def theirs(source: str, row: Row, masked: bool = False, prompt: bool = False) -> Text | None:
    """Returns what transformers renders, or None if the template refuses the row."""
    arguments = dict(tools=row.get("tools"), **TOKENS, **row.get("chat_template_kwargs", {}))
    arguments |= dict(chat_template=source, return_assistant_tokens_mask=masked, add_generation_prompt=prompt)
    try:
        texts, spans = chat_template_utils.render_jinja_template([row["messages"]], **arguments)
    except Exception:
        return None
    trained = [any(start <= at < end for start, end in spans[0]) for at in range(len(texts[0]))] if masked else []
    return Text(texts[0], trained)


def is_whole(row: Row, text: str) -> bool:
    """Whether a rendering holds all that the row says, earlier turns' reasoning aside, with nothing garbled."""
    sentinels = {word for word in SENTINEL.findall(as_json(row)) if not word.startswith("Old")}
    # A tool's name is in its call too, so its definition is known by the description.
    has_tools = "tools" not in row or "s tide" in text
    return all(word in text for word in sentinels) and has_tools and not GARBLED.search(text)


def could_be_whole(source: str, name: str) -> bool:
    """Tags are no form of reasoning for a template that does not know them, nor is a part that it prints as JSON."""
    for form in FORMS[name]:
        adds_tags = "<think>" in as_json(form) and "<think>" not in as_json(CHATS[name]) + source
        rendered = None if adds_tags else theirs(source, form)
        if rendered and is_whole(CHATS[name], rendered.text) and '"thinking": "Why' not in rendered.text:
            return True
    return False


def mask_fault(source: str, row: Row, plain: str, got: Text) -> str | None:
    """Checks an inferred mask by rules that need no knowledge of the template."""
    if not REASONING_BLOCK.sub("", got.text).startswith(REASONING_BLOCK.sub("", plain)):
        return "the text differs in more than reasoning blocks and a last token"
    words = [word for word in SENTINEL.finditer(got.text) if not word[0].startswith("Def")]
    for word in words:
        if set(got.trained[word.start() : word.end()]) != {word[0].startswith(ASSISTANT_SENTINELS)}:
            return f"{word[0]} is on the wrong side of the mask"
    end = len(got.trained) - got.trained[::-1].index(True)
    if not got.text[words[-1].end() : end].strip():
        return "nothing that is trained ends the last turn"
    replies = [index for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    return next(filter(None, (prompt_fault(source, row, index, got) for index in replies)), None)


def prompt_fault(source: str, row: Row, index: int, got: Text) -> str | None:
    """From the text before it, a reply's training starts where transformers' prompt for it ends."""
    prompt = theirs(source, row | {"messages": row["messages"][:index]}, prompt=True)
    if prompt is None:
        return f"transformers has no prompt for message {index + 1}"
    before = [word for word in SENTINEL.findall(prompt.text) if not word.startswith("Def")][-1]
    # Gemma 4 writes the text beside a call after the result, and goes on with the same turn.
    if before.startswith(ASSISTANT_SENTINELS):
        return None
    start = got.text.index(before)
    lead = REASONING_TAG.sub("", got.text[start : got.trained.index(True, start)])
    wanted = REASONING_TAG.sub("", prompt.text[prompt.text.index(before) :])
    # After a result, a template may write a header that its prompt leaves out.
    if lead == wanted or (before.startswith("Res") and lead.startswith(wanted)):
        return None
    return f"message {index + 1} follows {lead!r}, and its prompt is {wanted!r}"


def check_template(model: Path, path: Path) -> TemplateOutcome:
    source = path.read_text(encoding="utf-8")
    outcome = TemplateOutcome(is_declared=bool(GENERATION.search(source)))
    accepted, refused = ours(model, path, list(CHATS), masked=False)
    outcome.masked, unmasked = ours(model, path, list(accepted), masked=True)
    outcome.counts.update(rendered=len(accepted), refused=len(refused), unmasked=len(unmasked))

    def fault(name: str, what: str) -> None:
        outcome.faults.append(f"{path.stem}, {name}: {what}")

    for name, reason in refused.items():
        if could_be_whole(source, name):
            fault(name, f"a form of it renders whole, but it is refused: {reason}")
    for name, reason in unmasked.items():
        if "--assistant_only_loss" not in reason:
            fault(name, f"it is refused only under assistant-only loss: {reason}")
    for name, got in accepted.items():
        matches = (form for form in FORMS[name] if (other := theirs(source, form)) and other.text == got.text)
        form, masked = next(matches, None), outcome.masked.get(name)
        if form is None:
            fault(name, f"transformers renders no form of it as {got.text[-400:]!r}")
        elif not is_whole(CHATS[name], got.text):
            fault(name, f"content is lost or garbled in {got.text[-400:]!r}")
        elif masked and outcome.is_declared:
            wanted = theirs(source, form, masked=True)
            if masked != wanted:
                fault(name, f"the mask is {str(masked)[-400:]!r}, not {str(wanted)[-400:]!r}")
        elif masked and (wrong := mask_fault(source, form, got.text, masked)):
            fault(name, f"{wrong}: {str(masked)[-400:]!r}")
    return outcome


def compare_with_marked(tally: Tally, name: str, stock: TemplateOutcome, marked: TemplateOutcome) -> int:
    """TRL's version with markers is a second opinion, wherever it writes the same text. Returns how often."""
    compared = 0
    for chat, got in stock.masked.items():
        wanted = marked.masked.get(chat)
        if wanted is None or wanted.text != got.text:
            continue
        # Where the prompt closes the reasoning block, TRL leaves a turn's reasoning untrained. We train it.
        if all(wanted.trained[word.start()] for word in re.finditer("Why", got.text)):
            # The space after LLaVA's end token may fall on either side.
            mine, other = (str(text).replace("</s> ⟧", "</s>⟧ ") for text in (got, wanted))
            tally.expect(mine == other, f"{name}, {chat}: {mine[-400:]!r}, and TRL's {other[-400:]!r}", quiet=True)
            compared += 1
    return compared


def fix_clock() -> None:
    """Both sides print the same date, even if the check runs past midnight."""
    os.environ["SOURCE_DATE_EPOCH"] = str(int(NOW.timestamp()))
    mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: NOW)).start()
    transformers.logging.set_verbosity_error()


def trl_templates() -> list[Path]:
    # Importing TRL would import torch.
    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin
    return sorted(Path(trl.origin).parent.glob("chat_templates/*.jinja"))


def hub_template(model: str, folder: Path) -> Path:
    files = Path(snapshot_download(model, allow_patterns=["chat_template.jinja", "tokenizer_config.json"]))
    if (files / "chat_template.jinja").exists():
        source = (files / "chat_template.jinja").read_text(encoding="utf-8")
    else:
        source = json.loads((files / "tokenizer_config.json").read_text(encoding="utf-8"))["chat_template"]
    path = folder / f"{Path(model).name}.jinja"
    path.write_text(source, encoding="utf-8")
    return path


def sample_templates(paths: list[Path]) -> list[Path]:
    """A sample keeps each stock template together with its version with markers."""
    stems = sample(sorted({path.stem.removesuffix("_training") for path in paths}), 16, "templates")
    return [path for path in paths if path.stem.removesuffix("_training") in stems]


def main() -> None:
    with scratch() as folder:
        all_paths = [Path(name) for name in sys.argv[1:]]
        all_paths = all_paths or [*trl_templates(), *(hub_template(model, folder) for model in HUB_MODELS)]
        paths = sample_templates(all_paths)
        unmarked = [path for path in all_paths if not GENERATION.search(path.read_text(encoding="utf-8"))]
        os.environ["SHARDTUNE_CACHE"] = str(folder / "cache")
        with ProcessPoolExecutor(len(os.sched_getaffinity(0)), initializer=fix_clock) as pool:
            results = pool.map(partial(check_template, make_model(folder / "model")), paths)
            outcomes = dict(zip((path.stem for path in paths), results, strict=True))

    tally = Tally()
    counts = Counter[str]()
    for name, outcome in outcomes.items():
        tally.expect(not outcome.faults, "\n     ".join(outcome.faults), quiet=True)
        counts += outcome.counts
        if not outcome.is_declared and (marked := outcomes.get(f"{name}_training")):
            counts["marked"] += compare_with_marked(tally, name, outcome, marked)
    print(f"{len(paths)} templates, {len(CHATS)} chats: {counts['rendered']} rendered, {counts['refused']} refused")
    print(f"assistant-only loss refuses {counts['unmasked']} more; {counts['marked']} masks were compared with TRL's")
    for kind, group in [("templates", all_paths), ("templates without markers", unmarked)]:
        tried = {path.stem: outcomes[path.stem] for path in group if path in paths}
        failing = [name for name, outcome in tried.items() if outcome.counts["unmasked"] or not outcome.masked]
        working = f"{len(tried) - len(failing)} of {len(tried)} {kind}"
        claim = f"assistant-only loss takes every chat that is rendered on {working}"
        # The share is of the whole group, so that a sample fails only if the whole would.
        holds = len(group) - len(failing) >= MIN_SHARE_MASKED * len(group)
        tally.expect(holds, " ".join([claim, *(f"-{name}" for name in failing)]))
    tally.exit()


if __name__ == "__main__":
    main()
