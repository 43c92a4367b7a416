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
    # The language model's fields, with model_type. The vocabulary size and the BOS and EOS ids come from the tokenizer.
    config: Fields
    # Fields that replace those in an odd-sized case, so that no size is a multiple of 16.
    odd_sizes: Fields
    # The arguments of make_tokenizer: tokenizer_class, special_tokens and, if needed, options.
    tokenizer: Fields
    # Only for a multimodal checkpoint: the outer fields of config.json. `config` becomes their text_config.
    wrapper: Fields | None = None
    # The shapes of tensors in the wrapper's file that transformers ignores, by their names. Variants have none.
    extra_tensors: dict[str, list[int]] = field(default_factory=dict)
    # Factors on the random starting weights, by the end of a parameter's name.
    weight_scales: dict[str, float] = field(default_factory=dict)
    # The length of the longest rows.
    max_length: int = 48
    # The seed of the committed fixture, and the dtype of its starting weights.
    fixture_seed: int = 0
    fixture_dtype: str = "bfloat16"
    # Whether the committed fixture leaves transformers' norms and RoPE angles in float32. No fresh case does.
    fixture_keeps_casts: bool = False
    # Only for a family without RoPE: where its key bias lies. Each entry maps the end of a parameter's name to the
    # index of the hidden_size-long slice that holds the bias.
    key_bias: dict[str, int] = field(default_factory=dict)
    # Config fields that change the mathematics, by a name that is unique over all families. Two keys are not fields:
    # "without" lists fields to leave out, and "wrapper" changes the outer fields or, if null, removes the wrapper.
    variants: dict[str, Fields] = field(default_factory=dict)

    def config_file(self, odd: bool, variant: str, token_fields: Fields) -> Fields:
        """Returns what config.json holds, with the changes of `variant` if the family has one of that name."""
        changes = dict(self.variants.get(variant, {}))
        without, outer_changes = changes.pop("without", []), changes.pop("wrapper", {})
        fields = token_fields | self.config | (self.odd_sizes if odd else {}) | changes
        fields = {key: value for key, value in fields.items() if key not in without}
        if self.wrapper is None or outer_changes is None:
            return fields
        outer: Fields = {"text_config": fields} | self.wrapper | outer_changes
        # With no text_config the fields lie at the top, as transformers 4 wrote Qwen2.5-VL's.
        return outer if outer["text_config"] else fields | {key: outer[key] for key in outer if key != "text_config"}


FAMILIES = {
    path.stem: Family(**json.loads(path.read_text())) for path in sorted(Path(__file__).parent.glob("cases/*.json"))
}
# The family of each variant, by the variant's name.
VARIANTS = {variant: name for name, family in FAMILIES.items() for variant in family.variants}
