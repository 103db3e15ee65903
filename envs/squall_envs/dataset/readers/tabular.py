"""Reading of CSV, TSV and Parquet files, which requires the optional dependency `pyarrow`."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from squall_core.errors import BadSetting
from squall_envs.dataset.raw_table import RawTable
from squall_envs.dataset.readers.column_builder import BLOCK_BYTES, Block, TableReader, build_table
from squall_envs.dataset.readers.csv_reader import open_csv

if TYPE_CHECKING:
    from squall_envs.dataset.settings import DatasetSettings


def read_tabular_file(path: Path, settings: "DatasetSettings") -> RawTable:
    """Read `path` as Parquet if its suffix is .parquet or .pq, or else as delimited text. May raise BadSetting."""
    is_parquet = path.suffix.lower() in (".parquet", ".pq")
    try:
        return build_table(_open_parquet(path) if is_parquet else open_csv(path, settings), path, settings)
    except (pa.ArrowException, csv.Error, UnicodeError) as error:
        raise BadSetting("file", f"{path}: cannot read the file ({error}). Save it as CSV in UTF-8.") from None


def _open_parquet(path: Path) -> TableReader:
    file = pyarrow.parquet.ParquetFile(path, buffer_size=BLOCK_BYTES, pre_buffer=False)
    # pandas stores an unnamed index in columns with this prefix.
    names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]

    def iterate_blocks() -> Iterator[Block]:
        next_row_number = 1
        for batch in file.iter_batches(max(1, BLOCK_BYTES // (8 * max(1, len(names)))), columns=names):
            yield batch, next_row_number + np.arange(len(batch))
            next_row_number += len(batch)

    return TableReader(names, iterate_blocks())
