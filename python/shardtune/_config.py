"""What the generated configs share: they remember which flags the user gave, and show no secret."""

from __future__ import annotations

import dataclasses
import difflib
from typing import TYPE_CHECKING, Any, TypeVar

C = TypeVar("C", bound="Config")


@dataclasses.dataclass(repr=False, eq=False)
class Config:
    def __new__(cls: type[C], *positional: Any, **named: Any) -> C:
        if len(positional) > 1:
            raise TypeError(f"{cls.__name__} takes only output_dir by position; name the other arguments")
        for name in named:
            cls._check_is_field(name, TypeError)
        config = super().__new__(cls)
        # `dataclasses.replace` names every field, which says nothing about the user's choice.
        names_all = len(named) == len(cls.__dataclass_fields__)
        vars(config)["_named"] = frozenset(() if names_all else named)
        return config

    # A type checker would take any attribute for valid if it saw this method.
    if not TYPE_CHECKING:

        def __setattr__(self, name, value):
            if name not in self.__dataclass_fields__:
                # A user's subclass may keep attributes of its own.
                if type(self).__module__.startswith("shardtune.") and not name.startswith("_"):
                    self._check_is_field(name, AttributeError)
            elif name in vars(self):
                vars(self)["_named"] |= {name}
            super().__setattr__(name, value)

    def __post_init__(self) -> None:
        """Subclasses of TRL's configs call this."""

    @classmethod
    def _check_is_field(cls, name: str, error: type[Exception]) -> None:
        if name not in cls.__dataclass_fields__:
            nearest = difflib.get_close_matches(name, cls.__dataclass_fields__, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else "`shardtune flags` lists the flags"
            raise error(f"{cls.__name__} has no flag {name}; {hint}")

    def _given(self) -> dict[str, Any]:
        """Returns the flags that were named or assigned, or that differ from the binary's defaults."""
        generated = next(cls for cls in type(self).__mro__ if cls.__module__ == "shardtune._flags")
        named = vars(self)["_named"]
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(generated))
        return {field.name: value for field, value in values if field.name in named or value != field.default}

    def to_dict(self) -> dict[str, Any]:
        """Returns every field. As in transformers, a secret is replaced by its name in angle brackets."""
        # That module imports this one.
        from ._flags import ALIASES, MAY_HOLD_SECRET

        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        secrets = [name for name, value in values.items() if value and ALIASES.get(name, name) in MAY_HOLD_SECRET]
        return values | {name: f"<{name.upper()}>" for name in secrets}

    def __repr__(self) -> str:
        shown = self.to_dict()
        return f"{type(self).__name__}({', '.join(f'{name}={shown[name]!r}' for name in self._given())})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Config) or type(other) is not type(self):
            return NotImplemented
        return all(getattr(self, field.name) == getattr(other, field.name) for field in dataclasses.fields(self))
