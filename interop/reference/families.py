"""The tiny model of each family, read from cases/FAMILY.json. Every check takes its list of families from here."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Fields = dict[str, Any]


@dataclass(frozen=True)
class Family:
    """The keys of a file in cases/."""

    # What the case exercises, for the reader.
    description: str
    # Fields of config.json, with model_type. The vocabulary size and the BOS and EOS ids come from the tokenizer.
    config: Fields
    # Fields that replace those in an odd-sized case, so that no size is a multiple of 16.
    odd_sizes: Fields
    # The arguments of make_tokenizer: tokenizer_class, special_tokens and, if needed, options.
    tokenizer: Fields
    # The seed of the committed fixture, and the dtype of its starting weights.
    fixture_seed: int = 0
    fixture_dtype: str = "bfloat16"
    # Only for a family without RoPE: where its key bias lies. Each entry maps the end of a parameter's name to the
    # index of the hidden_size-long slice that holds the bias.
    key_bias: dict[str, int] = field(default_factory=dict)
    # Config fields that change the mathematics, by a name that is unique over all families.
    variants: dict[str, Fields] = field(default_factory=dict)


FAMILIES = {
    path.stem: Family(**json.loads(path.read_text())) for path in sorted(Path(__file__).parent.glob("cases/*.json"))
}
# The family of each variant, by the variant's name.
VARIANTS = {variant: name for name, family in FAMILIES.items() for variant in family.variants}
