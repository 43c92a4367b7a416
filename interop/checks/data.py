"""Ids, labels, packing, order and losses are TRL's, with SmolLM2's real tokenizer.

python -m checks.data [rows] [files] [templates] [curve] [evaluation]
"""

import json
import math
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet
import torch
import transformers
import trl
from trl.chat_template_utils import get_training_chat_template
from trl.scripts.utils import DatasetMixtureConfig, get_dataset

from support.chats import Row, chat, text, tool_chat, turn, write_rows
from support.harness import Tally, read_log, sample, sft
from support.prepared_rows import (
    STOCK_TEMPLATES,
    Tokens,
    as_trained,
    compare,
    load,
    load_tokenizer,
    ours,
    run_checks,
    templated,
)

# The stock templates of the families that we train. templates.py has all the others, as text.
OUR_TEMPLATES = re.compile(
    r"llama3(_\d|_1_v2)?|mistral(_v3)?|qwen2(_5)?(_base|_v2)?|qwen3(_v2|_instruct_2507(_v2)?|_thinking_2507)?|smollm2"
)
CURVE_TOLERANCE = 1e-4
EVALUATION_TOLERANCE = 1e-5


def trainer(model: Path, rows: Any, **flags: Any) -> Any:
    settings = dict(output_dir=str(model.parent / "trl"), use_cpu=True, bf16=False, disable_tqdm=True, report_to="none")
    args = trl.SFTConfig(**settings, **flags)
    return trl.SFTTrainer(str(model), args=args, train_dataset=rows, processing_class=load_tokenizer(model))


def theirs(model: Path, rows: Any, **flags: Any) -> list[Tokens]:
    prepared = trainer(model, rows, **flags).train_dataset
    return [as_trained(row["input_ids"], row["labels"], row.get("seq_lengths")) for row in prepared]


def row_cases(rng: random.Random) -> Iterator[tuple[str, list[Row], list[dict[str, Any]]]]:
    """Yields a kind of row, rows of it, and the sets of flags to try them under."""
    packings = [dict(packing=True, packing_strategy=name, max_length=96) for name in ("bfd", "bfd_split", "wrapped")]
    shuffled = dict(shuffle_dataset=True, seed=rng.randrange(2**31))
    truncations: list[dict[str, Any]] = [{}, dict(max_length=48), dict(max_length=48, truncation_mode="keep_end")]
    assistant = dict(assistant_only_loss=True)

    texts = [{"text": text(rng, 60)} for _ in range(60)] + [{"text": ""}, {"text": "Ended<|im_end|>"}]
    yield "text", texts, [*truncations, dict(eos_token="<|endoftext|>"), shuffled]
    # TRL packs in groups of a thousand rows, and these fill more than one.
    yield "many texts", [{"text": text(rng, 50)} for _ in range(2100)], [*packings, packings[0] | shuffled]
    pairs = [{"prompt": text(rng), "completion": text(rng)} for _ in range(80)]
    yield (
        "prompt and completion",
        pairs,
        [*truncations, *packings, dict(completion_only_loss=False), truncations[1] | shuffled],
    )
    chats = [chat(rng) for _ in range(80)]
    masked = [flags | assistant for flags in truncations + packings]
    yield "messages", [{"messages": turns} for turns in chats], [{}, *masked, dict(max_length=None)]
    split = [{"prompt": turns[:-1], "completion": turns[-1:]} for turns in chats]
    yield "prompt as messages", split, [{}, assistant, assistant | dict(completion_only_loss=False), packings[0]]
    sharegpt = [{"conversations": [{"from": m["role"], "value": m["content"]} for m in turns]} for turns in chats]
    yield "ShareGPT", sharegpt, [{}]

    ids = [[rng.randrange(49152) for _ in range(rng.randint(2, 120))] for _ in range(40)]
    yield "input_ids", [{"input_ids": row} for row in ids], [truncations[1], packings[1]]
    labelled = [{"input_ids": row, "labels": [rng.choice([-100, one, 7]) for one in row]} for row in ids]
    yield "input_ids with labels", labelled, [truncations[1], packings[2]]
    names = ("completion_mask", "assistant_masks")
    with_masks = [{"input_ids": row} | {name: [rng.randint(0, 1) for _ in row] for name in names} for row in ids]
    yield "input_ids with masks", with_masks, [{}, dict(completion_only_loss=True)]


def check_rows(tally: Tally, rng: random.Random, model: Path) -> None:
    for kind, rows, flag_sets in row_cases(rng):
        path = write_rows(model.parent / f"{kind}.jsonl", rows)
        for flags in sample(flag_sets, math.ceil(len(flag_sets) / 4), f"sets of flags for {kind}"):
            with tally.attempt(f"{kind} {flags}"):
                got = ours(model, dataset_name=path, **flags)
                compare(tally, f"{kind} {flags}", got, theirs(model, load(path), **flags))


def check_files(tally: Tally, rng: random.Random, model: Path) -> None:
    """Files that `datasets` writes, its folder layouts and TRL's mixtures give the same rows."""
    folder = model.parent / "files"
    (folder / "data").mkdir(parents=True)
    template = dict(chat_template_path=str(STOCK_TEMPLATES / "qwen2_5.jinja"))
    kinds = {
        "text": [{"text": text(rng).replace("\r", ""), "id": number} for number in range(50)],
        "tools": [tool_chat(rng) for _ in range(20)] + [{"messages": chat(rng), "tools": None}],
    }
    for kind, rows in kinds.items():
        path = write_rows(folder / f"{kind}.jsonl", rows)
        wanted, table = ours(model, dataset_name=path, **template), load(path)
        for codec in sample(["snappy", "zstd", "gzip"], 1, f"codecs for {kind}"):
            pyarrow.parquet.write_table(table.data.table, folder / f"{kind}.parquet", compression=codec)
            compare(tally, f"{kind}, {codec}", ours(model, dataset_name=folder / f"{kind}.parquet", **template), wanted)
        if kind == "text":
            table.to_csv(folder / "text.csv")
            compare(tally, "text, CSV", ours(model, dataset_name=folder / "text.csv"), wanted)

    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"):
        write_rows(folder / "data" / f"{name}.jsonl", [{"text": text(rng)} for _ in range(rng.randint(20, 40))])
    for path in folder.glob("*.*"):
        path.rename(model.parent / path.name)
    loose = dict(path="json", data_files=str(model.parent / "text.jsonl"), columns=["text"])
    mixtures: list[list[Row]] = [
        [dict(path=str(folder), split="train[10%:-25%]+test[3:9]"), loose],
        [dict(path=str(folder), fraction=0.7), loose | dict(fraction=rng.uniform(0.1, 2))],
    ]
    for entries in mixtures:
        config = model.parent / "mixture.yaml"
        config.write_text(json.dumps({"datasets": entries}))
        mixed = get_dataset(DatasetMixtureConfig(datasets=list(entries)))["train"]
        compare(tally, "a mixture", ours(model, config=config), theirs(model, mixed))


def template_rows(rng: random.Random) -> list[Row]:
    reasoned = [turn("user", "Why?"), turn("assistant", "So.", reasoning_content="Hm,\nwell.\n")]
    inline = [turn("user", "And?"), turn("assistant", "<think>\nLet me see.\n</think>\n\nYes.")]
    return [
        *({"messages": chat(rng)} for _ in range(8)),
        *(tool_chat(rng) for _ in range(6)),
        {"messages": reasoned + inline + reasoned},
        {"messages": [*chat(rng), turn("user", text(rng))]},
        {"messages": chat(rng), "chat_template_kwargs": {"enable_thinking": False, "date_string": "1 May"}},
    ]


def check_templates(tally: Tally, rng: random.Random, model: Path) -> None:
    """A stock template gives TRL's ids, and under assistant-only loss the labels of TRL's version with markers."""
    tokenizer = load_tokenizer(model)
    rows = template_rows(rng)
    paths = [path for path in sorted(STOCK_TEMPLATES.glob("*.jinja")) if OUR_TEMPLATES.fullmatch(path.stem)]
    for path in sample(paths, 2, "templates"):
        tokenizer.chat_template = stock = path.read_text(encoding="utf-8")
        marked = get_training_chat_template(tokenizer, require_prefix_preservation=False)
        for template, masked in [(stock, False), (marked, True)]:
            wanted = [(row, tokens) for row in rows if (tokens := templated(tokenizer, template, row, masked))]
            data = write_rows(model.parent / "chats.jsonl", [row for row, _ in wanted])
            flags = dict(assistant_only_loss=masked, allow_lost_content=True, max_length=None)
            with tally.attempt(path.stem):
                got = ours(model, dataset_name=data, chat_template_path=path, **flags)
                compare(tally, f"{path.stem} {flags}", got, [tokens for _, tokens in wanted], quiet=True)


def check_curve(tally: Tally, rng: random.Random, model: Path) -> None:
    """Two ranks get the losses of one TRL process, packed or not. The rows are shuffled, so the order is equal too."""
    path = write_rows(model.parent / "curve.jsonl", [{"messages": chat(rng)} for _ in range(24)])
    packings: list[Row] = [dict(packing=True, packing_strategy=name) for name in ("bfd", "wrapped")]
    curves = sample([{"data_seed": rng.randrange(1000)}, *packings], 1, "loss curves")
    for number, extra in enumerate(curves):
        flags: Row = dict(assistant_only_loss=True, max_length=192, learning_rate=1e-3, num_train_epochs=2)
        flags |= extra | dict(logging_steps=1, save_strategy="no", seed=rng.randrange(1000))
        with tally.attempt(f"curve {extra}"):
            reference = trainer(model, load(path), per_device_train_batch_size=4, **flags)
            reference.remove_callback(transformers.PrinterCallback)
            reference.train()
            out = model.parent / f"curve{number}"
            ranks = dict(num_processes=2, per_device_train_batch_size=2, bf16=False)
            sft(model_name_or_path=model, dataset_name=path, output_dir=out, **ranks, **flags)
            histories = read_log(out), reference.state.log_history
            got, wanted = ([entry["loss"] for entry in history if "loss" in entry] for history in histories)
            worst = max(abs(a - b) / b for a, b in zip(got, wanted, strict=True))
            tally.expect(worst <= CURVE_TOLERANCE, f"curve {extra}: {len(got)} steps within {worst:.1e} of TRL's")


def check_evaluation(tally: Tally, rng: random.Random, model: Path) -> None:
    """Seven rows of unequal length have one loss, the mean over their targets, on any number of ranks."""
    folder = model.parent / "splits"
    folder.mkdir()
    write_rows(folder / "train.jsonl", [{"messages": chat(rng)}])
    test = write_rows(folder / "test.jsonl", [{"messages": chat(rng)} for _ in range(7)])
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    total, targets = 0.0, 0
    for ids, labels, _ in theirs(model, load(test), assistant_only_loss=True):
        count = sum(label != -100 for label in labels)
        total += reference(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * count
        targets += count
    for ranks in sample([1, 2, 8], 2, "rank counts"):
        out = model.parent / f"evaluation{ranks}"
        flags = dict(eval_strategy="epoch", eval_on_start=True, max_steps=1, bf16=False, assistant_only_loss=True)
        sft(model_name_or_path=model, dataset_name=folder, output_dir=out, num_processes=ranks, **flags)
        error = abs(read_log(out)[0]["eval_loss"] * targets / total - 1)
        tally.expect(error <= EVALUATION_TOLERANCE, f"eval_loss on {ranks} ranks is within {error:.1e} of PyTorch's")


def main() -> None:
    checks = {
        "rows": check_rows,
        "files": check_files,
        "templates": check_templates,
        "curve": check_curve,
        "evaluation": check_evaluation,
    }
    run_checks(checks)


if __name__ == "__main__":
    main()
