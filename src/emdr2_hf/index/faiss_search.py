"""Everything that touches faiss, which is imported on first use."""

import functools
import importlib.util
import math
import os
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.words import counted
from emdr2_hf.index.vectors import HEADROOM, Vectors
from emdr2_hf.storage.files import reading

# What is particular to some parts of a faiss index: what they cannot do, and what they need set.
#
# faiss cannot be asked. It raises only once an index is full, and for some kinds it crashes or returns wrong values.


_DECODED_BLOCK = 32  # faiss decodes fast-scan codes as if every block had this size


def _is_a(part: Any, name: str) -> bool:
    """`isinstance` by a class's name, since not every release of faiss has every class."""
    return any(kind.__name__ == name for kind in type(part).__mro__)


def _can_refine(part: Any) -> bool:
    """Whether it scores single rows, as the index in `Refine(...)` must."""
    return any(_is_a(part, name) for name in ("IndexFlatCodes", "IndexHNSW", "IndexPreTransform", "VectorTransform"))


def _loses_vectors(part: Any) -> bool:
    """Whether the vectors that faiss decodes through this part, if any, are not those that its search scores."""
    if _is_a(part, "PCAMatrix"):
        return bool(part.eigen_power)  # it whitens
    if _is_a(part, "ITQTransform") or _is_a(part, "IndexIVFFlatDedup") or _is_a(part, "IndexIVFSpectralHash"):
        return True
    if hasattr(part, "rabitq"):  # of its codes, faiss decodes the first bit alone, and only without lists
        return _is_a(part, "IndexIVF") or getattr(part.rabitq, "nb_bits", 1) > 1
    return getattr(part, "bbs", _DECODED_BLOCK) != _DECODED_BLOCK


def _link_decoder(part: Any) -> None:
    """Fast-scan lists are read from a file, or copied, without the pointer to their decoder. Decoding then crashes."""
    if not _is_a(part, "IndexIVFFastScan"):
        return
    for name in ("pq", "aq", "sq", "rabitq"):
        if hasattr(part, name):
            part.fine_quantizer = getattr(part, name)


def _quieten_training(part: Any) -> None:
    """A small corpus gets a line on stderr for each of hundreds of codebooks. The measured recall says more."""
    if _is_a(part, "Index") and hasattr(part, "pq"):
        part.pq.cp.min_points_per_centroid = 1


# Importing faiss, and making, filling and saving its indexes.


_MAX_TRAINING_ROWS = 65_536
_ROWS_PER_LIST = 40
_LOCK = threading.Lock()
_NO_VECTORS = (
    "This kind of faiss index cannot give its vectors back, which hybrid search, filters and edits need. "
    'Index the passages with hnsw or ivfpq, or end the factory string with ",RFlat".'
)


def available() -> bool:
    return importlib.util.find_spec("faiss") is not None


def _faiss() -> Any:
    if not available():
        raise InputError("This needs faiss. Install the package's 'cpu' extra (faiss-cpu) or 'gpu' extra (faiss-gpu).")
    return _imported()


@functools.cache
def _imported() -> Any:
    if shares_badly():
        os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "TRUE")
    import faiss

    if shares_badly():
        faiss.omp_set_num_threads(1)
    if hasattr(os, "register_at_fork"):  # a forked DataLoader worker would wait for threads that it does not have
        os.register_at_fork(after_in_child=lambda: faiss.omp_set_num_threads(1))
    return faiss


def shares_badly() -> bool:
    """On macOS, faiss and torch each bring an OpenMP runtime, and crash together. faiss gets one thread there."""
    return sys.platform == "darwin"


def gpu_count() -> int:
    """0 with faiss-cpu."""
    return int(_faiss().get_num_gpus()) if available() else 0


def on_gpus(index: Any, gpus: list[int]) -> Any:
    """A copy spread over these GPUs. faiss raises RuntimeError for a kind that it cannot move, or that does not fit."""
    faiss = _faiss()
    options = faiss.GpuMultipleClonerOptions()
    options.shard = True
    return faiss.index_cpu_to_gpus_list(index, options, gpus)


def flat_view(vectors: Vectors) -> Any:
    """An exact inner-product index that reads the vectors where they are."""
    faiss = _faiss()
    count, width = vectors.array.shape
    half = vectors.array.dtype == np.float16
    empty = faiss.index_factory(width, "SQfp16" if half else "Flat", faiss.METRIC_INNER_PRODUCT)
    # A serialised flat index is a header, then the vectors. The header has the row count at byte 8
    # and ends with the length of the data: in bytes for fp16, in floats for fp32.
    header = faiss.serialize_index(empty).copy()
    header[8:16] = np.array([count], np.int64).view(np.uint8)
    header[-8:] = np.array([vectors.array.nbytes if half else vectors.array.size], np.int64).view(np.uint8)
    serialised = vectors.buffer[HEADROOM - len(header) :]
    serialised[: len(header)] = header
    index = faiss.read_index(faiss.ZeroCopyIOReader(faiss.swig_ptr(serialised), serialised.size))
    index.referenced_objects = [serialised]
    return index


def factory_string(factory: str, count: int, width: int) -> str:
    """Expand the short names "hnsw" and "ivfpq" for a corpus of this size."""
    if factory.lower() == "hnsw":
        return "HNSW32,Flat"
    if factory.lower() == "ivfpq":
        lists = max(1, min(int(math.sqrt(count)), count // _ROWS_PER_LIST))
        codes = next(n for n in range(max(1, width // 2), 0, -1) if width % n == 0)
        return f"IVF{lists},PQ{codes}x4fs"
    return factory


def new_index(factory: str, width: int, search_parameters: str | None) -> Any:
    """An empty approximate index, made before any passage is embedded so that a mistake costs nothing."""
    faiss = _faiss()
    try:
        index = faiss.index_factory(width, factory, faiss.METRIC_INNER_PRODUCT)
    except RuntimeError as error:
        raise InputError(f"faiss cannot make a {factory!r} index of width {width}: {cause(error)}") from None
    problem = next(_search_problems(index), None)
    if problem:
        raise InputError(f"A {factory!r} index cannot be used: {problem}. Choose hnsw, ivfpq or another factory.")
    for part in _parts(index):
        _quieten_training(part)
    # faiss's own defaults, one list or 16 candidates, lose most of the neighbours.
    inverted = faiss.try_extract_index_ivf(index)
    if inverted is not None:
        inverted.nprobe = min(inverted.nlist, max(16, inverted.nlist // 8))
    elif "HNSW" in factory:
        set_parameters(index, "efSearch=128")
    if search_parameters:
        set_parameters(index, search_parameters)
    return index


def _parts(index: Any, only_stored: bool = False) -> Iterator[Any]:
    """An index and all that it wraps. With `only_stored`, those through which a stored vector is decoded."""
    faiss = _faiss()
    part = faiss.downcast_index(index)
    yield part
    if isinstance(part, faiss.IndexPreTransform):
        for place in range(part.chain.size()):
            yield faiss.downcast_VectorTransform(part.chain.at(place))
    names = ["index", "storage", "refine_index"]
    if not only_stored:
        names += ["base_index", "quantizer"]
    for name in names:
        inner = getattr(part, name, None)
        if isinstance(inner, faiss.Index):
            yield from _parts(inner, only_stored)


def _search_problems(index: Any) -> Iterator[str]:
    faiss = _faiss()
    if index.metric_type != faiss.METRIC_INNER_PRODUCT:
        yield "it ranks by distance, and not by inner product"
    for part in _parts(index):
        if isinstance(part, faiss.IndexIDMap | faiss.IndexRowwiseMinMaxBase):
            yield "it takes no vectors by row"
        if isinstance(part, faiss.IndexRefine) and not all(map(_can_refine, _parts(part.refine_index))):
            yield "faiss cannot refine with lists or with fast-scan codes"
        if isinstance(part, faiss.IndexIVF) and part.by_residual and faiss.try_extract_index_ivf(part.quantizer):
            yield "faiss cannot encode residuals against centroids that are themselves in lists"


def require_vectors(index: Any) -> None:
    """Refuse an index, empty or full, that cannot give its vectors back."""
    if any(map(_loses_vectors, _parts(index, only_stored=True))):
        raise InputError(_NO_VECTORS)


def set_parameters(index: Any, parameters: str) -> None:
    try:
        _faiss().ParameterSpace().set_index_parameters(index, parameters)
    except RuntimeError as error:
        raise InputError(f"faiss refused the search parameters {parameters!r}: {cause(error)}") from None


def bytes_per_vector(index: Any, factory: str) -> int:
    """An estimate of the memory that each added vector takes, with its id and graph links."""
    try:
        code = index.sa_code_size()
    except RuntimeError:
        code = 4 * index.d
    graph = re.match(r"(?:[^,]*,)*HNSW(\d*)", factory)
    links = 8 * int(graph[1] or 32) + 16 if graph else 0
    return int(code + 8 + links)


def training_rows(index: Any, count: int) -> int:
    if index.is_trained:
        return 0
    inverted = _faiss().try_extract_index_ivf(index)
    return min(count, max(_MAX_TRAINING_ROWS, _ROWS_PER_LIST * inverted.nlist if inverted else 0))


def fill(index: Any, vectors: Vectors) -> None:
    """Train on a random sample, since a corpus's first rows are seldom typical of it, and add every vector."""
    count = len(vectors.array)
    try:
        rows = training_rows(index, count)
        if rows:
            sample = np.sort(np.random.default_rng(0).choice(count, rows, replace=False))
            index.train(vectors.array[sample].astype(np.float32, copy=False))
    except RuntimeError as error:
        raise InputError(f"faiss cannot build this index from {counted(count, 'passage')}: {cause(error)}") from None
    for block in vectors.blocks():
        add(index, block)


def add(index: Any, block: np.ndarray) -> None:
    try:
        index.add(block.astype(np.float32, copy=False))
    except RuntimeError as error:
        raise InputError(f"faiss cannot add {counted(len(block), 'passage')} to this index: {cause(error)}") from None


def reconstruct(index: Any, rows: np.ndarray) -> np.ndarray:
    """The vectors of some rows, as far as an approximate index has kept them."""
    require_vectors(index)
    try:
        _prepare_decoding(index)
        return np.asarray(index.reconstruct_batch(rows))
    except RuntimeError as error:
        raise InputError(f"{_NO_VECTORS} faiss says: {cause(error)}") from None


def _prepare_decoding(index: Any) -> None:
    """This is done at each use, since pickle and `copy.deepcopy` make indexes too."""
    with _LOCK:
        for part in _parts(index, only_stored=True):
            _link_decoder(part)
            if isinstance(part, _faiss().IndexIVF) and part.direct_map.no():
                part.make_direct_map()


def emptied(index: Any) -> Any:
    """A copy with the same training and settings, and no vectors."""
    faiss = _faiss()
    copy = faiss.deserialize_index(faiss.serialize_index(index))
    inverted = faiss.try_extract_index_ivf(copy)
    if inverted is not None:
        inverted.make_direct_map(False)
    copy.reset()
    return copy


def save(index: Any, path: Path) -> None:
    faiss = _faiss()
    with path.open("wb") as file:
        faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))


def load(path: Path) -> Any:
    faiss = _faiss()
    with reading(path), path.open("rb") as file:
        # With this flag, an index that names another file for its lists fails to load.
        return faiss.read_index(faiss.PyCallbackIOReader(file.read), faiss.IO_FLAG_ONDISK_SAME_DIR)


def cause(error: Exception) -> str:
    return re.sub(r"^Error in .*? at \S+:\d+: ", "", str(error), flags=re.DOTALL)
