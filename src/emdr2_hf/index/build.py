"""Building an index: embedding the passages a block at a time, and training an approximate index on request."""

import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import torch

from emdr2_hf.core.errors import InputError, progress_bar, warn
from emdr2_hf.core.settings import VECTOR_DTYPES
from emdr2_hf.core.validation import require_known
from emdr2_hf.index import faiss_search
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.search import ExactSearch, FaissSearch, search_backends
from emdr2_hf.index.store import IndexStore, Manifest, require_index_folder
from emdr2_hf.index.vectors import Vectors, append_vectors, rows_written
from emdr2_hf.storage.files import locked, make_folder
from emdr2_hf.storage.folders import MANIFEST_FILE, PASSAGES_FILE, VECTORS_FILE

# What a build will need, said before it starts.


_LONG_BUILD = 20_000  # passages
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def check_resources(count: int, ram: int, disk: int, folder: Path | None) -> None:
    """Log the needs of a long build, and refuse one that cannot fit."""
    needs = f"Indexing {count:,} passages needs about {size_text(ram)} of RAM"
    needs += f" and {size_text(disk)} of disk." if folder else "."
    free_ram = available_ram()
    if ram > free_ram:
        raise InputError(
            f"{needs} Only {size_text(free_ram)} of RAM is available. Store the vectors as float16 (dtype), "
            'or build a compressed index (factory "ivfpq") into a folder.'
        )
    if folder:
        free_disk = shutil.disk_usage(folder).free
        if disk > free_disk:
            raise InputError(
                f"{needs} Only {size_text(free_disk)} is free in {folder}. Store the vectors as float16 (dtype), "
                "or choose another folder."
            )
    if count >= _LONG_BUILD:
        logging.getLogger(__name__).warning(needs)


def available_ram() -> int:
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    available = int(psutil.virtual_memory().available)
    return min(available, int(limit)) if limit.isdigit() else available


def size_text(size: float) -> str:
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    if size >= 1e6:
        return f"{size / 1e6:,.1f} MB"
    return f"{size / 1e3:,.1f} kB"


# The build itself.


BLOCK_ROWS = 512
_MINIMUM_RECALL = 0.9
_RECALL_QUERIES = 256
_RECALL_DEPTH = 10


@dataclass(frozen=True)
class PassageEncoder:
    """`embed` maps titles and texts to a [passages, width] array. `reads_vectors` is set for hybrid search."""

    embed: Callable[[list[str], list[str]], np.ndarray]
    width: int
    fingerprint: dict[str, Any]
    reads_vectors: bool = False


def build_index(
    corpus: Corpus,
    encoder: PassageEncoder,
    *,
    path: Path | None = None,
    dtype: str = "float32",
    factory: str | None = None,
    search_parameters: str | None = None,
    backend: str | None = None,
    next_id: int = 0,
    blocks_from: Callable[[int], Iterable[np.ndarray]] | None = None,
    passages_file: Path | None = None,
    progress: bool = True,
) -> IndexStore:
    """Embed the passages in memory, or into the folder `path`, where an interrupted build of the same index resumes.

    A caller that has the vectors already gives `blocks_from(row)`, and one that has saved the corpus its file.
    """
    require_known("dtype", dtype, VECTOR_DTYPES)
    factory = None if factory is None or factory.lower() == "flat" else factory
    if search_parameters and not factory:
        raise InputError("search_parameters apply to an approximate index: give a factory too.")
    if backend is not None:
        search_backends.get(backend)
        if factory:
            raise InputError("Give a faiss factory or a search back end, not both.")
    manifest = Manifest(
        count=len(corpus),
        width=encoder.width,
        dtype=dtype,
        corpus=corpus.digest,
        encoder=encoder.fingerprint,
        backend=backend,
        next_id=next_id,
        columns=corpus.table.column_names,
        splitting=corpus.splitting,
    )
    vector_bytes = manifest.count * manifest.width * np.dtype(dtype).itemsize
    ram = vector_bytes
    disk = vector_bytes if passages_file else vector_bytes + corpus.table.nbytes
    approximate = None
    if factory:
        factory = faiss_search.factory_string(factory, *manifest.shape)
        approximate = faiss_search.new_index(factory, manifest.width, search_parameters)
        if encoder.reads_vectors:
            faiss_search.require_vectors(approximate)
        size = manifest.count * faiss_search.bytes_per_vector(approximate, factory)
        sample = 4 * manifest.width * faiss_search.training_rows(approximate, manifest.count)
        ram = size + sample + (0 if path else vector_bytes)
        disk += size

    blocks = blocks_from or (lambda row: embed_rows(corpus.table, encoder, dtype, row, progress))

    def finish(vectors: Vectors) -> IndexStore:
        if approximate is None:
            return IndexStore(corpus, manifest, vectors)
        faiss_search.fill(approximate, vectors)
        recall = _measure_recall(approximate, vectors, str(factory))
        built = replace(manifest, factory=factory, search_parameters=search_parameters, recall=recall)
        return IndexStore(corpus, built, approximate)

    if path is None:
        check_resources(manifest.count, ram, 0, None)
        return finish(Vectors.collect(blocks(0), manifest.shape, dtype))
    with _unfinished_vectors(path, manifest) as file:
        written = rows_written(file, manifest.shape, dtype) * vector_bytes // manifest.count
        # Given vectors come from a training run, which maps only its share of them and has stated its needs.
        check_resources(0 if blocks_from else manifest.count, 0 if blocks_from else ram, disk - written, path)
        append_vectors(file, manifest.shape, dtype, blocks, BLOCK_ROWS)
        files = {VECTORS_FILE: file} | ({PASSAGES_FILE: passages_file} if passages_file else {})
        version = finish(Vectors.open(file, manifest.shape, dtype)).save(path, files)
        built = IndexStore.open(path, corpus if passages_file else None)
        built.saved_alone[path.resolve()] = version
        return built


def embed_rows(
    passages: pa.Table, encoder: PassageEncoder, dtype: str, row: int, progress: bool
) -> Iterator[np.ndarray]:
    """The vectors of the passages from `row` on, a block at a time."""
    count = len(passages)
    with progress_bar(progress, total=count, initial=row, desc="Indexing", unit="passage", leave=False, delay=1) as bar:
        for start in range(row, count, BLOCK_ROWS):
            block = passages.slice(start, BLOCK_ROWS)
            with np.errstate(over="ignore"):
                vectors = encoder.embed(block["title"].to_pylist(), block["text"].to_pylist()).astype(dtype, copy=False)
            finite = np.isfinite(vectors).all(1)
            if not finite.all():
                raise InputError(
                    f"The vector of passage {block['id'][int(finite.argmin())].as_py()!r} is not finite in {dtype}. "
                    "The encoder has diverged or overflowed."
                )
            yield vectors
            bar.update(len(block))


@contextmanager
def _unfinished_vectors(path: Path, manifest: Manifest) -> Iterator[Path]:
    """The file to embed into. It outlives a failed build, and is reused only for the same encoder and passages."""
    require_index_folder(path)
    folder = path / ".unfinished"
    make_folder(path)
    with locked(path / ".embedding", f"Another process is building an index in {path}."):
        make_folder(folder)
        try:
            # A file with another link is part of a finished index, and must not be written again.
            resumable = Manifest.load(folder) == manifest and (folder / VECTORS_FILE).stat().st_nlink == 1
        except (InputError, FileNotFoundError):
            resumable = False
        if not resumable:
            (folder / MANIFEST_FILE).unlink(missing_ok=True)
            (folder / VECTORS_FILE).unlink(missing_ok=True)
            manifest.save(folder)
        yield folder / VECTORS_FILE
        shutil.rmtree(folder, ignore_errors=True)


def _measure_recall(index: Any, vectors: Vectors, factory: str) -> float:
    """The share of a passage's exact nearest neighbours, itself aside, that the index finds, over a random sample."""
    count = len(vectors.array)
    sample = np.random.default_rng(1).choice(count, min(count, _RECALL_QUERIES), replace=False)
    queries = torch.from_numpy(vectors.array[sample]).float()
    depth = min(count, _RECALL_DEPTH + 1)
    exact = ExactSearch(vectors.array)(queries, depth)[1].tolist()
    found = FaissSearch(index)(queries, depth)[1].tolist()
    hits = [row in got for own, rows, got in zip(sample, exact, found, strict=True) for row in rows if row != own]
    recall = sum(hits) / len(hits) if hits else 1.0
    if recall < _MINIMUM_RECALL:
        warn(
            f"The {factory} index finds only {recall:.0%} of the {_RECALL_DEPTH} nearest passages that exact search "
            "finds. Raise nprobe or efSearch in search_parameters, compress less, or use the exact index."
        )
    return recall
