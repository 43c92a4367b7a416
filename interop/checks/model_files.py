"""Each way that a model is stored comes through training at learning rate 0 unchanged, and so does its tokenizer."""

import itertools
import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from reference.check_case import load, logged_steps
from reference.make_case import make_case
from support.harness import Tally, run_seed, scratch, sft, write_texts
from support.synthetic import write_opt_350m

DTYPES = ["float32", "float16", "bfloat16"]
TEXTS = ["Hello  world,  42 2048!\n\n", " It's nai\u0308ve 数据 🙂", "a</s>b<pad> <|endoftext|> c", "\t\r\n x"]


def save_safetensors(model: Any, out: Path, shard_size: str) -> None:
    model.save_pretrained(out, max_shard_size=shard_size)


def save_bin(model: Any, out: Path, zipped: bool, shards: int) -> None:
    """Saves the tied head beside the embedding, as older checkpoints have it."""
    model.config.save_pretrained(out)
    tensors = list(model.state_dict().items())
    weight_map: dict[str, str] = {}
    for shard in range(shards):
        name = "pytorch_model.bin" if shards == 1 else f"pytorch_model-{shard + 1:05}-of-{shards:05}.bin"
        torch.save(dict(tensors[shard::shards]), out / name, _use_new_zipfile_serialization=zipped)
        weight_map |= {key: name for key, _ in tensors[shard::shards]}
    if shards > 1:
        (out / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


FORMATS: dict[str, Callable[[Any, Path], None]] = {
    "safetensors": partial(save_safetensors, shard_size="1GB"),
    "sharded safetensors": partial(save_safetensors, shard_size="50KB"),
    "zip": partial(save_bin, zipped=True, shards=1),
    "legacy": partial(save_bin, zipped=False, shards=1),
    "sharded zip": partial(save_bin, zipped=True, shards=3),
}


def pass_through(model: Path, data: Path, out: Path, dtype: str = "float32", **flags: object) -> None:
    sft(num_processes=3, model_name_or_path=model, dataset_name=data, output_dir=out, dtype=dtype, max_length=48,
        learning_rate=0, max_steps=1, logging_steps=1, save_strategy="no", **flags)  # fmt: skip


def check_weights(case: Path, form: str, stored: str, exported: str, folder: Path, tally: Tally) -> None:
    source, out = folder / "source", folder / "out"
    shutil.copytree(case / "model", source, ignore=shutil.ignore_patterns("*.safetensors"))
    model = load(case / "model", getattr(torch, stored))
    FORMATS[form](model, source)
    pass_through(source, case / "train.jsonl", out, exported)
    got = hf.AutoModelForCausalLM.from_pretrained(out, dtype="auto").state_dict()
    want = model.to(getattr(torch, exported)).state_dict()
    same = got.keys() == want.keys() and all(got[k].dtype == want[k].dtype and got[k].equal(want[k]) for k in want)
    tally.expect(same, f"{form} in {stored}, exported in {exported}")


def check_tokenizer(source: Path, name: str, folder: Path, tally: Tally) -> None:
    pass_through(source, write_texts(folder / "train.jsonl", TEXTS), folder / "out")
    theirs, ours = (hf.AutoTokenizer.from_pretrained(path) for path in (source, folder / "out"))
    rows = theirs([text + theirs.eos_token for text in TEXTS]).input_ids
    trained = logged_steps(folder / "out")[0]["num_tokens"]
    tally.expect(trained == sum(map(len, rows)), f"{name}: training saw as many tokens as transformers makes")
    tally.expect(dict(ours(TEXTS)) == dict(theirs(TEXTS)), f"{name}: the export gives the same ids")
    tally.expect(ours.batch_decode(rows) == theirs.batch_decode(rows), f"{name}: and decodes them alike")
    tally.expect(ours.special_tokens_map == theirs.special_tokens_map, f"{name}: with the same special tokens")
    carried = all((folder / "out" / f).read_bytes() == (source / f).read_bytes() for f in ("vocab.json", "merges.txt"))
    tally.expect(carried, f"{name}: and has the source's vocabulary files")
    # A reader of those files alone finds the same tokens.
    (folder / "out" / "tokenizer.json").unlink()
    legacy = type(theirs).from_pretrained(folder / "out")
    tally.expect(legacy.get_vocab() == ours.get_vocab(), f"{name}: which agree with tokenizer.json")


def main() -> None:
    hf.logging.disable_progress_bar()
    tally = Tally()
    with scratch() as case:
        make_case("llama3", run_seed(), True, case)
        for (form, stored), exported in zip(itertools.product(FORMATS, DTYPES), itertools.cycle([*DTYPES, "float32"])):
            with scratch() as folder, tally.attempt(f"{form} in {stored}"):
                check_weights(case, form, stored, exported, folder, tally)
    with scratch() as source:
        write_opt_350m(source, layers=1, hidden_size=32)
        with scratch() as folder, tally.attempt("OPT's tokenizer"):
            check_tokenizer(source, "OPT's vocab.json and merges.txt", folder, tally)
        (source / "special_tokens_map.json").unlink()
        (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Qwen2Tokenizer"}))
        with scratch() as folder, tally.attempt("Qwen's tokenizer"):
            check_tokenizer(source, "the same files under Qwen's class", folder, tally)
    tally.exit()


if __name__ == "__main__":
    main()
