"""Vectorized parsing of formatted numbers, with decimal commas, thousands separators, and currency or percent signs."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from squall_core.arrays import Floats, Ints

MISSING_VALUES = ["", "na", "n/a", "#n/a", "nan", "null", "?"]
_NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_SUBSTITUTIONS = (
    (r"\s*[\p{Sc}%]\s*", ""),  # Currency and percent signs.
    ("\N{MINUS SIGN}", "-"),
    (r"^\((.*)\)$|^(.+)-$", r"-\1\2"),  # The accounting notations (5) and 5- for -5.
    (r"^\+", ""),
    (r"[ '\x{2019}](\d{3})\b", r"\1"),  # The thousands separators in 1 000 and 1'000.
)
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # Such as 1,200 or 1.200.


def strip_fields(fields: pa.Array, missing_values: Sequence[str] = MISSING_VALUES) -> pa.Array:
    """Trim whitespace from `fields`, and replace those that equal one of the lowercase `missing_values` with null."""
    fields = pc.utf8_trim_whitespace(fields)
    return pc.if_else(pc.is_in(pc.utf8_lower(fields), pa.array(missing_values)), None, fields)


def infer_decimal_marks(fields: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """Return two dicts from a mark, "." or ",", to an example from `fields`.

    In the first, the example shows that the mark is the decimal mark. In the second, it could also separate thousands.
    """
    certain, ambiguous = {}, {}
    for field in fields:
        cleaned = re.sub(r"^[^\w.,]+|[^\w.,]+$|[\s']", "", field)
        if match := _AMBIGUOUS_NUMBER.fullmatch(cleaned):
            ambiguous[match[1]] = field
        elif re.fullmatch(r"\d{1,3}(\.\d{3})+,\d+|\d*,\d+([eE][-+]?\d+)?|\d{1,3}(\.\d{3}){2,}", cleaned):
            certain[","] = field
        elif re.fullmatch(r"\d{1,3}(,\d{3})+\.\d+|\d*\.\d+([eE][-+]?\d+)?|\d{1,3}(,\d{3}){2,}", cleaned):
            certain["."] = field
    return certain, ambiguous


def parse_numbers(fields: pa.Array, decimal_mark: str) -> tuple[Floats, Ints]:
    """Parse the strings `fields`. Return their float64 values, and the indices of the fields that are non-numeric text.

    Missing and non-numeric fields have the value NaN. If `decimal_mark` is "", the decimal mark is a point, and a comma
    is not accepted as a thousands separator.
    """
    if decimal_mark != ",":
        try:
            return pc.cast(fields, pa.float64()).to_numpy(zero_copy_only=False), np.zeros(0, int)
        except pa.ArrowInvalid:
            pass  # Some fields are not plain numbers, so they need the slower path below.
    fields, separator = strip_fields(fields), {".": ",", ",": r"\.", "": " "}[decimal_mark]
    cleaned = pc.utf8_normalize(fields, "NFKC")
    for pattern, replacement in _SUBSTITUTIONS:
        cleaned = pc.replace_substring_regex(cleaned, pattern, replacement)
    has_separators = pc.match_substring_regex(
        cleaned, rf"^-?[1-9]\d{{0,2}}({separator}\d{{3}})+({re.escape(decimal_mark or '.')}\d*)?$"
    )
    cleaned = pc.if_else(has_separators, pc.replace_substring_regex(cleaned, separator, ""), cleaned)
    if decimal_mark == ",":
        # A remaining point is invalid, and "!" makes the field fail _NUMBER_PATTERN.
        cleaned = pc.replace_substring(pc.replace_substring(cleaned, ".", "!"), ",", ".")
    is_number = pc.match_substring_regex(cleaned, _NUMBER_PATTERN)
    numbers = pc.cast(pc.if_else(is_number, cleaned, None), pa.float64())
    return numbers.to_numpy(zero_copy_only=False), pc.indices_nonzero(pc.invert(is_number)).to_numpy()
