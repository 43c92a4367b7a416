"""What a multimodal checkpoint holds beside its language model, all of which training on text must carry unchanged."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

TOWER = re.compile(r"vision|visual|audio|multi_modal_projector")
PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
WEIGHTS = "model.safetensors"


def add_carried(folder: Path, extra_tensors: dict[str, list[int]]) -> list[str]:
    """Adds processor files and tensors that transformers ignores, and returns the names of all carried tensors.

    These are stored as bfloat16, so that an export which converts them along with the trained ones shows."""
    for name in PROCESSOR_FILES:
        (folder / name).write_text(json.dumps({"stands_in_for": name}) + "\n")
    tensors, generator = load_file(folder / WEIGHTS), torch.Generator().manual_seed(0)
    carried = {name: tensor for name, tensor in tensors.items() if TOWER.search(name)}
    carried |= {name: torch.randn(shape, generator=generator) for name, shape in extra_tensors.items()}
    store(folder, {name: tensor.bfloat16() for name, tensor in carried.items()})
    return sorted(carried)


def copy_carried(source: Path, folder: Path, names: Iterable[str]) -> None:
    """transformers saves every tensor in the model's dtype, and leaves out those that it ignored."""
    tensors = load_file(source / WEIGHTS)
    store(folder, {name: tensors[name] for name in names})


def store(folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    # The copies let go of the file, which is mapped.
    merged = {name: tensor.clone() for name, tensor in (load_file(folder / WEIGHTS) | tensors).items()}
    save_file(merged, folder / WEIGHTS, metadata={"format": "pt"})


def not_carried(source: Path, output: Path, names: Iterable[str]) -> Iterator[str]:
    """Yields each of these tensors, and each processor file, that `output` lacks or holds in other bytes."""

    def stored(tensor: torch.Tensor) -> tuple[torch.dtype, torch.Size, list[int]]:
        return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist()

    before, after = load_file(source / WEIGHTS), load_file(output / WEIGHTS)
    for name in names:
        if name not in after or stored(after[name]) != stored(before[name]):
            yield name
    for name in PROCESSOR_FILES:
        if not (output / name).is_file() or (output / name).read_bytes() != (source / name).read_bytes():
            yield name
