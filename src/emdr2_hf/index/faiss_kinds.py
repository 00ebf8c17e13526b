"""What is particular to some parts of a faiss index: what they cannot do, and what they need set.

faiss cannot be asked. It raises only once an index is full, and for some kinds it crashes or returns wrong values.
"""

from typing import Any

_DECODED_BLOCK = 32  # faiss decodes fast-scan codes as if every block had this size


def _is_a(part: Any, name: str) -> bool:
    """`isinstance` by a class's name, since not every release of faiss has every class."""
    return any(kind.__name__ == name for kind in type(part).__mro__)


def can_refine(part: Any) -> bool:
    """Whether it scores single rows, as the index in `Refine(...)` must."""
    return any(_is_a(part, name) for name in ("IndexFlatCodes", "IndexHNSW", "IndexPreTransform", "VectorTransform"))


def loses_vectors(part: Any) -> bool:
    """Whether the vectors that faiss decodes through this part, if any, are not those that its search scores."""
    if _is_a(part, "PCAMatrix"):
        return bool(part.eigen_power)  # it whitens
    if _is_a(part, "ITQTransform") or _is_a(part, "IndexIVFFlatDedup") or _is_a(part, "IndexIVFSpectralHash"):
        return True
    if hasattr(part, "rabitq"):  # of its codes, faiss decodes the first bit alone, and only without lists
        return _is_a(part, "IndexIVF") or getattr(part.rabitq, "nb_bits", 1) > 1
    return getattr(part, "bbs", _DECODED_BLOCK) != _DECODED_BLOCK


def link_decoder(part: Any) -> None:
    """Fast-scan lists are read from a file, or copied, without the pointer to their decoder. Decoding then crashes."""
    if not _is_a(part, "IndexIVFFastScan"):
        return
    for name in ("pq", "aq", "sq", "rabitq"):
        if hasattr(part, name):
            part.fine_quantizer = getattr(part, name)


def quieten_training(part: Any) -> None:
    """A small corpus gets a line on stderr for each of hundreds of codebooks. The measured recall says more."""
    if _is_a(part, "Index") and hasattr(part, "pq"):
        part.pq.cp.min_points_per_centroid = 1
