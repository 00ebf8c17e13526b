"""Building and searching an exact index of synthetic vectors, at a tenth of the size and at the whole.

The passages stream from a JSON Lines file through the package's own loader and builder; only the encoder is
replaced, by random numbers. Each measurement has a new process, and its peak includes Python and the libraries.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import faiss
import numpy as np

from emdr2_hf import PassageIndex, load_passages
from emdr2_hf.index.build import PassageEncoder, build_index
from emdr2_hf.index.corpus import Corpus
from measure import hardware, measure, peak_bytes, table

QUERIES, DEPTH, TURNS = 64, 50, 5


def build(folder: Path, width: int, dtype: str) -> list[float]:
    random = np.random.default_rng(0)
    encoder = PassageEncoder(lambda _, texts: random.random((len(texts), width), np.float32) - 0.5, width, {})
    options = {"path": folder / "index", "dtype": dtype, "progress": False}
    cost = measure(lambda: build_index(Corpus(load_passages(folder / "passages.jsonl").data.table), encoder, **options))
    return [cost.seconds, peak_bytes() / 1e9]


def search(folder: Path, width: int) -> list[float]:
    queries = np.random.default_rng(1).standard_normal((QUERIES, width), np.float32)
    index = PassageIndex.from_pretrained(folder / "index")
    found = index.search(queries, DEPTH)
    peak, bare = peak_bytes(), faiss.IndexFlatIP(width)
    bare.add(np.load(folder / "index/embeddings.npy", mmap_mode="r"))
    expected = bare.search(queries, DEPTH)[1]
    same = np.mean([np.isin([int(hit.id) for hit in hits], rows) for hits, rows in zip(found, expected, strict=True)])
    turns = [[measure(lambda s=s: s.search(queries, DEPTH)).seconds for s in (index, bare)] for _ in range(TURNS)]
    return [peak / 1e9, *map(median, zip(*turns, strict=True)), 100 * same]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=2_000_000)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--dtype", default="float32", choices=("float32", "float16"))
    parser.add_argument("--scratch", help="folder for the temporary files")
    flags = parser.parse_args()
    columns = {}
    for count in (flags.count // 10, flags.count):
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
        with pool, tempfile.TemporaryDirectory(dir=flags.scratch) as scratch:
            folder = Path(scratch)
            with (folder / "passages.jsonl").open("w") as file:
                file.writelines(f'{{"text": "Synthetic passage number {row}."}}\n' for row in range(count))
            built = pool.submit(build, folder, flags.width, flags.dtype).result()
            size = (folder / "index/embeddings.npy").stat().st_size / 1e9
            columns[f"{count:,}"] = [size, *built, *pool.submit(search, folder, flags.width).result()]
    names = ["Index, GB", "Build, s", "Build peak, GB", "Search peak, GB", "Search, s", "Bare faiss, s", "Same hits, %"]
    print(f"{hardware()}; {QUERIES} queries for {DEPTH} hits, median of {TURNS} turns\n")
    rows = [
        [name, *(f"{value:.2f}" for value in values)] for name, *values in zip(names, *columns.values(), strict=True)
    ]
    print(table([f"{flags.dtype} vectors", *columns], rows))


if __name__ == "__main__":
    main()
