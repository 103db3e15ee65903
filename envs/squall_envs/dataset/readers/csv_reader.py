"""A streaming CSV and TSV reader that detects the encoding, delimiter, header row and decimal mark of a file."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from squall_core.arrays import Ints
from squall_core.config.text_files import detect_encoding
from squall_core.errors import BadSetting
from squall_envs.dataset.raw_table import normalize_column_name
from squall_envs.dataset.readers import number_parsing
from squall_envs.dataset.readers.column_builder import BLOCK_BYTES, Block, TableReader

if TYPE_CHECKING:
    from squall_envs.dataset.settings import DatasetSettings

# The format is detected from a sample of this size at the start of the file.
_SAMPLE_BYTES, _SAMPLE_ROWS = 1 << 20, 200
_DELIMITERS = ",;\t|"


class _Header(NamedTuple):
    delimiter: str
    names: list[str]
    line_number: int
    """The one-based number of the line on which the header ends."""
    sample_rows: list[list[str]]
    """The first non-blank rows below the header."""


def open_csv(path: Path, settings: "DatasetSettings") -> TableReader:
    """Detect the format of the file at `path`, and return a lazy reader of its rows. May raise BadSetting."""
    with path.open("rb") as file:
        encoding = detect_encoding(sample := file.read(_SAMPLE_BYTES), path)
    header = _find_header(sample.decode(encoding, "ignore").removeprefix("\ufeff"), path, settings.label)
    if not header.sample_rows:
        raise BadSetting("file", f"{path} has no rows below its header; expected at least one.")
    names = _align_column_names(header)
    non_numeric_names = set(map(normalize_column_name, (*settings.ignore, *settings.text)))
    sample_fields = [
        field
        for row in header.sample_rows
        for name, field in zip(names, row, strict=False)
        if normalize_column_name(name) not in non_numeric_names
    ]
    decimal_mark = settings.decimal or _detect_decimal_mark(sample_fields, header.delimiter, path)
    return TableReader(names, _iterate_blocks(path, encoding, header, len(names)), decimal_mark)


def _find_header(sample: str, path: Path, label: str | None) -> _Header:
    """Find the delimiter and the header row in `sample`, the start of the file. A title may precede the header.

    For each delimiter, the candidate is the first row with about the median number of non-empty fields, unless a row
    near the top contains `label`. The best candidate is one that contains `label`, and then the one with most fields.
    """
    candidates = []
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(sample, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            line_numbers, rows = zip(
                *((reader.line_num, row) for row in itertools.islice(reader, _SAMPLE_ROWS)), strict=True
            )
        except (csv.Error, ValueError):
            continue
        field_counts = [sum(map(bool, map(str.strip, row))) for row in rows]
        if median_count := int(np.median([count for count in field_counts if count] or [0])):
            min_count = median_count - 1 if median_count > 2 else median_count  # An index column may be unnamed.
            first_full_index = next(index for index, count in enumerate(field_counts) if count >= min_count)
            label_indices = [
                index
                for index, row in enumerate(rows[: first_full_index + 5])
                if label and normalize_column_name(label) in map(normalize_column_name, row)
            ]
            header_index = next(
                (index for index in label_indices if field_counts[index] >= min(median_count, 2)), first_full_index
            )
            sample_rows = list(itertools.compress(rows[header_index + 1 :], field_counts[header_index + 1 :]))
            header = _Header(
                delimiter, list(map(str.strip, rows[header_index])), line_numbers[header_index], sample_rows
            )
            candidates.append(((header_index in label_indices, min(median_count, field_counts[header_index])), header))
    if not candidates:
        raise BadSetting("file", f"{path} is empty; expected a header and at least one row.")
    (has_label, _), header = max(candidates, key=lambda candidate: candidate[0])
    numbers = number_parsing.parse_numbers(pa.array([name for name in header.names if name]), ".")[0]
    has_default_names = numbers.tolist() == list(range(len(numbers)))  # pandas names columns 0, 1, 2, ...
    if not (has_label or has_default_names) and 2 * np.isfinite(numbers).sum() > len(numbers):
        raise BadSetting(
            "file", f"{path}: row {header.line_number} contains numbers; expected column names. Add a header above it."
        )
    return header


def _align_column_names(header: _Header) -> list[str]:
    """Return one name per field of the data rows, with "" for an unnamed column.

    R omits the name of its index column. Also, either the header or the rows may end with extra delimiters.
    """
    names, rows = header.names, header.sample_rows
    # The last row of the sample may be truncated.
    if all(len(row) == len(names) + 1 and row[-1].strip() for row in rows[:-1] or rows):
        names = ["", *names]
    column_count = len(rows[0])
    are_extra_fields_empty = not any(rows[0][len(names) :] + names[column_count:])
    return (names + [""] * column_count)[:column_count] if are_extra_fields_empty else names


def _detect_decimal_mark(fields: list[str], delimiter: str, path: Path) -> str:
    """Return "." or ",", or "" if `fields` give no evidence. Raise BadSetting if the evidence is ambiguous."""
    certain, ambiguous = number_parsing.infer_decimal_marks(fields)
    if delimiter == "," and certain.keys() == {","} and "." in ambiguous:
        reason = f"the file contains both {ambiguous['.']!r} and {certain[',']!r}"
    elif len(certain) == 1:
        return next(iter(certain))
    elif len(certain) == 2 and delimiter != ",":
        reason = f"the file contains both {certain['.']!r} and {certain[',']!r}"
    elif not certain and (example := ambiguous.get(",") or (delimiter == ";" and ambiguous.get("."))):
        reason = f"{example!r} could have a decimal mark or a thousands separator"
    else:
        return "." if certain or delimiter == "," else ""
    raise BadSetting("decimal", f"{path}: {reason}. Set the decimal mark with `decimal: '.'` or `decimal: ','`.")


def _iterate_blocks(path: Path, encoding: str, header: _Header, column_count: int) -> Iterator[Block]:
    """Yield the non-blank rows below `header`, with all fields as strings. Raise BadSetting for a malformed row."""
    ragged_rows: list[pyarrow.csv.InvalidRow] = []

    def on_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f" {_DELIMITERS}"):
            ragged_rows.append(row)
        return "error" if ragged_rows else "skip"

    placeholder_names, next_row_number = list(map(str, range(column_count))), header.line_number + 1
    read_options = pyarrow.csv.ReadOptions(
        use_threads=False,
        block_size=BLOCK_BYTES,
        skip_rows=header.line_number,
        column_names=placeholder_names,
        encoding=encoding,
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=header.delimiter,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=on_invalid_row,
    )
    convert_options = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(placeholder_names, pa.string()))
    try:
        for batch in pyarrow.csv.open_csv(path, read_options, parse_options, convert_options):
            row_numbers = next_row_number + np.arange(len(batch))
            next_row_number += len(batch)
            _require_closed_quotes(batch, row_numbers, header.delimiter, path)
            yield _drop_blank_rows(batch, row_numbers)
    except pa.ArrowInvalid:
        if not ragged_rows:
            raise
        raise BadSetting(
            "file",
            f"{path}: row {ragged_rows[0].number} has {ragged_rows[0].actual_columns} fields; "
            f"expected {column_count}. Correct or remove the row.",
        ) from None


def _require_closed_quotes(batch: pa.RecordBatch, row_numbers: Ints, delimiter: str, path: Path) -> None:
    """Raise BadSetting if a field contains a complete row, which is the result of an unclosed quote."""
    row_pattern = rf"\n([^\n]*{re.escape(delimiter)}){{{min(batch.num_columns - 1, 100)}}}"
    for column in batch.columns:
        # Searching the string data buffer for a newline is much faster than the regular expression.
        if b"\n" in (column.buffers()[2] or pa.py_buffer(b"")).to_pybytes():
            for index in pc.indices_nonzero(pc.match_substring_regex(column, row_pattern)).to_pylist():
                raise BadSetting(
                    "file", f"{path}: row {row_numbers[index]} has an unclosed quote. Close or remove the quote."
                )


def _drop_blank_rows(batch: pa.RecordBatch, row_numbers: Ints) -> Block:
    is_blank = np.ones(len(batch), bool)
    for column in batch.columns:
        is_blank &= pc.equal(pc.utf8_trim_whitespace(column), "").to_numpy(zero_copy_only=False)
        if not is_blank.any():
            return batch, row_numbers
    return batch.filter(pa.array(~is_blank)), row_numbers[~is_blank]
