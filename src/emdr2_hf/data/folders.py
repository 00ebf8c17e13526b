"""The files of a folder, at any depth."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from emdr2_hf.data.account import Account, Why, printable
from emdr2_hf.data.columns import Columns
from emdr2_hf.data.documents.readers import suffix
from emdr2_hf.data.files import Rows, file_rows
from emdr2_hf.data.ignoring import against_any_reading
from emdr2_hf.errors import InputError, readable

TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx", ".xlsm")
WHOLE_FOLDER = Path()


def files_in(
    root: Path, against: Callable[[Path], Why | None], account: Account, part: Path = WHOLE_FOLDER
) -> dict[str, Path]:
    """By their names, in order. `against` says why to leave an entry out, and `part` is the only one to look in."""

    def walk(name: Path) -> Iterator[tuple[str, Path]]:
        path = root / name
        try:
            with readable(path):
                if name != WHOLE_FOLDER and (why := against(name)):
                    account.left_out[name_of(name)] = why
                elif path.is_file():
                    yield name_of(name), path
                elif path.is_dir():
                    for entry in (name / child for child in sorted(os.listdir(path), key=os.path.normcase)):  # noqa: PTH208
                        if part == WHOLE_FOLDER or entry.is_relative_to(part) or part.is_relative_to(entry):
                            yield from walk(entry)
                else:
                    raise InputError(f"{path} is a broken link, a pipe or a device.")
        except InputError as error:
            account.fail(name_of(name), error)

    return dict(walk(WHOLE_FOLDER))


def table_rows(folder: Path, columns: Columns) -> Rows:
    """The rows of every table in a folder, such as one of questions. Any fault is an error."""
    account = Account(str(folder))
    files = files_in(folder, lambda name: against_any_reading(folder / name), account)
    tables = {name: path for name, path in files.items() if suffix(path) in TABLE_SUFFIXES}
    account.left_out |= {name: Why.NO_READER for name in files if name not in tables}
    account.require_all_readable()
    account.report()
    for path in tables.values():
        yield from file_rows(path, columns)


def name_of(relative: Path) -> str:
    """What passages and accounts call an entry of a folder."""
    return printable(relative.as_posix())
