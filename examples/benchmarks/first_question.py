"""How long the first search takes after loading a model and after editing its index, with both kinds of BM25.

The given passages are repeated, each time with another last word, up to each size. Their vectors are random, and the
re-ranker is off, since its time does not depend on the index. The files are in the system's cache.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import cycle, islice

import numpy as np
import pyarrow as pa

from emdr2_hf import EMDR2ForOpenQA, PassageIndex, load_passages
from emdr2_hf.index.build import build_index
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.modeling.parts import passage_encoder
from measure import hardware, table

QUESTIONS = ["Who was the first president of the country?", "When did the war end?", "Where is the largest city?"]


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def build(flags: argparse.Namespace, count: int, folder: str) -> float:
    model = EMDR2ForOpenQA.from_pretrained(flags.model, index=False) if flags.model else EMDR2ForOpenQA.from_preset()
    given = load_passages(flags.passages)[:]
    titles, texts = (list(islice(cycle(given[name]), count)) for name in ("title", "text"))
    texts = [f"{text} copy{row // len(given['text'])}" for row, text in enumerate(texts)]
    corpus = Corpus(pa.table({"id": list(map(str, range(count))), "title": titles, "text": texts}))
    own, random = passage_encoder(model.retriever), np.random.default_rng(0)
    encoder = replace(own, embed=lambda _, texts: (random.random((len(texts), own.width), np.float32) - 0.5) / 6)
    model.index = PassageIndex(build_index(corpus, encoder, progress=False))
    return seconds(lambda: model.save_pretrained(folder))


def ask(folder: str) -> list[float]:
    started = time.perf_counter()
    model = EMDR2ForOpenQA.from_pretrained(folder, rerank_top_k=0)
    times = [time.perf_counter() - started, *(seconds(lambda q=q: model.retrieve(q)) for q in QUESTIONS[:2])]
    times.append(seconds(lambda: model.add_passages([{"id": "new", "text": "The largest city is Tartu."}])))
    return [*times, seconds(lambda: model.retrieve(QUESTIONS[2]))]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passages")
    parser.add_argument("--counts", nargs="+", type=int, default=[50_000, 500_000])
    parser.add_argument("--model", help="a saved model, in place of the small preset")
    flags, columns = parser.parse_args(argv), []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for count in flags.counts:
            with tempfile.TemporaryDirectory() as folder:
                columns.append([pool.submit(build, flags, count, folder).result(), *pool.submit(ask, folder).result()])
    names = [
        "Index keywords, save",
        "Load",
        "First question",
        "Second question",
        "Add a passage",
        "Next question",
    ]
    lines = [[name, *(f"{value:.2f}" for value in values)] for name, *values in zip(names, *columns, strict=True)]
    print(f"{hardware()}\n\n{table(['Seconds', *(f'{count:,} passages' for count in flags.counts)], lines)}")


if __name__ == "__main__":
    main()
