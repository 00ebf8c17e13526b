"""Time and memory of reading and splitting documents, at one size and at ten times it. Nothing is embedded.

The pages are synthetic, with headings, links, a list and a table, and so is the workbook.
Each measurement has a new process.
"""

import argparse
import multiprocessing
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import openpyxl
from openpyxl.worksheet.cell_range import CellRange

from emdr2_hf import EMDR2ForOpenQA, load_passages
from emdr2_hf.processing.lengths import split_to_fit
from measure import hardware, measure, table

WORDS = ["claims", "are", "due", "within", "thirty", "days", "of", "the", "trip", "and", "a", "manager", "signs"]


def section(number: int) -> str:
    """About 2 kB."""
    choices = random.Random(number).choices

    def sentences(count: int) -> str:
        return " ".join(f"{' '.join(choices(WORDS, k=12)).capitalize()}." for _ in range(count))

    steps = "".join(f"{n}. {sentences(1)}\n" for n in range(1, 5))
    rows = "".join(f"| B-{n} | {n * number} |\n" for n in range(8))
    prose = f"{sentences(12)} See [the **rules**](rules.md).\n\n{sentences(10)}"
    return f"## Part {number}\n\n{prose}\n\n{steps}\n| Part | Price |\n|---|---|\n{rows}\n"


def write_files(folder: Path, count: int) -> None:
    for number in range(count):
        (folder / f"{number}.md").write_text(section(number))


def write_document(folder: Path, count: int) -> None:
    (folder / "all.md").write_text("".join(map(section, range(count))))


def write_workbook(folder: Path, count: int) -> None:
    """Each section is ten rows under one merged label."""
    book = openpyxl.Workbook()
    book.active.append(["Group", "Part", "Note", "Stock", "Price"])
    for number in range(10 * count):
        note = " ".join(random.Random(number).choices(WORDS, k=6))
        book.active.append([f"Group {number // 10}", f"B-{number}", note, number % 97, number / 8])
        book.active.cell(number + 2, 5).number_format = "#,##0.00"
    # merge_cells would compare each new range with all the others.
    book.active.merged_cells.ranges = {CellRange(f"A{row}:A{row + 9}") for row in range(2, 10 * count, 10)}
    book.save(folder / "parts.xlsx")


WRITERS = {
    "A file for each section": write_files,
    "One document": write_document,
    "A workbook, with ten rows for each section": write_workbook,
}


def read(folder: Path, saved: str | None) -> tuple[float, float, int]:
    model = EMDR2ForOpenQA.from_pretrained(saved, index=False) if saved else EMDR2ForOpenQA.from_preset()
    parts = [model.retriever.processor, model.reader.processor]
    cost = measure(lambda: len(split_to_fit(load_passages(folder).data.table, parts, "auto")))
    return cost.seconds, cost.added_bytes / 1e6, cost.result


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", type=int, default=500, help="of 2 kB each, at the smaller size")
    parser.add_argument("--model", help="a saved model, in place of the small preset")
    flags, lines = parser.parse_args(argv), []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for label, write in WRITERS.items():
            costs = []
            for count in (flags.sections, 10 * flags.sections):
                with tempfile.TemporaryDirectory() as scratch:
                    write(Path(scratch), count)
                    costs.append(pool.submit(read, Path(scratch), flags.model).result())
            growth = f"{costs[1][0] / costs[0][0]:.1f}x, {costs[1][1] / max(costs[0][1], 1):.1f}x"
            lines.append([label, *("{:.1f} s, {:.0f} MB, {:,} passages".format(*cost) for cost in costs), growth])
    sizes = [f"{count:,} sections" for count in (flags.sections, 10 * flags.sections)]
    print(f"{hardware()}\n\n{table(['Time, memory added', *sizes, 'Growth'], lines)}")


if __name__ == "__main__":
    main()
