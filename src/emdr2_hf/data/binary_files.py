"""Parquet files and Excel workbooks."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from emdr2_hf._words import counted
from emdr2_hf.data import limits
from emdr2_hf.data.cell_formats import CellFormats
from emdr2_hf.data.columns import Columns, require_distinct
from emdr2_hf.data.grids import NoHeaderError, Row, grid_records
from emdr2_hf.errors import InputError, warn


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


def read_workbook(path: Path, file: IO[bytes], columns: Columns) -> Iterator[tuple[str, Any]]:
    """The rows of every visible sheet that has a header."""
    import openpyxl  # it takes a while to import

    refusals = []
    try:
        limits.require_unpacked_size(path, sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()))
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        found = False
        if hidden := [sheet.title for sheet in sheets if sheet.sheet_state != "visible"]:
            warn(f"{path}: skipped {counted(len(hidden), 'hidden sheet')}: {', '.join(map(repr, hidden)):.200}.")
        for sheet in (sheet for sheet in sheets if sheet.title not in hidden):
            try:
                for record in grid_records(_sheet_rows(path, sheet), columns, ragged=True):
                    found = True
                    yield record
            except NoHeaderError as error:
                refusals.append((sheet.title, error))
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise InputError(f"{path} is a damaged workbook, or another kind of zip file: {error}") from None
    for title, refusal in refusals:
        if not found:
            raise refusal
        warn(f"{path}: skipped the sheet {title!r}, which has no {columns.main!r} column.")


def _sheet_rows(path: Path, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some writers state too few rows
    shown = CellFormats().shown
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield f"{path}, sheet {sheet.title!r}, row {number}", [shown(cell.value, cell.number_format) for cell in cells]
