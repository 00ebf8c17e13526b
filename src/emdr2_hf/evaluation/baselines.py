"""What a trained model should beat."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
from datasets import Dataset

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import NO_PASSAGE, Answer, Passage
from emdr2_hf.evaluation.predictions import Evaluator, Prediction
from emdr2_hf.index.build import build_index
from emdr2_hf.index.store import PassageIndex
from emdr2_hf.modeling.configuration import settings_of
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import Fingerprint, passage_encoder, require_index, retrieval_of
from emdr2_hf.processing.inputs import Example
from emdr2_hf.ranking.terms import analysis_of, passage_keywords
from emdr2_hf.readers.base import Reader
from emdr2_hf.readers.choosing import choose, cite
from emdr2_hf.readers.teams import OneReader

_FUSED, _RANK_OFFSET, _RERANKED = 100, 60, 20  # as is usual for reciprocal rank fusion


def bm25_predictions(model: EMDR2ForOpenQA, questions: Dataset, depth: int) -> list[Prediction]:
    """Keyword search alone over the model's passages, with no reader."""
    corpus = require_index(model).corpus
    predictions = []
    search = corpus.bm25(passage_keywords(model.config.retriever))
    for scores in map(search.scores, questions["question"]):
        rows = _best_matches(scores, depth)
        predictions.append(Prediction(None, corpus.fetch(rows.tolist(), scores[rows].tolist())))
    return predictions


def untrained(model: EMDR2ForOpenQA, reranker: str | None = None, span_reader: str | None = None) -> EMDR2ForOpenQA:
    """The model's backbones with its settings, and no index. The named parts serve if the model has none."""
    retriever, reader, extractive = model.config.retriever, model.config.reader, model.config.span_reader
    has_names = retriever.base_models and reader.base_models and (extractive is None or extractive.base_models)
    if not (has_names and (retriever.reranker_base or not retriever.cross_encoder)):
        raise InputError(
            "This model was built from local folders, which it does not record. Make its untrained form with "
            "`emdr2 index`, and give that to --compare."
        )
    towers = retriever.base_places or [{}] * len(retriever.base_models)
    parts = {
        "reader": _origin(reader),
        "reranker": retriever.reranker_base or {"name": reranker},
        "span_reader": _origin(extractive) if extractive else {"name": span_reader},
    }
    places: dict[str, Any] = {
        key: {"retriever": [tower.get(key) for tower in towers]} | {name: own.get(key) for name, own in parts.items()}
        for key in ("revision", "subfolder")
    }
    names: dict[str, Any] = {name: own["name"] for name, own in parts.items()}
    return EMDR2ForOpenQA.from_backbones(retriever.base_models, **names, **settings_of(model.config), **places)


def _origin(part: Any) -> dict[str, Any]:
    return {"name": part.base_models[0]} | (part.base_places or [{}])[0]


def index_alike(model: EMDR2ForOpenQA, other: EMDR2ForOpenQA) -> None:
    """Give `model` an index of the passages, and of the kind, that `other` has: that very one, if it fits."""
    index = require_index(other)
    if Fingerprint(model.retriever).differences(index.manifest.encoder):
        index = build_index(index.corpus, passage_encoder(model.retriever), **index.manifest.kind)
    model.index = PassageIndex(index)


def stack_predictions(model: EMDR2ForOpenQA, reader: Reader | None, questions: Dataset, depth: int) -> list[Prediction]:
    """The stack's ranking, and the span reader's best span in any of the first passages, or a given reader's answer."""
    model.config.rerank_top_k = model.config.rerank_top_k or _RERANKED
    model.config.search_file_names = model.config.uniform_questions = False
    texts = list(questions["question"])
    reader = reader or model.span_reader
    assert reader is not None
    found = stack_ranking(model, texts, depth)

    def read(part: slice) -> list[Answer]:
        # Without their scores, the passages count alike.
        groups = [[replace(p, score=None) for p in (one.ranked or [])[: model.config.top_k]] for one in found[part]]
        examples = [Example(text, group or [NO_PASSAGE]) for text, group in zip(texts[part], groups, strict=True)]
        team = OneReader(reader, analysis_of(model.config.retriever), lambda cut: None)
        return [cite(choose(candidates, {})) for candidates in team.propose(examples)]

    answers = Evaluator(model, None).in_parts(read, len(texts), "Evaluating")
    return [replace(prediction, answer=answer) for prediction, answer in zip(found, answers, strict=True)]


def stack_ranking(model: EMDR2ForOpenQA, texts: list[str], depth: int) -> list[Prediction]:
    """What users assemble: a model's dense search and BM25 fused by rank, and then its cross-encoder alone."""
    index = require_index(model)
    count = model.config.rerank_top_k
    deep = max(depth, model.config.top_k, count)
    dense = index.search_rows(model.retriever.embed_questions(texts), max(deep, _FUSED))
    search = index.corpus.bm25(passage_keywords(model.config.retriever))

    def rank(part: slice) -> list[Prediction]:
        groups = []
        for text, (rows, _) in zip(texts[part], dense[part], strict=True):
            fused = defaultdict[int, float](float)
            for ranking in (rows, _best_matches(search.scores(text), max(deep, _FUSED)).tolist()):
                for place, row in enumerate(ranking, 1):
                    fused[row] += 1 / (_RANK_OFFSET + place)
            best = sorted(fused, key=lambda row: -fused[row])[:deep]
            groups.append(index.corpus.fetch(best, [None] * len(best), retrieval_of(model).neighbors))
        logits = model.retriever.rerank(texts[part], [group[:count] for group in groups]).tolist()
        return [Prediction(None, _by_logit(group, own)) for group, own in zip(groups, logits, strict=True)]

    return Evaluator(model, None).in_parts(rank, len(texts), "Re-ranking")


def _best_matches(scores: np.ndarray, depth: int) -> np.ndarray:
    matches = np.flatnonzero(scores)
    return matches[np.argsort(-scores[matches], kind="stable")[:depth]]


def _by_logit(passages: list[Passage], logits: list[float]) -> list[Passage]:
    """Those that have no logit follow the others."""
    logits = logits[: len(passages)]
    logits += [min(logits)] * (len(passages) - len(logits))
    scored = (replace(passage, score=logit) for passage, logit in zip(passages, logits, strict=True))
    return sorted(scored, key=lambda passage: -(passage.score or 0.0))
