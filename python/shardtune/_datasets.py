"""Writes data that is in memory to a file that the binary reads."""

from __future__ import annotations

import datetime
import json
import os
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import Any, Callable

from ._errors import UsageError

Formatter = Callable[[dict[str, Any]], str]

BATCH_ROWS = 1000


def is_path(data: object) -> bool:
    return isinstance(data, (str, os.PathLike))


def check(data: Any, name: str, formatting_func: Formatter | None) -> None:
    if is_path(data):
        if formatting_func is not None:
            raise UsageError(f"formatting_func needs rows, but {name} is a path; load it, or use prompt_template")
    elif isinstance(data, Mapping):
        for split, rows in data.items():
            check(rows, f"{name}[{split!r}]", formatting_func)
    elif not isinstance(data, Sized):
        raise UsageError(
            f"{name} is a {type(data).__name__}, whose rows may never end, and all rows are read before the first "
            "step. Give a list of the rows that you need, or the data set's name with dataset_streaming and max_steps"
        )


def write(data: Any, stem: Path, name: str, formatting_func: Formatter | None, text_field: str) -> str:
    """Returns the path of the file, which is `stem` with the format's extension."""
    if len(data) == 0:
        raise UsageError(f"{name} has no rows")
    if formatting_func is None and _is_plain_arrow(data):
        return _write_arrow(data, stem.with_suffix(".arrow"))
    path = stem.with_suffix(".jsonl")
    with path.open("w", encoding="ascii") as file:
        for index, row in enumerate(_rows(data)):
            if not isinstance(row, Mapping):
                raise UsageError(
                    f"row {index} of {name} is a {type(row).__name__}; give a dict, such as {{'text': ...}}"
                )
            if formatting_func is not None:
                row = {text_field: _format(dict(row), formatting_func, f"row {index} of {name}")}
            try:
                file.write(json.dumps(dict(row), default=_json_value) + "\n")
            except (TypeError, ValueError) as error:
                raise UsageError(f"row {index} of {name} cannot be written as JSON: {error}") from None
    return str(path)


def _is_plain_arrow(data: Any) -> bool:
    """Whether this is a `datasets.Dataset` whose table holds the rows as the user sees them."""
    if not (hasattr(data, "with_format") and hasattr(data, "features")):
        return False
    # A transform, and the decoding of `datasets.Json`, happen only when a row is read.
    return bool(data.format["type"] != "custom") and "extension<" not in str(data.features.arrow_schema)


def _write_arrow(dataset: Any, path: Path) -> str:
    # `datasets` has imported it already.
    import pyarrow

    columns = None if dataset.format["output_all_columns"] else dataset.format["columns"]
    # Batches follow the indices that select, filter and shuffle leave, which the data set's own files do not.
    tables = dataset.with_format("arrow", columns=columns)
    with pyarrow.ipc.new_stream(str(path), tables[:1].schema) as writer:
        for table in tables.iter(BATCH_ROWS):
            writer.write_table(table.combine_chunks())
    return str(path)


def _rows(data: Any) -> Iterator[Any]:
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        # pandas marks a missing cell in several ways, and all of them mean null.
        frame = data.astype(object).where(data.notna(), None)
        yield from (dict(zip(frame.columns, row)) for row in frame.itertuples(index=False, name=None))
    elif hasattr(data, "iter_rows"):
        # This is a DataFrame of Polars, and the next a table of Arrow. Both would iterate over their columns.
        yield from data.iter_rows(named=True)
    elif hasattr(data, "to_pylist"):
        yield from data.to_pylist()
    elif hasattr(data, "__iter__"):
        yield from data
    else:
        yield from (data[index] for index in range(len(data)))


def _format(row: dict[str, Any], formatting_func: Formatter, place: str) -> str:
    if "input_ids" in row:
        raise UsageError(f"{place} has input_ids, so formatting_func would have no effect; leave one of them out")
    text: object = formatting_func(row)
    if not isinstance(text, str):
        raise UsageError(f"formatting_func must return one text, but returned a {type(text).__name__} for {place}")
    return text


def _json_value(value: Any) -> Any:
    if isinstance(value, (datetime.date, datetime.time)):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    # This takes the arrays and scalars of NumPy and PyTorch.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}; remove that column")
