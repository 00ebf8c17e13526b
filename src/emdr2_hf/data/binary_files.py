"""Parquet files, Excel workbooks and feedback files."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from emdr2_hf.data import limits
from emdr2_hf.data.columns import Columns, require_distinct
from emdr2_hf.data.feedback.store import FeedbackFile
from emdr2_hf.errors import InputError


def read_parquet(path: Path, file: IO[bytes], columns: Columns) -> Iterator[tuple[str, Any]]:
    try:
        metadata = parquet.read_metadata(file)
        limits.require_unpacked_size(
            path, sum(metadata.row_group(n).total_byte_size for n in range(metadata.num_row_groups))
        )
        schema, number, size = metadata.schema.to_arrow_schema(), 0, 0
        require_distinct(str(path), schema.names)
        # As dictionaries, repeated texts take their full size only a few rows at a time.
        texts = [field.name for field in schema if field.type in (pa.string(), pa.large_string())]
        table = parquet.ParquetFile(file, read_dictionary=texts, buffer_size=2**20, pre_buffer=False)
        for batch in table.iter_batches(1024, use_threads=False):
            for row in (row for start in range(0, len(batch), 16) for row in batch.slice(start, 16).to_pylist()):
                number += 1
                size += limits.size_of(place := f"{path}, row {number}", row)
                limits.require_unpacked_size(path, size)
                yield place, row
    except pa.ArrowException as error:
        raise InputError(f"{path} is a damaged or cut-off Parquet file: {error}") from None


def read_feedback(path: Path, file: IO[bytes], columns: Columns) -> Iterator[tuple[str, Any]]:
    """The reviewed questions of a feedback file. What only askers have said is never read."""
    reviews = FeedbackFile(path).reviews()
    if columns.main != "question":
        raise InputError(f"{path} is a feedback file, which holds questions and no passages.")
    if not reviews:
        raise InputError(f"{path} has no reviewed questions yet. Review some with `emdr2 review`.")
    return ((f"{path}, review {number}", review.as_question()) for number, review in enumerate(reviews, 1))


def read_workbook(path: Path, file: IO[bytes], columns: Columns) -> Iterator[tuple[str, Any]]:
    from emdr2_hf.data.workbooks.tables import workbook_rows  # openpyxl takes a while to import

    return workbook_rows(path, file, columns)
