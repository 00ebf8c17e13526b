"""Indexing, an update and an answer at several numbers of files, each with its time and its process's peak memory.

The pages are synthetic, of 2 kB each. An update follows an edit that keeps one file's size and time.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from document_scale import write_files
from emdr2_hf import EMDR2ForOpenQA
from emdr2_hf.cli.trials import TINY, write_backbones
from measure import hardware, peak_bytes, table

QUESTIONS = [f"What is the price of part B-{number % 8} in part {number}?" for number in range(8)]


def build(start: str, documents: Path, saved: Path) -> float:
    model = EMDR2ForOpenQA.from_pretrained(start, index=False).run_on()
    started = time.perf_counter()
    model.index_passages(documents)
    model.save_pretrained(saved)
    return time.perf_counter() - started


def update(_: str, documents: Path, saved: Path) -> float:
    page = documents / "7.md"
    before = page.stat()
    page.write_text(page.read_text().replace("thirty", "twenty", 1))
    os.utime(page, ns=(before.st_atime_ns, before.st_mtime_ns))
    model = EMDR2ForOpenQA.from_pretrained(saved).run_on()
    started = time.perf_counter()
    changes = model.sync_passages()
    model.save_pretrained(saved)
    assert changes.changed == [page.name], changes
    return time.perf_counter() - started


def answer(_: str, __: Path, saved: Path) -> float:
    model = EMDR2ForOpenQA.from_pretrained(saved).run_on()
    model.answer("When are claims due?")
    started = time.perf_counter()
    for question in QUESTIONS:
        model.answer(question)
    return (time.perf_counter() - started) / len(QUESTIONS)


def with_peak(task: Callable[..., float], *arguments: object) -> tuple[float, int]:
    return task(*arguments), peak_bytes()


def tiny_model(folder: Path) -> str:
    write_backbones(folder, TINY)
    settings = {"lexical": "bm25", "scorers": ["sentence_bm25"]}
    EMDR2ForOpenQA.from_backbones(folder / "retriever", folder / "reader", **settings).save_pretrained(folder / "model")
    return str(folder / "model")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--model", help="a saved model, in place of a tiny one with random weights")
    flags, lines = parser.parse_args(argv), []
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as scratch:
        start = flags.model or tiny_model(Path(scratch))
        for count in flags.files:
            documents, saved = Path(scratch, f"documents-{count}"), Path(scratch, f"model-{count}")
            documents.mkdir()
            write_files(documents, count)
            costs = [pool.submit(with_peak, task, start, documents, saved).result() for task in (build, update, answer)]
            cells = [f"{seconds:.2f} s, {peak / 1e9:.2f} GB" for seconds, peak in costs]
            lines.append([f"{count:,}", *cells, f"{costs[1][0] / costs[0][0]:.1%}"])
    print(f"{hardware()}\n\n{table(['Files', 'Indexing', 'An update', 'An answer', 'Update over indexing'], lines)}")


if __name__ == "__main__":
    main()
