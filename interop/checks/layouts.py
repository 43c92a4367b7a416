"""Random folders, formats and dataset cards each give the rows of `datasets`, or a refusal that is justified.

`datasets` is asked before licences and the like are put into the folder, since it would take them for data. Where it
fails, or drops or repeats rows, its own file patterns say whether the folder has a clear training split.

    python -m checks.layouts [COUNT]
"""

import bz2
import collections
import csv
import dataclasses
import gzip
import io
import json
import logging
import lzma
import random
import re
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet
from datasets.data_files import DataFilesDict, get_data_patterns

from support.harness import BINARY, FIXTURES, Tally, run_seed, scratch

MODEL = FIXTURES / "qwen3/model"
# Extensions whose files make one split together.
FORMAT_GROUPS = [
    "jsonl json ndjson jsonl.gz json.bz2 jsonl.xz jsonl.zst jsonl.lz4 zip",
    "csv tsv csv.gz",
    "txt txt.xz",
    "parquet",
    "arrow",
    "xml",
    "tar",
]
FORMAT_GROUP = {extension: group for group in FORMAT_GROUPS for extension in group.split()}
PLAIN = "rows part-1 contest strained latest sub/more sub/deep/a b".split()
NAMED = "train train_2 my-train training.v1 sub/train0 test my.eval dev valid_1 train_eval train_schedules".split()
IN_FOLDERS = "train/a train/b train/test x_train/c training/sub/d test/a val/a train-dev/a".split()
SHARDS = [f"data/{split}-0000{shard}-of-00002" for split in ("train", "test", "train_sft") for shard in (0, 1)]
HIDDEN = ".train .cache/train __old/train sub/__tmp/a".split()
SIDE_FILES = "LICENSE LICENSE.txt requirements.txt requirements-dev.txt logo.png build.py .gitattributes".split()
# Each entry has a dataset card's reader options, and the extension and content of the file that they describe.
READER_OPTIONS: list[tuple[dict[str, Any], str, bytes]] = [
    ({"sep": "~"}, "csv", b"id~text\n1~a,b\n"),
    ({"delimiter": "\t", "quoting": 3}, "csv", b'id\ttext\n1\t"a\n2\t"b" c\n'),
    ({"names": ["id", "text"]}, "csv", b"1,a\n2,b\n"),
    ({"column_names": ["text", "id"], "header": 0}, "tsv", b"x\ty\na\t1\n"),
    ({"skiprows": 2, "header": 1}, "csv", b"x\n\ny\n\nid,text\n1,a\n"),
    ({"quotechar": "'", "skipinitialspace": True}, "csv", b"id,text\n1,  'a,''b'\n"),
    ({"encoding": "latin-1", "usecols": ["text"]}, "csv", b"text,prompt,completion\ncaf\xe9,p,c\n"),
    ({"encoding": "cp1251", "chunksize": 100}, "jsonl", b'{"text": "a \xe4\xe0"}\n'),
    ({"field": "rows"}, "json", b'{"old": [{"text": "z"}], "rows": [{"text": "a"}, {"text": "b"}]}'),
    ({"sample_by": "paragraph"}, "txt", b"a\r\nb\r\n\r\n\r\nc\n\n\n\nd\n"),
    ({"sample_by": "document"}, "txt", b"a\n\nb\r\n"),
    ({"keep_linebreaks": True, "description": "Lines."}, "txt", b"a\nb"),
]


@dataclasses.dataclass
class Layout:
    folder: Path
    rng: random.Random
    # The rows of each data file that is not hidden.
    files: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    config: str | None = None
    patterns: list[str] | None = None
    # Whether a card or patterns say which files are the data.
    is_declared: bool = False
    is_saved: bool = False

    def write(self, name: str, content: bytes) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(content)

    def add(self, stem: str, extension: str) -> None:
        """Files of one stem are copies of each other."""
        texts = [f'{stem}, "é" {row}' for row in range(1 if extension == "xml" else 2)]
        self.write(f"{stem}.{extension}", encode(texts, extension, self.rng))
        if stem not in HIDDEN:
            self.files[f"{stem}.{extension}"] = texts

    def card(self, **yaml: object) -> None:
        self.is_declared = True
        self.write("README.md", f"---\n{json.dumps({'license': 'mit', **yaml}, indent=1)}\n---\n# Rows\n".encode())


def encode(texts: list[str], extension: str, rng: random.Random) -> bytes:
    compressors: dict[str, Callable[[bytes], bytes]] = {
        "gz": gzip.compress,
        "bz2": bz2.compress,
        "xz": lzma.compress,
        "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
        "lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
    }
    kind, _, compression = extension.partition(".")
    if compression:
        return compressors[compression](encode(texts, kind, rng))
    rows = [{"id": 1, "text": text} for text in texts]
    out, table = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    match kind:
        case "json":
            return json.dumps(rows, indent=rng.choice([None, 2])).encode()
        case "jsonl" | "ndjson":
            return "".join(json.dumps(row) + "\n" for row in rows).encode()
        case "csv" | "tsv":
            lines = io.StringIO()
            writer = csv.writer(lines, delimiter="," if kind == "csv" else "\t")
            writer.writerows([rows[0].keys(), *(row.values() for row in rows)])
            return lines.getvalue().encode()
        case "parquet":
            codec = rng.choice(["none", "snappy", "gzip", "brotli", "lz4", "zstd"])
            pyarrow.parquet.write_table(table, out, compression=codec)
        case "arrow":
            options = pyarrow.ipc.IpcWriteOptions(compression=rng.choice([None, "lz4", "zstd"]))
            with rng.choice([pyarrow.ipc.new_file, pyarrow.ipc.new_stream])(out, table.schema, options=options) as ipc:
                ipc.write_table(table, max_chunksize=1)
        case "zip":
            with zipfile.ZipFile(out, "w", rng.choice([zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])) as archive:
                archive.writestr("a/last.jsonl", encode(texts[1:], "jsonl", rng))
                archive.writestr("first.jsonl", encode(texts[:1], "jsonl", rng))
        case "tar":
            with tarfile.open(fileobj=out, mode="w") as tar:
                for number, text in enumerate(texts):
                    member = tarfile.TarInfo(f"{number}.txt")
                    member.size = len(text.encode())
                    tar.addfile(member, io.BytesIO(text.encode()))
        case _:
            return "\n".join(texts).encode()
    return out.getvalue()


def by_names(layout: Layout) -> None:
    rng = layout.rng
    stems = rng.choice([PLAIN, NAMED, NAMED[:-2], IN_FOLDERS, SHARDS, PLAIN + NAMED, NAMED + IN_FOLDERS + SHARDS])
    usual = rng.choice(list(FORMAT_GROUP))
    for stem in rng.sample(stems, rng.randint(1, 5)) + rng.sample(HIDDEN, rng.randint(0, 1)):
        extension = usual if rng.random() < 0.9 or usual in ("xml", "tar") else rng.choice(list(FORMAT_GROUP)[:-2])
        layout.add(stem, extension)
        if extension == "jsonl" and rng.random() < 0.5:
            layout.add(stem, rng.choice(["csv", "parquet", "jsonl.gz"]))


def with_hazard(layout: Layout) -> None:
    """Adds a loading script, data that cannot be read, or an old copy."""
    layout.add("rows", "jsonl")
    name = layout.rng.choice([f"{layout.folder.name}.py", "more.h5", "more.lance", "more.conll", "rows.jsonl.1"])
    layout.files[name] = layout.files["rows.jsonl"] if name.startswith("rows") else ["more"]
    script = b"import datasets\n\nclass Rows(datasets.GeneratorBasedBuilder): ...\n"
    layout.write(name, script if name.endswith(".py") else encode(layout.files[name], "jsonl", layout.rng))


def by_card(layout: Layout) -> None:
    rng = layout.rng
    extension = rng.choice(["jsonl", "json.bz2", "csv", "tsv", "txt", "parquet", "arrow", "zip"])
    for stem in ["en/train", "en/test", "fr/a", "fr/b", "fr/sub/c", "fr/__old/d", ".kept/e"]:
        layout.add(stem, extension)
    forms: list[dict[str, Any]] = [
        {"data_dir": "en"},
        {"data_files": "fr/*"},
        {"data_files": "fr/**"},
        {"data_files": ["fr/b*", "none/*", f"./fr/a.{extension}"]},
        {"data_files": ["**/__old/*", ".kept/*"]},
        {"data_files": [{"split": "train", "path": ["**/[ac].*", "en/tr?in.*"]}, {"split": "test", "path": "en/te*"}]},
        {"data_dir": "fr", "data_files": "**/c*"},
    ]
    # `datasets` finds the format by the first configuration's patterns, taken from the root.
    chosen = [rng.choice(forms[:-1]), *rng.sample(forms, rng.randint(0, 2))]
    names = rng.sample(["default", "en", "n", "2023"], len(chosen))
    configs = [{"config_name": name, **form} for name, form in zip(names, chosen, strict=True)]
    if "default" not in names and rng.random() < 0.5:
        rng.choice(configs)["default"] = True
    layout.config = rng.choice([None, rng.choice(names)])
    layout.card(configs=configs)


def by_patterns(layout: Layout) -> None:
    extension = layout.rng.choice(["jsonl", "csv", "parquet"])
    for stem in PLAIN + NAMED[-2:]:
        layout.add(stem, extension)
    layout.patterns, layout.is_declared = layout.rng.sample(["*st.*", "sub/**", "train_*", "[br]*", "**/a.*"], 2), True


def by_reader_options(layout: Layout) -> None:
    settings, extension, content = layout.rng.choice(READER_OPTIONS)
    layout.write(f"rows.{extension}", content)
    layout.card(configs=[{"config_name": "default", "data_files": f"rows.{extension}", **settings}])


def with_row_counts(layout: Layout) -> None:
    """Writes what `push_to_hub` leaves, perhaps with a shard missing."""
    for stem in SHARDS[: layout.rng.randint(1, 2)]:
        layout.add(stem, "parquet")
    layout.card(
        configs=[{"config_name": "default", "data_files": [{"split": "train", "path": "data/train-*"}]}],
        dataset_info={"splits": [{"name": "train", "num_bytes": 9, "num_examples": 4}]},
    )


def saved(layout: Layout) -> None:
    rows = datasets.Dataset.from_dict({"text": [f"row {row}" for row in range(12)]}).shuffle(layout.rng.randrange(99))
    if layout.rng.random() < 0.5:
        rows.save_to_disk(layout.folder, num_shards=layout.rng.randint(1, 4))
    else:
        rows.train_test_split(3, seed=1).save_to_disk(layout.folder)
    # This leaves `cache-*.arrow` files beside the shards.
    datasets.load_from_disk(layout.folder).map(lambda row: {"text": "mapped"})
    layout.is_declared = layout.is_saved = True


def theirs(layout: Layout) -> dict[str, list[str]] | None:
    """Returns the texts of each split, or None if `datasets` fails."""
    try:
        if layout.is_saved:
            loaded = datasets.load_from_disk(layout.folder)
        else:
            cache = str(layout.folder.parent / "cache")
            loaded = datasets.load_dataset(
                str(layout.folder), layout.config, data_files=layout.patterns, cache_dir=cache
            )
        splits = loaded if isinstance(loaded, dict) else {"train": loaded}
        return {str(split): list(rows[text_column(rows.column_names)]) for split, rows in splits.items()}
    except Exception:
        return None


def text_column(columns: list[str]) -> str:
    return next(name for name in ("text", "txt", "xml") if name in columns)


def clear_training_rows(layout: Layout) -> list[str] | None:
    """Returns the rows of `train`, in the order of the files' names.

    Returns None if a file is in no split, or if `train` mixes formats, shares a file or has an unreadable one."""
    found = DataFilesDict.from_patterns(get_data_patterns(str(layout.folder)), base_path=str(layout.folder))
    splits = {split: {str(Path(path).relative_to(layout.folder)) for path in paths} for split, paths in found.items()}
    train, others = splits.pop("train", set()), set().union(*splits.values())
    if not train or train & others or set(layout.files) - train - others:
        return None
    rows = list(dict.fromkeys(text for name in sorted(train) for text in layout.files[name]))
    groups = {
        name: next((FORMAT_GROUP[end] for end in FORMAT_GROUP if name.endswith(f".{end}")), None) for name in train
    }
    if None in groups.values():
        return None
    for group in FORMAT_GROUPS:
        held = [name for name in train if groups[name] == group]
        if {text for name in held for text in layout.files[name]} == set(rows):
            return rows
    return None


def expected(layout: Layout) -> tuple[str, list[str] | None]:
    """Returns the kind of outcome, and the rows or None for a refusal."""
    splits = theirs(layout)
    rows = (splits or {}).get("train")
    if layout.is_declared:
        return ("the rows of datasets, in its order" if rows else "refused, where datasets fails"), rows
    clear = clear_training_rows(layout)
    written = {text for texts in layout.files.values() for text in texts}
    is_whole = collections.Counter(text for texts in (splits or {}).values() for text in texts) == dict.fromkeys(
        written, 1
    )
    if rows and is_whole:
        if clear and clear != rows and sorted(clear) == sorted(rows):
            return "the rows of datasets, with the files in the order of their names", clear
        return "the rows of datasets, in its order", rows
    fault = "fails" if splits is None else "has no training split" if is_whole else "drops, repeats or misreads rows"
    return f"{'read whole' if clear else 'refused'}, where datasets {fault}", clear


def ours(layout: Layout) -> list[str] | str:
    """Returns the texts, or the refusal."""
    command = [BINARY, "plan", "--json", "--show_rows", "99", "--model_name_or_path", str(MODEL)]
    command += ["--dataset_name", str(layout.folder)]
    command += ["--dataset_config", layout.config] if layout.config else []
    command += ["--data_files", *layout.patterns] if layout.patterns else []
    command += ["--dataset_text_field", "txt"] if any(name.endswith(".tar") for name in layout.files) else []
    done = subprocess.run(command, text=True, capture_output=True, timeout=60)
    if done.returncode != 0:
        assert done.returncode == 1 and done.stderr.startswith("error: the "), done.stderr
        return done.stderr
    rows = json.loads(done.stdout)["train"]["rows"]
    return [re.sub("<[^>]*>", "", "".join(piece["text"] for piece in row["documents"][0]["pieces"])) for row in rows]


def main() -> None:
    datasets.disable_progress_bars()
    logging.disable(logging.CRITICAL)
    seed = run_seed()
    tally = Tally()
    outcomes: collections.Counter[str] = collections.Counter()
    makers = (
        [by_names] * 9 + [by_card] * 3 + [by_reader_options] * 3 + [by_patterns, with_hazard, with_row_counts, saved]
    )
    count = int(sys.argv[1]) if sys.argv[1:] else 190
    with scratch() as root:
        for number in range(count):
            layout, make = (
                Layout(root / f"set{number}", random.Random(f"{seed} {number}")),
                makers[number % len(makers)],
            )
            with tally.attempt(f"layout {number}"):
                make(layout)
                outcome, rows = expected(layout)
                for name in layout.rng.sample(SIDE_FILES, layout.rng.randint(0, 3)):
                    layout.write(name, b"Not data.\n")
                got = ours(layout)
                holds = isinstance(got, str) if rows is None else got == rows
                what = f"layout {number}, {make.__name__} of {sorted(layout.files)}"
                tally.expect(holds, f"{what}: {outcome}\n  wanted {rows}\n  got {got}", quiet=True)
                outcomes[outcome] += holds
    for outcome, cases in outcomes.most_common():
        print(f"{cases:5} {outcome}")
    tally.expect(outcomes["the rows of datasets, in its order"] > count / 3, "datasets itself read a third or more")
    tally.exit()


if __name__ == "__main__":
    main()
