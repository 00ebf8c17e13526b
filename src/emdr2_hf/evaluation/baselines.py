"""What a trained model should beat."""

import numpy as np
from datasets import Dataset

from emdr2_hf.configuration import settings_of
from emdr2_hf.errors import InputError
from emdr2_hf.evaluation.scoring import Prediction
from emdr2_hf.index.build import build_index
from emdr2_hf.index.passage_index import PassageIndex
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.persistence.fingerprint import passage_encoder
from emdr2_hf.persistence.indexes import require_index


def bm25_predictions(model: EMDR2ForOpenQA, questions: Dataset, depth: int) -> list[Prediction]:
    """Keyword search alone over the model's passages, with no reader."""
    corpus, predictions = require_index(model).corpus, []
    search = corpus.bm25(model.config.lexical_language)
    for scores in map(search.scores, questions["question"]):
        matches = np.flatnonzero(scores)
        rows = matches[np.argsort(-scores[matches], kind="stable")[:depth]]
        predictions.append(Prediction(None, corpus.fetch(rows.tolist(), scores[rows].tolist())))
    return predictions


def untrained(model: EMDR2ForOpenQA) -> EMDR2ForOpenQA:
    """The model's backbones with its settings, and no index."""
    retriever, reader = model.config.retriever.base_models, model.config.reader.base_models
    if not (retriever and reader):
        raise InputError(
            "This model was built from local folders, which it does not record. Make its untrained form with "
            "`emdr2 index`, and give that to --compare."
        )
    towers, (own,) = (
        model.config.retriever.base_places or [{}] * len(retriever),
        model.config.reader.base_places or [{}],
    )
    places = {
        key: {"retriever": [t.get(key) for t in towers], "reader": own.get(key)} for key in ("revision", "subfolder")
    }
    return EMDR2ForOpenQA.from_backbones(retriever, reader[0], **places, **settings_of(model.config))


def index_alike(model: EMDR2ForOpenQA, other: EMDR2ForOpenQA) -> None:
    """Give `model` an index of the passages, and of the kind, that `other` has."""
    index = require_index(other)
    model.index = PassageIndex(build_index(index.corpus, passage_encoder(model.retriever), **index.manifest.kind))
