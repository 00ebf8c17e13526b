"""Questions that have lost their answer: they are asked again without the documents that hold it."""

from itertools import compress

from datasets import Dataset

from emdr2_hf.configuration import reranks
from emdr2_hf.evaluation.relevance import Row, counts_for_recall, is_relevant, plain_rows, yes_or_no
from emdr2_hf.evaluation.scoring import Prediction, Share, in_parts
from emdr2_hf.metrics.text import has_answer
from emdr2_hf.outputs import Passage
from emdr2_hf.retrieval.search import Hits, Retrieval

_DEPTH, _SEARCHED_AT_ONCE = 300, 64


def near_misses(
    retrieval: Retrieval, questions: Dataset, top_k: int, progress: bool = True, share: Share = map
) -> dict[int, Prediction]:
    """What is retrieved then, by the question's row. Those with no known source, or no other passage, are left out."""
    config, rows, first = retrieval.retriever.config, plain_rows(questions), dict[int, Hits]()
    needed = max(top_k, config.rerank_top_k * reranks(config))
    known = [n for n, row in enumerate(rows) if counts_for_recall(row)]
    for part in (known[start : start + _SEARCHED_AT_ONCE] for start in range(0, len(known), _SEARCHED_AT_ONCE)):
        found = retrieval.first_stage([rows[n]["question"] for n in part], [_DEPTH + needed] * len(part))
        for n, hits in zip(part, found, strict=True):
            if places := _elsewhere(retrieval.index.corpus.fetch(hits.rows, hits.scores), rows[n]):
                first[n] = hits.take(places[:needed])
    texts, left = [rows[n]["question"] for n in first], list(first.values())

    def rerank(part: slice) -> list[Hits]:
        return retrieval.rerank(texts[part], left[part], [top_k] * len(left[part]))

    ranked = in_parts(rerank, len(texts), "Re-ranking", progress, share)
    return {n: Prediction(None, retrieval.passages(hits)) for n, hits in zip(first, ranked, strict=True)}


def _elsewhere(passages: list[Passage], row: Row) -> list[int]:
    """The places of those from other documents than the question's source and any that holds its answer.

    Where that leaves none, as in a corpus of one file, only the passages that answer are hidden.
    """
    documents = [passage.metadata["doc_id"] or passage.id for passage in passages]
    answers = [is_relevant(p, row) or (not yes_or_no(row) and has_answer(p.text, row["answers"])) for p in passages]
    hidden = set(compress(documents, answers))
    others = [place for place, document in enumerate(documents) if document not in hidden]
    return others or [place for place, answering in enumerate(answers) if not answering]
