"""The in-memory form of a dataset as it was read, before standardization and one-hot encoding."""

import unicodedata
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from squall_core.arrays import Array, Ints

MAX_CATEGORIES = 1000
_BLOCK_ROWS = 8192


class CategoricalColumn(NamedTuple):
    """A dictionary-encoded text column."""

    codes: Ints
    """Each row's index into `categories`, or -1 for a missing value."""
    categories: list[str]

    @classmethod
    def from_values(cls, values: Array) -> "CategoricalColumn":
        distinct_values, codes = np.unique(values, return_inverse=True)
        return cls(codes.ravel(), [to_category(value) for value in distinct_values.tolist()])

    def recode(self, categories: list[str]) -> Ints:
        """Return each row's index into `categories`, or -1 if its value is missing or not among them.

        A value without an exact match is matched case-insensitively.
        """
        index_by_name = {fold(name): index for fold in (str.casefold, str) for index, name in enumerate(categories)}
        new_codes = [index_by_name.get(name, index_by_name.get(name.casefold(), -1)) for name in self.categories]
        return np.array([*new_codes, -1])[self.codes]

    def take(self, indices: Ints) -> "CategoricalColumn":
        """Return the rows at `indices`. Unused categories are dropped, so that an agent reports only its own."""
        # The appended -1 sorts first, so subtracting 1 keeps -1 as the code of a missing value.
        used_codes, codes = np.unique(np.append(self.codes[indices], -1), return_inverse=True)
        return CategoricalColumn(codes[:-1] - 1, [self.categories[code] for code in used_codes[1:]])


def normalize_column_name(name: str) -> str:
    """Return the key by which column names are compared: casefolded, with underscores and whitespace collapsed."""
    return " ".join(name.replace("_", " ").split()).casefold()


def to_category(value: object) -> str:
    """Return the canonical category name of `value`. For example, both 3 and 3.0 become "3"."""
    if isinstance(value, bytes):
        return value.decode()
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return unicodedata.normalize("NFC", text).strip()


@dataclass(frozen=True)
class RawTable:
    """The features and labels of n samples, one per row."""

    source: str
    """The file path or the module:attribute reference, for error messages."""
    columns: list[str]
    """The names of the numeric and categorical feature columns, in file order."""
    numbers: Array
    """The numeric columns [n, columns], with NaN for a missing value, or image-like samples [n, ...]."""
    categorical: dict[str, CategoricalColumn] = field(default_factory=dict)
    labels: Array | CategoricalColumn | None = None
    groups: CategoricalColumn | None = None
    """The column by which the rows are partitioned among the agents."""

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def numeric_columns(self) -> list[str]:
        return [name for name in self.columns if name not in self.categorical]

    def list_blocks(self) -> list[slice]:
        """Return slices that cover the rows, so that they can be processed without a full-size temporary array."""
        return [slice(start, start + _BLOCK_ROWS) for start in range(0, len(self), _BLOCK_ROWS)]

    def take(self, indices: Ints) -> "RawTable":
        """Return the rows at `indices`, without `groups`."""
        return replace(
            self,
            numbers=self.numbers[indices],
            categorical={name: column.take(indices) for name, column in self.categorical.items()},
            labels=None if self.labels is None else self.labels.take(indices),
            groups=None,
        )
