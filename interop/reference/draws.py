"""shardtune's random draws, so that a reference can be given the same noise and the same dropout masks."""

import numpy as np
import torch

BITS = (1 << 64) - 1


def fold_in(key: int, *values: int) -> int:
    for value in values:
        x = (key ^ value) + 0x9E3779B97F4A7C15 + (key << 17) & BITS
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & BITS
        x = (x ^ x >> 27) * 0x94D049BB133111EB & BITS
        key = x ^ x >> 31
    return key


def hashes(seed: int, step: int, row: int, site: str, shape: tuple[int, int]) -> torch.Tensor:
    """Returns 32 random bits for each element of [tokens, width]. Steps count from 1, and the row is one document."""
    keys = [fold_in(seed, step, row, 0, position, fold_in(0, *site.encode()), 0) for position in range(shape[0])]
    low, high = (np.array([[key >> shift & 0xFFFFFFFF] for key in keys], np.uint32) for shift in (0, 32))
    x = np.arange(shape[1], dtype=np.uint32) + low
    x = (x ^ x >> 16) * np.uint32(0x21F0AAAD) ^ high
    x = (x ^ x >> 15) * np.uint32(0x735A2D97)
    return torch.tensor((x ^ x >> 15).astype(np.int64))
