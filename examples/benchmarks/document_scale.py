"""Time and memory of reading and splitting Markdown, at one size and at ten times it. Nothing is embedded.

The pages are synthetic, with headings, links, a list and a table. Each measurement has a new process.
"""

import argparse
import multiprocessing
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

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
        for label, together in (("A file for each section", False), ("One document", True)):
            costs = []
            for count in (flags.sections, 10 * flags.sections):
                with tempfile.TemporaryDirectory() as scratch:
                    for number in range(count):
                        with Path(scratch, f"{0 if together else number}.md").open("a") as file:
                            file.write(section(number))
                    costs.append(pool.submit(read, Path(scratch), flags.model).result())
            growth = f"{costs[1][0] / costs[0][0]:.1f}x, {costs[1][1] / max(costs[0][1], 1):.1f}x"
            lines.append([label, *("{:.1f} s, {:.0f} MB, {:,} passages".format(*cost) for cost in costs), growth])
    sizes = [f"{count:,} sections" for count in (flags.sections, 10 * flags.sections)]
    print(f"{hardware()}\n\n{table(['Time, memory added', *sizes, 'Growth'], lines)}")


if __name__ == "__main__":
    main()
