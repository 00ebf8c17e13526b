"""Indexes of given vectors. A passage's id and text are its row number."""

import numpy as np

from emdr2_hf import PassageIndex, load_passages
from emdr2_hf.index.build import PassageEncoder, build_index
from emdr2_hf.index.corpus import Corpus


def clustered(count, width=16):
    """Unit vectors, sorted by cluster, so that the first rows are not typical."""
    random = np.random.default_rng(0)
    vectors = random.normal(size=(8, width))[np.arange(count) * 8 // count] + random.normal(size=(count, width))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype("float32")


def index_of(vectors, on_embed=lambda rows: None, fingerprint="one", **options):
    def embed(titles, texts):
        rows = [int(text) for text in texts]
        on_embed(rows)
        return vectors[rows]

    passages = Corpus(load_passages([str(row) for row in range(len(vectors))]).data.table)
    encoder = PassageEncoder(embed, vectors.shape[1], {"weights": fingerprint})
    return PassageIndex(build_index(passages, encoder, **options))


def rows_found(index, queries, k):
    return [[int(hit.id) for hit in hits] for hits in index.search(queries, k)]
