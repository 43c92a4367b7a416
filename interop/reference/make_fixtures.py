"""Write the small files that `cargo test` holds, so that it needs no Python.

make_fixtures.py REPOSITORY
"""

import json
import shutil
import sys
from collections import OrderedDict
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch
import transformers as hf

from reference.check_case import load
from reference.make_case import FAMILIES, PROMPT, greedy, make_case


def write_parity_cases(out: Path) -> None:
    """An odd-sized case per family, in half the room: it starts from 16-bit weights and ends in float32."""
    for seed, family in enumerate(FAMILIES):
        case = out / family
        shutil.rmtree(case, ignore_errors=True)
        make_case(family, seed, True, case, torch.float16 if family.startswith(("opt", "gpt")) else torch.bfloat16)
        load(case / "final", torch.float32).save_pretrained(case / "final")
        (case / "final" / "generation_config.json").unlink()
        write_completion(case)


def write_completion(case: Path) -> None:
    prompt = hf.AutoTokenizer.from_pretrained(case / "model")(PROMPT).input_ids
    completion = dict(prompt=PROMPT) | greedy(load(case / "model", torch.float32), prompt, 24)
    (case / "greedy.json").write_text(json.dumps(completion) + "\n")


def write_torch_files(out: Path) -> None:
    """The same state dict in each of torch.save's forms. Its values count up, so a test knows them."""
    out.mkdir(parents=True, exist_ok=True)
    counting = torch.arange(24, dtype=torch.float32)
    state = OrderedDict(
        single=counting.view(4, 6),
        half=counting.half().view(2, 3, 4),
        brain=torch.nn.Parameter(counting.bfloat16()),
        tail=counting[20:],
        transposed=counting.view(4, 6).T,
        scalar=counting[7],
        mask=torch.ones(3, dtype=torch.bool),
    )
    state._metadata = {"": {"version": 1}}  # type: ignore[attr-defined]  # as Module.state_dict() sets it
    torch.save(state, out / "zip.bin")
    torch.save(state, out / "legacy.bin", _use_new_zipfile_serialization=False)
    torch.save(dict(state), out / "protocol4.bin", pickle_protocol=4)
    torch.save({"model": state, "epoch": 1}, out / "nested.bin")


def write_data_files(out: Path) -> None:
    """The same three texts in the binary forms, as other programs write them."""
    out.mkdir(parents=True, exist_ok=True)
    texts = ["green stone, 42", "the café; don't", 'a "layer" of 数据']
    pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2, 3], "text": texts}), out / "texts.parquet")
    lines = {
        "texts.jsonl.gz": [json.dumps({"text": text}) for text in texts],
        "texts.csv.zst": ["text", *('"' + text.replace('"', '""') + '"' for text in texts)],
    }
    for name, content in lines.items():
        with pyarrow.output_stream(out / name) as compressed:
            compressed.write("\n".join(content).encode())


if __name__ == "__main__":
    hf.logging.disable_progress_bar()
    crates = Path(sys.argv[1]) / "crates"
    write_parity_cases(crates / "shardtune" / "tests" / "fixtures")
    write_data_files(crates / "shardtune" / "tests" / "fixtures" / "data")
    write_torch_files(crates / "hub" / "src" / "tests" / "fixtures")
