"""Selection of the reader for a `file` or a `source`, and the readers for .npz files and in-memory arrays."""

import inspect
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from squall_core.arrays import Array
from squall_core.config.plugins import import_attribute, wrap_user_errors
from squall_core.config.text_files import require_file
from squall_core.errors import BadSetting, prefix_error_key
from squall_envs.dataset.raw_table import CategoricalColumn, RawTable, normalize_column_name

if TYPE_CHECKING:
    from squall_envs.dataset.settings import DatasetSettings

MAX_FILE_BYTES = 64 << 30


def read_file(path: Path, settings: "DatasetSettings") -> RawTable:
    """Read an .npz, Parquet, CSV or TSV file. May raise BadSetting."""
    with prefix_error_key("file"):
        require_file(path, MAX_FILE_BYTES)
    if path.suffix.lower() == ".npz":
        return _read_npz(path, settings)
    if zipfile.is_zipfile(path):
        raise BadSetting("file", f"{path} is a workbook or a ZIP archive, which is unsupported. Save the table as CSV.")
    from squall_envs.dataset.readers.tabular import read_tabular_file  # Imports PyArrow, an optional dependency.

    return read_tabular_file(path, settings)


def is_per_agent(reference: str) -> bool:
    """Return whether `reference` names a function with an `agent` parameter, which returns that agent's data."""
    source = import_attribute(reference, "source")
    return callable(source) and "agent" in inspect.signature(source).parameters


def read_source(reference: str, agent: int, settings: "DatasetSettings") -> RawTable:
    """Read the object that `reference` names as module:attribute. May raise BadSetting.

    It is a (features, labels) tuple of arrays, a torch-style dataset of (features, label) samples, or a function that
    returns either.
    """
    source: Any = import_attribute(reference, "source")
    with wrap_user_errors(
        "source",
        f"cannot read (features, label) pairs from '{reference}'",
        "Return a dataset, or a tuple of two arrays.",
    ):
        if callable(source):
            source = source(**({"agent": agent} if is_per_agent(reference) else {}), **settings.kwargs)
        if not (isinstance(source, tuple) and len(source) == 2):
            samples = (source[index] for index in range(len(source))) if hasattr(source, "__len__") else source
            source = tuple(map(np.stack, zip(*((np.asarray(x), np.asarray(y)) for x, y in samples), strict=True)))
        features, labels = map(np.asarray, source)
    return _build_table(reference, {"x": features}, labels, None)


def _read_npz(path: Path, settings: "DatasetSettings") -> RawTable:
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                raise ValueError(f"its uncompressed size exceeds {MAX_FILE_BYTES >> 30} GiB")
        with np.load(path) as file:
            arrays = dict(file)
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise BadSetting("file", f"{path}: cannot read the file ({error}). Write it with numpy.savez.") from None
    all_names = ", ".join(arrays)

    def pop_array(key: str, requested_name: str | None) -> Array | None:
        """Remove and return the array that the setting `key` names. An exact match takes precedence."""
        if requested_name is None:
            return None
        for name in (requested_name, *arrays):
            if name in arrays and normalize_column_name(name) == normalize_column_name(requested_name):
                return arrays.pop(name)
        raise BadSetting(key, f"{path} has no array '{requested_name}'. Its arrays: {all_names}.")

    labels, groups = pop_array("label", settings.label), pop_array("partition", settings.partition_column)
    for name in settings.ignore:
        pop_array("ignore", name)
    return _build_table(str(path), arrays, labels, groups)


def _build_table(source: str, features: dict[str, Array], labels: Array | None, groups: Array | None) -> RawTable:
    """Validate arrays whose first axis is the sample, and combine them. May raise BadSetting."""
    arrays = [array for array in (*features.values(), labels, groups) if array is not None]
    if not features or len({array.shape[:1] for array in arrays}) > 1 or not arrays[0].ndim:
        raise BadSetting(
            "file",
            f"{source}: the arrays have the shapes {', '.join(str(array.shape) for array in arrays)}; "
            "expected at least one feature array, and the same number of rows in every array.",
        )
    if labels is not None and labels.size != len(labels):
        raise BadSetting("label", f"{source}: the labels have shape {labels.shape}; expected one label per row.")
    if not len(arrays[0]):
        raise BadSetting("file", f"{source} has no rows; expected at least one.")
    categorical = {
        name: CategoricalColumn.from_values(array)
        for name, array in features.items()
        if _is_text(array) and array.ndim == 1
    }
    for name, array in features.items():
        if name not in categorical:
            _require_numbers(source, name, array, allow_nan=array.ndim <= 2)
    targets: Array | CategoricalColumn | None = None
    if labels is not None and _is_text(labels):
        targets = CategoricalColumn.from_values(labels)
    elif labels is not None:
        _require_numbers(source, "label", labels, allow_nan=False)
        targets = labels.ravel().astype(float)
    return RawTable(
        source,
        *_concatenate_features(features),
        categorical,
        targets,
        None if groups is None else CategoricalColumn.from_values(groups),
    )


def _is_text(array: Array) -> bool:
    return array.dtype.kind in "US"


def _require_numbers(source: str, name: str, array: Array, allow_nan: bool) -> None:
    if array.dtype.kind not in "biuf":
        raise BadSetting("file", f"{source}: '{name}' has dtype {array.dtype}; expected real numbers.")
    # The sum is finite only if all entries are, and it needs no temporary array.
    if not np.isfinite(array.sum(dtype=np.float64)) and (not allow_nan or np.isinf(array).any()):
        invalid_values = "an infinite value" if allow_nan else "NaN or an infinite value"
        raise BadSetting("file", f"{source}: '{name}' contains {invalid_values}; expected finite numbers.")


def _concatenate_features(features: dict[str, Array]) -> tuple[list[str], Array]:
    """Return the names of all feature columns, and the numeric ones as an array [n, columns].

    If the only feature is an array of images, it keeps its shape.
    """
    first = next(iter(features.values()))
    if first.ndim > 2 and len(features) == 1:
        return list(features), first
    matrices = {name: array.reshape(len(array), -1) for name, array in features.items()}
    names = [
        f"{name}[{index}]" if matrix.shape[1] > 1 else name
        for name, matrix in matrices.items()
        for index in range(matrix.shape[1])
    ]
    numeric = [matrix for matrix in matrices.values() if not _is_text(matrix)] or [np.zeros((len(first), 0))]
    return names, numeric[0] if len(numeric) == 1 else np.concatenate(numeric, 1)
