"""Compares the ids and labels that shardtune prepares with those of TRL and transformers."""

import json
import logging
import os
import random
import subprocess
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from support.chats import Row, make_chat_model
from support.harness import BINARY, RunFailed, Tally, flag_words, named_parts, run_seed, scratch

STOCK_TEMPLATES = Path(trl.__file__).parent / "chat_templates"

# A row as both sides are compared: ids, labels, and the length of each document.
Tokens = tuple[list[int], list[int], list[int]]


def load_tokenizer(model: Path) -> Any:
    """The generic class splits text as tokenizer.json says; GPT2Tokenizer would drop its digit splitter."""
    return transformers.TokenizersBackend.from_pretrained(model)


def load(path: Path) -> Any:
    return datasets.load_dataset("json", data_files=str(path), split="train", cache_dir=str(path.parent / "arrow"))


def as_trained(ids: list[int], labels: list[int], lengths: list[int] | None = None) -> Tokens:
    """No token predicts a document's first, so its label does not matter."""
    labels, start = list(labels), 0
    for length in lengths or [len(ids)]:
        labels[start] = -100
        start += length
    return ids, labels, lengths or [len(ids)]


def ours(model: Path, **flags: object) -> list[Tokens]:
    """Returns the training rows that `shardtune plan` shows."""
    words = flag_words(flags | dict(model_name_or_path=model, show_rows=10**6))
    command = [BINARY, "plan", "--json", *words]
    done = subprocess.run(command, text=True, capture_output=True, timeout=300)
    if done.returncode != 0:
        raise RunFailed(done.stderr.strip())
    rows = json.loads(done.stdout)["train"]["rows"]
    return [(row["input_ids"], row["labels"], [part["tokens"] for part in row["documents"]]) for row in rows]


def compare(tally: Tally, what: str, got: list[Tokens], wanted: list[Tokens], quiet: bool = False) -> None:
    for number, (a, b) in enumerate(zip(got, wanted, strict=False)):
        for name, mine, other in zip(("ids", "labels", "documents"), a, b, strict=True):
            if mine != other:
                at = len(os.path.commonprefix([mine, other]))
                tally.expect(False, f"{what}: row {number}, {name} from {at}: {mine[at:][:8]} for {other[at:][:8]}")
                return
    tally.expect(len(got) == len(wanted) > 0, f"{what}: {len(got)} rows, TRL has {len(wanted)}", quiet)


def templated(tokenizer: Any, template: str, row: Row, masked: bool) -> Tokens | None:
    """Returns what TRL makes of a row, or None if the template refuses it."""
    arguments = dict(tools=row.get("tools"), chat_template=template, **row.get("chat_template_kwargs", {}))
    try:
        out = tokenizer.apply_chat_template(row["messages"], return_assistant_tokens_mask=masked, **arguments)
    except Exception:
        return None
    ids = out["input_ids"]
    mask = out["assistant_masks"] if masked else [1] * len(ids)
    labels = [one if bit else -100 for one, bit in zip(ids, mask, strict=True)]
    return as_trained(ids, labels) if any(mask) else None


def run_checks(checks: Mapping[str, Callable[[Tally, random.Random, Path], None]]) -> None:
    """Runs the checks that the command line names, on one model and with a cache of their own."""
    seed = run_seed()
    tally = Tally()
    torch.manual_seed(seed)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    logging.getLogger("trl").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", FutureWarning)
    with scratch() as folder:
        os.environ["SHARDTUNE_CACHE"] = str(folder / "cache")
        datasets.config.HF_DATASETS_CACHE = folder / "arrow"
        model = make_chat_model(folder / "model")
        for name in named_parts(checks):
            with tally.attempt(name):
                checks[name](tally, random.Random(seed), model)
    tally.exit()
