"""Each family's tokenizer files and stock template give the ids and labels that AutoTokenizer and TRL give."""

import json
import os
import random
import subprocess
from pathlib import Path
from typing import Any

import transformers
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id, get_training_chat_template

from support.chats import Row, chat, text, tool_chat, write_rows
from support.family_tokenizers import MARKED_WORDS, MODELS
from support.harness import BINARY, FIXTURES, Tally, flag_words, run_seed, sample, scratch
from support.prepared_rows import STOCK_TEMPLATES, as_trained, compare, ours, templated

FLAGS = dict(max_length=None, allow_lost_content=True)
# TRL's version of this template with markers also ends the last turn with another token.
REWRITTEN_BY_TRL = "olmo3_instruct_v3"


def write_config(case: str, model: Path) -> None:
    """Writes a parity case's config, with room for any of the vocabularies and rows."""
    config = json.loads((FIXTURES / case / "model/config.json").read_text())
    settings = config.get("text_config", config)
    settings |= {key: 2**17 for key in settings if key.startswith(("vocab_size", "max_position_embeddings"))}
    (model / "config.json").write_text(json.dumps(config))


def check_texts(tally: Tally, rng: random.Random, model: Path, tokenizer: Any) -> None:
    texts = [MARKED_WORDS, *(text(rng) for _ in range(30))]
    data = write_rows(model / "texts.jsonl", [{"text": line} for line in texts])
    wanted = [as_trained(ids, ids) for ids in tokenizer([line + tokenizer.eos_token for line in texts]).input_ids]
    compare(tally, f"{model.name}, texts", ours(model, dataset_name=data, **FLAGS), wanted)


def check_chats(tally: Tally, rng: random.Random, model: Path, tokenizer: Any, has_markers: bool) -> None:
    rows: list[Row] = [*({"messages": chat(rng)} for _ in range(12)), *(tool_chat(rng) for _ in range(4))]
    stock = tokenizer.chat_template
    templates = [(stock, False)]
    if has_markers:
        templates.append((get_training_chat_template(tokenizer, require_prefix_preservation=False) or stock, True))
    for template, masked in templates:
        wanted = [(row, tokens) for row in rows if (tokens := templated(tokenizer, template, row, masked))]
        data = write_rows(model / "chats.jsonl", [row for row, _ in wanted])
        got = ours(model, dataset_name=data, assistant_only_loss=masked, **FLAGS)
        compare(tally, f"{model.name}, {'replies' if masked else 'chats'}", got, [tokens for _, tokens in wanted])


def check_end_of_turn(tally: Tally, rng: random.Random, model: Path, tokenizer: Any) -> None:
    data = write_rows(model / "exchange.jsonl", [{"messages": chat(rng)[-2:]}])
    command = [BINARY, "plan", "--json", *flag_words(dict(model_name_or_path=model, dataset_name=data, **FLAGS))]
    got = json.loads(subprocess.check_output(command, timeout=300))["train"]["end_of_turn_id"]
    wanted = get_chat_template_end_of_turn_token_id(tokenizer)
    tally.expect(got is not None and got == wanted, f"{model.name}: a turn ends with id {got}, and in TRL {wanted}")


def main() -> None:
    tally, rng = Tally(), random.Random(run_seed())
    transformers.logging.set_verbosity_error()
    with scratch() as folder:
        os.environ["SHARDTUNE_CACHE"] = str(folder / "cache")
        for case, write_tokenizer, template in sample(MODELS, 3, "models"):
            name = template or case
            with tally.attempt(name):
                model = folder / name
                write_tokenizer(model, (STOCK_TEMPLATES / f"{template}.jinja").read_text("utf-8") if template else "")
                write_config(case, model)
                tokenizer = transformers.AutoTokenizer.from_pretrained(model)
                check_texts(tally, rng, model, tokenizer)
                if tokenizer.chat_template:
                    check_chats(tally, rng, model, tokenizer, has_markers=template not in (None, REWRITTEN_BY_TRL))
                    check_end_of_turn(tally, rng, model, tokenizer)
    tally.exit()


if __name__ == "__main__":
    main()
