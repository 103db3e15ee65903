"""Conversion of Arrow record batches to a RawTable, with type inference for each column.

Batches are converted one at a time, so that only the result has to fit in memory.
"""

import reprlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from squall_core.arrays import Array, Ints
from squall_core.errors import BadSetting
from squall_envs.dataset.raw_table import (
    MAX_CATEGORIES,
    CategoricalColumn,
    RawTable,
    normalize_column_name,
    to_category,
)
from squall_envs.dataset.readers import number_parsing

if TYPE_CHECKING:
    from squall_envs.dataset.settings import DatasetSettings

MAX_COLUMNS, BLOCK_BYTES = 20_000, 8 << 20
Block = tuple[pa.RecordBatch, Ints]
"""A batch of rows, and the one-based number of each row in the file, for error messages."""
_NumericBlock = tuple[int, dict[int, Array]]
"""The row count of a block, and the values of its numeric columns by column index."""


class TableReader(NamedTuple):
    """An open CSV, TSV or Parquet file."""

    column_names: list[str]
    blocks: Iterator[Block]
    decimal_mark: str = "."


class _ColumnParser:
    """Parses one column, block by block. If `is_text` is None, the first block with a value determines the type."""

    def __init__(self, name: str, path: Path, decimal_mark: str, is_text: bool | None) -> None:
        self.name, self._path, self._decimal_mark, self.is_text = name, path, decimal_mark, is_text
        self._missing_values = [""] if is_text else number_parsing.MISSING_VALUES
        self._code_by_category: dict[str, int] = {}
        self._code_blocks: list[Ints] = []
        self.first_missing_row = 0
        """The number of the first row with a missing value, or 0 if there is none."""

    def parse_block(self, fields: pa.Array, row_numbers: Ints) -> Array | None:
        """Return `fields` as float64. For a text column, store their category codes instead and return None."""
        dtype = fields.type.value_type if pa.types.is_dictionary(fields.type) else fields.type
        numbers: Array = np.zeros(0)
        text_indices: Ints = np.zeros(0, int)
        if (
            pa.types.is_integer(dtype)
            or pa.types.is_floating(dtype)
            or pa.types.is_boolean(dtype)
            or pa.types.is_decimal(dtype)
        ):
            numbers = fields.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        else:
            fields = fields.cast(pa.string())
            if not self.is_text:
                numbers, text_indices = number_parsing.parse_numbers(fields, self._decimal_mark)
        if self.is_text is None and (len(text_indices) or not np.isnan(numbers).all()):
            # The majority decides. However, a single repeated string among numbers probably marks missing values, so
            # such a column stays numeric, and the string is reported below.
            number_count = int(np.isfinite(numbers).sum())
            self.is_text = len(text_indices) > number_count and (
                not number_count or len(fields.take(text_indices).unique()) > 1
            )
            self._code_blocks = self._code_blocks if self.is_text else []
        if self.is_text is not False:  # A column of unknown type may still turn out to be text.
            self._code_blocks.append(codes := self._encode_categories(fields))
        if not self.is_text and len(invalid := text_indices if len(text_indices) else np.isinf(numbers).nonzero()[0]):
            raise BadSetting(
                "file",
                f"{self._path}: row {row_numbers[invalid[0]]}, column '{self.name}': "
                f"{reprlib.repr(fields[invalid[0]].as_py())} is not a number. "
                f"Correct it or leave it empty, or set `decimal` or `text: [{self.name}]`.",
            )
        is_missing = codes < 0 if self.is_text else np.isnan(numbers)
        if not self.first_missing_row and is_missing.any():
            self.first_missing_row = int(row_numbers[is_missing.argmax()])
        return None if self.is_text else numbers

    def to_categorical(self) -> CategoricalColumn:
        return CategoricalColumn(np.concatenate(self._code_blocks), list(self._code_by_category))

    def _encode_categories(self, fields: pa.Array) -> Ints:
        """Return the category code of each field, or -1 if it is missing. New categories get the next free codes."""
        encoded = number_parsing.strip_fields(fields.cast(pa.string()), self._missing_values).dictionary_encode()
        codes = [
            self._code_by_category.setdefault(to_category(value), len(self._code_by_category))
            for value in encoded.dictionary.to_pylist()
        ]
        if len(self._code_by_category) > MAX_CATEGORIES:
            raise BadSetting(
                "file",
                f"{self._path}: column '{self.name}' exceeds the limit of {MAX_CATEGORIES:,} distinct text values. "
                f"Add `ignore: [{self.name}]`.",
            )
        return np.array([*codes, -1], np.int16)[encoded.indices.fill_null(-1).to_numpy()]


def build_table(reader: TableReader, path: Path, settings: "DatasetSettings") -> RawTable:
    """Read all blocks of `reader`, and separate the features, labels and partition column. May raise BadSetting."""
    names = reader.column_names
    if len(names) > MAX_COLUMNS:
        raise BadSetting("file", f"{path} has {len(names):,} columns; the limit is {MAX_COLUMNS:,}.")

    def find_column(key: str, requested_name: str) -> int:
        """Return the index of the column that the setting `key` names. An exact match takes precedence."""
        matches = [index for index, name in enumerate(names) if name == requested_name] or [
            index
            for index, name in enumerate(names)
            if normalize_column_name(name) == normalize_column_name(requested_name)
        ]
        if len(matches) != 1:
            raise BadSetting(
                key,
                f"{path} has {'several columns named' if matches else 'no column'} '{requested_name}'. "
                f"Its columns: {', '.join(filter(None, names[:100]))}.",
            )
        return matches[0]

    label_index = None if settings.label is None else find_column("label", settings.label)
    group_index = None if settings.partition_column is None else find_column("partition", settings.partition_column)
    ignored_indices = {find_column("ignore", name) for name in settings.ignore} - {label_index, group_index}
    text_indices = {find_column("text", name) for name in settings.text} | {group_index}
    # An unnamed column is a spreadsheet's padding, or the row index that pandas and R write.
    parsers = {
        index: _ColumnParser(name, path, reader.decimal_mark, True if index in text_indices else None)
        for index, name in enumerate(names)
        if name and index not in ignored_indices
    }
    if duplicates := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadSetting("file", f"{path} has several columns named '{duplicates[0]}'. Give them distinct names.")
    blocks: list[_NumericBlock] = []
    for batch, row_numbers in reader.blocks:
        parsed = {index: parser.parse_block(batch.column(index), row_numbers) for index, parser in parsers.items()}
        blocks.append((len(batch), {index: numbers for index, numbers in parsed.items() if numbers is not None}))
    if not blocks:
        raise BadSetting("file", f"{path} has no rows; expected at least one.")
    for index, key in ((label_index, "label"), (group_index, "partition")):
        if index is not None and (row_number := parsers[index].first_missing_row):
            raise BadSetting(
                key,
                f"{path}: row {row_number} has a missing value in column '{names[index]}'. "
                "Fill it in or, if a value such as NA is a category, list the column under `text`.",
            )
    features = {index: parser for index, parser in parsers.items() if index not in (label_index, group_index)}
    labels: Array | CategoricalColumn | None = None
    if label_index is not None and parsers[label_index].is_text:
        labels = parsers[label_index].to_categorical()
    elif label_index is not None:
        labels = np.concatenate([columns[label_index] for _, columns in blocks])
    return RawTable(
        source=str(path),
        columns=[parser.name for parser in features.values()],
        numbers=_stack_blocks(blocks, [index for index, parser in features.items() if not parser.is_text]),
        categorical={parser.name: parser.to_categorical() for parser in features.values() if parser.is_text},
        labels=labels,
        groups=None if group_index is None else parsers[group_index].to_categorical(),
    )


def _stack_blocks(blocks: list[_NumericBlock], column_indices: list[int]) -> Array:
    """Return the columns `column_indices` of all `blocks` as one array [rows, columns].

    This empties `blocks`: each is freed once it is copied, so that the table is in memory only once.
    """
    numbers, start = np.empty((sum(row_count for row_count, _ in blocks), len(column_indices))), 0
    while blocks:
        row_count, columns = blocks.pop(0)
        if column_indices:
            numbers[start : start + row_count] = np.array([columns[index] for index in column_indices]).T
        start += row_count
        pa.default_memory_pool().release_unused()
    return numbers
