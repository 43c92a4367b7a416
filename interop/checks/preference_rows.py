"""Preference rows have the ids, labels and order of TRL's DPO and KTO trainers, with SmolLM2's real tokenizer.

python -m checks.preference_rows [dpo] [kto]
"""

import json
import os
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import trl

from support.chats import Row, chat, text, tool_chat, turn, write_rows
from support.harness import BINARY, Tally, flag_words, run, sample
from support.prepared_rows import STOCK_TEMPLATES, as_trained, load, load_tokenizer, run_checks

Flags = dict[str, Any]
# A name, the rows for shardtune, and the same rows in a form that TRL reads.
Case = tuple[str, list[Row], list[Row]]

ROWS_PER_STEP = 6
# This template writes tools, and reads `enable_thinking`.
TOOL_TEMPLATE = STOCK_TEMPLATES / "qwen3.jinja"


def paired_cases(rng: random.Random) -> Iterator[Case]:
    # Pairs are split in groups of a thousand, and these fill more than one.
    strings = [dict(prompt=text(rng), chosen=text(rng), rejected=text(rng)) for _ in range(1010)]
    strings += [
        dict(prompt="Same", chosen=" yes", rejected=" yes<|im_end|>"),
        dict(prompt="A", chosen="", rejected="b"),
    ]
    yield "strings", strings, strings
    joined = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in strings[-60:]]
    yield "implicit strings", joined, joined

    chats = [(chat(rng), turn("assistant", text(rng))) for _ in range(60)]
    explicit: list[Row] = [dict(prompt=turns[:-1], chosen=turns[-1:], rejected=[other]) for turns, other in chats]
    yield "messages", explicit, explicit
    implicit: list[Row] = [dict(chosen=turns, rejected=[*turns[:-1], other]) for turns, other in chats]
    implicit += [dict(chosen=turns, rejected=turns + turns[-2:]) for turns, _ in chats[:3]]
    yield "implicit messages", implicit, implicit
    quoted = [row | dict(prompt=row["chosen"][0]["content"], messages=row["chosen"]) for row in implicit]
    yield "UltraFeedback", quoted, implicit
    openai = [
        dict(input=dict(messages=row["prompt"]), preferred_output=row["chosen"], non_preferred_output=row["rejected"])
        for row in explicit
    ]
    yield "OpenAI", openai, explicit

    calls = []
    for _ in range(20):
        row = tool_chat(rng)
        question, call = row["messages"][:2]
        context = dict(tools=json.dumps(row["tools"]), chat_template_kwargs=dict(enable_thinking=rng.random() < 0.5))
        calls.append(dict(prompt=[question], chosen=[call], rejected=row["messages"][-1:], **context))
    yield "tools", calls, calls


def labelled_cases(rng: random.Random) -> Iterator[Case]:
    strings = [dict(prompt=text(rng), completion=text(rng), label=rng.random() < 0.7) for _ in range(61)]
    yield "labelled strings", strings, strings
    chats: list[Row] = [dict(messages=chat(rng), label=rng.random() < 0.4) for _ in range(61)]
    split = [dict(prompt=row["messages"][:-1], completion=row["messages"][-1:], label=row["label"]) for row in chats]
    yield "labelled messages", split, split
    yield "labelled chats", chats, split


def plan(command: str, model: Path, flags: Flags) -> Any:
    words = flag_words(flags | dict(model_name_or_path=model, num_processes=1, show_rows=10**6))
    printed = run([BINARY, "plan", command, "--json", *words])
    return next(json.loads(line) for line in printed.splitlines() if line.startswith("{"))


def prepared_by_trl(command: str, model: Path, path: Path, template: Path | None, flags: Flags) -> Any:
    tokenizer = load_tokenizer(model)
    if template:
        tokenizer.chat_template = template.read_text()
    config, trainer = (trl.DPOConfig, trl.DPOTrainer) if command == "dpo" else (trl.KTOConfig, trl.KTOTrainer)
    args = config(output_dir=str(model.parent / "trl"), use_cpu=True, bf16=False, report_to="none", **flags)
    rows = load(path)
    return trainer(str(model), args=args, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)


def collated(batch: Any, prefix: str = "") -> tuple[list[int], list[int], list[int]]:
    """Joins the unpadded sequences of a batch as the documents of one row."""
    ids, labels, lengths = [], [], []
    columns = (batch[prefix + name].tolist() for name in ("input_ids", "attention_mask", "completion_mask"))
    for tokens, attended, trained in zip(*columns, strict=True):
        length = sum(attended)
        ids += tokens[:length]
        labels += [token if is_trained else -100 for token, is_trained in zip(tokens, trained, strict=True)][:length]
        lengths.append(length)
    return as_trained(ids, labels, lengths)


def compare(tally: Tally, what: str, shown: Any, batches: list[Any]) -> None:
    """`batches` have one of TRL's rows each."""
    got = [(row["input_ids"], row["labels"], [part["tokens"] for part in row["documents"]]) for row in shown["rows"]]
    wanted = [collated(batch) for batch in batches]
    agreeing = len(os.path.commonprefix([got, wanted]))
    tally.expect(got == wanted, f"{what}: the first {agreeing} of {len(got)} rows agree; TRL has {len(wanted)}")
    if "label" not in batches[0]:
        return
    labels = [row["documents"][0]["answer"] == "desirable" for row in shown["rows"]]
    tally.expect(labels == [bool(batch["label"]) for batch in batches], f"{what}: labels", quiet=True)
    # The plan does not show KL documents. Under truncation their sizes depend on which answer each one has.
    kl = [label for batch in batches for label in collated(batch, "KL_")[1]]
    counts = [shown["statistics"][name] for name in ("kl_tokens", "kl_targets")]
    tally.expect(counts == [len(kl), len(kl) - kl.count(-100)], f"{what}: KL documents", quiet=True)


def check(command: str, tally: Tally, rng: random.Random, model: Path) -> None:
    cases = list(paired_cases(rng))
    flag_sets: list[Flags] = [dict(max_length=None), dict(max_length=96)]
    if command == "dpo":
        flag_sets.append(dict(max_length=48, truncation_mode="keep_end"))
    else:
        cases += labelled_cases(rng)
    for kind, rows, for_trl in sample(cases, 4, f"kinds of row for {command}"):
        path = write_rows(model.parent / f"{command} {kind}.jsonl", rows)
        trl_path = write_rows(path.with_suffix(".trl.jsonl"), for_trl)
        template = TOOL_TEMPLATE if kind == "tools" else None
        for chosen in sample(flag_sets, 1, f"sets of flags for {kind}"):
            flags = chosen | dict(per_device_train_batch_size=ROWS_PER_STEP, seed=rng.randrange(2**31))
            if template and flags["max_length"]:
                flags["max_length"] += 300
            what = f"{command}, {kind}, {chosen}"
            with tally.attempt(what):
                inputs = dict(dataset_name=path, eval_dataset_name=path, eval_strategy="epoch")
                ours = plan(command, model, flags | inputs | (dict(chat_template_path=template) if template else {}))
                theirs = prepared_by_trl(command, model, trl_path, template, flags)
                for split, prepared in (("train", theirs.train_dataset), ("eval", theirs.eval_dataset)):
                    compare(tally, f"{what}, {split}", ours[split], [theirs.data_collator([row]) for row in prepared])


def main() -> None:
    run_checks({command: partial(check, command) for command in ("dpo", "kto")})


if __name__ == "__main__":
    main()
