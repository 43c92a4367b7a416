"""Times the preparation of chats with assistant-only masks: shardtune against TRL, on the same cores.

shardtune's time is that of the whole `plan` command, from an empty cache and then again. TRL's runs from
`load_dataset` until `SFTTrainer` is built, with a process per core, and leaves out its imports and its tokenizer.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import psutil
import transformers
import trl

from support.chats import Row, make_chat_model, turn, write_rows
from support.harness import BINARY, scratch

# This is more than real English has, and with a heavier tail, since a tokenizer that remembers words gains from few.
DISTINCT_WORDS = 300_000


class Run(NamedTuple):
    seconds: float
    private_megabytes: float
    tokens: int
    targets: int


def make_chats(tokenizer: transformers.PreTrainedTokenizerBase, count: int) -> Iterator[Row]:
    """Yields chats of one to three exchanges. Their words, the tokenizer's and pairs of those, follow Zipf's law."""
    rng = np.random.default_rng(0)
    tokens = sorted(tokenizer.get_vocab().items(), key=lambda item: item[1])
    words = [token[1:] for token, _ in tokens if token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha()]
    pairs = rng.integers(len(words), size=(DISTINCT_WORDS - len(words), 2))
    lexicon = np.array(words + [words[a] + words[b] for a, b in pairs], dtype=object)
    shares = np.cumsum(1 / np.arange(1, DISTINCT_WORDS + 1))
    gaps = np.array([" "] * 34 + [", ", ", ", ". ", ". ", ".\n\n", " (2048) "], dtype=object)

    def text(longest: int) -> str:
        length = rng.integers(5, longest)
        chosen = lexicon[np.searchsorted(shares, rng.random(length) * shares[-1])]
        return "".join(chosen + gaps[rng.integers(len(gaps), size=length)]).rstrip()

    for _ in range(count):
        exchanges = [[turn("user", text(50)), turn("assistant", text(200))] for _ in range(rng.integers(1, 4))]
        yield {"messages": [message for exchange in exchanges for message in exchange]}


def run_shardtune(model: Path, data: Path, cache: Path) -> Run:
    flags = ["--model_name_or_path", str(model), "--dataset_name", str(data), "--assistant_only_loss", "true"]
    peak = 0
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        environment = os.environ | {"SHARDTUNE_CACHE": str(cache)}
        process = psutil.Popen([BINARY, "plan", "--json", *flags], stdout=output, env=environment)
        while process.poll() is None:
            # Mapped files are left out: the kernel may drop their pages, and all ranks share them.
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.005)
        seconds = time.perf_counter() - start
        if process.returncode != 0:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        counts = json.load(output)["train"]["statistics"]
    return Run(seconds, peak / 1e6, counts["tokens"], counts["targets"])


def run_trl(model: Path, data: Path, cache: Path, cores: int) -> Run:
    tokenizer = transformers.TokenizersBackend.from_pretrained(model)
    weights = transformers.AutoModelForCausalLM.from_pretrained(model)
    args = trl.SFTConfig(str(cache), use_cpu=True, bf16=False, assistant_only_loss=True, dataset_num_proc=cores)
    start = time.perf_counter()
    rows = datasets.load_dataset("json", data_files=str(data), split="train", cache_dir=str(cache))
    prepared = trl.SFTTrainer(weights, args=args, train_dataset=rows, processing_class=tokenizer).train_dataset
    seconds = time.perf_counter() - start
    labels = [chunk.flatten().to_numpy() for chunk in prepared.with_format("arrow")[:]["labels"].chunks]
    return Run(seconds, np.nan, sum(map(len, labels)), sum(int((part != -100).sum()) for part in labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=100_000)
    parser.add_argument("--no-trl", action="store_true", help="time shardtune alone")
    args = parser.parse_args()
    cores = len(os.sched_getaffinity(0))
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()

    with scratch() as folder:
        model = make_chat_model(folder / "model")
        tokenizer = transformers.TokenizersBackend.from_pretrained(model)
        data = write_rows(folder / "chats.jsonl", make_chats(tokenizer, args.chats))
        tenth = write_rows(folder / "tenth.jsonl", make_chats(tokenizer, args.chats // 10))
        first = run_shardtune(model, data, folder / "cache")
        runs = {
            "shardtune, first start": first,
            "shardtune, second start": run_shardtune(model, data, folder / "cache"),
            "shardtune, a tenth of the chats": run_shardtune(model, tenth, folder / "cache"),
        }
        if not args.no_trl:
            runs["TRL"] = peer = run_trl(model, data, folder / "arrow", cores)
            if (peer.tokens, peer.targets) != (first.tokens, first.targets):
                raise SystemExit(f"the two did not do the same work: {first} and {peer}")
        size = f"{data.stat().st_size / 1e6:.0f} MB, {first.tokens / 1e6:.1f} M tokens"

    print(f"\n### Preparing {args.chats:,} chats with assistant-only masks ({size}) on {cores} cores\n")
    print("| Run | Seconds | Times the first start | Peak private MB |\n|---|---|---|---|")
    for name, run in runs.items():
        memory = "" if np.isnan(run.private_megabytes) else f"{run.private_megabytes:.0f}"
        print(f"| {name} | {run.seconds:.2f} | {run.seconds / first.seconds:.3g} | {memory} |")


if __name__ == "__main__":
    main()
