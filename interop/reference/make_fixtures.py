"""Writes the committed files that `cargo test` reads, so that it needs no Python.

    cargo xtask fixtures [FAMILY...]

With names, it writes only the parity cases of those families.
"""

import json
import shutil
import sys
from collections import OrderedDict
from functools import partial
from pathlib import Path

import pyarrow
import pyarrow.parquet
import torch
import transformers as hf

from reference.check_case import load
from reference.families import FAMILIES
from reference.float64_loop import greedy
from reference.make_case import PROMPT, make_case
from reference.redrawing import redraw_until_clear
from reference.wrappers import copy_carried
from support.harness import FIXTURES, REPOSITORY, named_parts


def write_parity_case(name: str) -> None:
    """Writes a family's odd-sized case. To halve its size, it starts from 16-bit weights and ends in float32."""
    family, case = FAMILIES[name], FIXTURES / name
    shutil.rmtree(case, ignore_errors=True)
    dtype = getattr(torch, family.fixture_dtype)
    make = partial(make_case, name, odd=True, out=case, dtype=dtype, keep_casts=family.fixture_keeps_casts)
    expected = redraw_until_clear(make, family.fixture_seed)
    load(case / "final", torch.float32).save_pretrained(case / "final")
    (case / "final" / "generation_config.json").unlink()
    if "carried" in expected:
        copy_carried(case / "model", case / "final", expected["carried"])
    write_completion(case)


def write_completion(case: Path) -> None:
    prompt = hf.AutoTokenizer.from_pretrained(case / "model")(PROMPT).input_ids
    completion = dict(prompt=PROMPT) | greedy(load(case / "model", torch.float32), prompt, 24)
    (case / "greedy.json").write_text(json.dumps(completion) + "\n")


def write_torch_files(out: Path) -> None:
    """Writes the same state dict in each of torch.save's forms. Its values count up, so a test knows them."""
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
    state._metadata = {"": {"version": 1}}  # type: ignore[attr-defined]  # Module.state_dict() sets this.
    torch.save(state, out / "zip.bin")
    torch.save(state, out / "legacy.bin", _use_new_zipfile_serialization=False)
    torch.save(dict(state), out / "protocol4.bin", pickle_protocol=4)
    torch.save({"model": state, "epoch": 1}, out / "nested.bin")


def write_data_files(out: Path) -> None:
    """Writes the same three texts in the binary forms, as other programs write them."""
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


def main() -> None:
    hf.logging.disable_progress_bar()
    for name in named_parts(FAMILIES):
        write_parity_case(name)
    if not sys.argv[1:]:
        write_data_files(FIXTURES / "data")
        write_torch_files(REPOSITORY / "crates/hub/src/tests/fixtures")


if __name__ == "__main__":
    main()
