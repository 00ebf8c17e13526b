"""An untrained preset's right answers, wrong answers and seconds, beside Haystack's pipeline with the same models.

Haystack searches our passages with BM25 and with the encoder, re-ranks both top tens with the cross-encoder, and gives
the best to its extractive reader. It needs the `haystack` extra. Each system's answers are kept in --output-dir, so a
stopped run resumes. Haystack's pipeline takes one question at a time, so its time is also that for a batch.
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from emdr2_hf import EMDR2ForOpenQA, metrics
from emdr2_hf.core.settings import CROSS_ENCODER, SPAN_READER
from emdr2_hf.data.questions import read_questions
from emdr2_hf.evaluation.display import kind_cells
from emdr2_hf.evaluation.grading import Row, kind_of, outcome, outcomes_by_kind, plain_rows
from emdr2_hf.evaluation.statistics import paired
from first_day_plot import save_plot
from measure import hardware, table

Record = dict[str, Any]  # the "text" as shown, the best "phrase", and a "score" to decline by
Answerer = Callable[[str], Record]
# Each has its precision, and the settings in which it differs from the preset. Haystack computes in fp32.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "The preset": ("auto", {}),
    "The preset in fp32": ("fp32", {}),
    "The preset, without stopping early": ("auto", {"stop_early": False, "rerank_margin": None}),
}


def ours(model: EMDR2ForOpenQA) -> Answerer:
    def answer(question: str) -> Record:
        found = model.answer(question, min_confidence=0)  # which does the same work, and keeps the phrase
        shown = found.confidence >= (model.config.min_confidence or 0)
        return {"text": found.text if shown else None, "phrase": found.phrase, "score": found.confidence}

    return answer


def haystack(model: EMDR2ForOpenQA, flags: argparse.Namespace) -> Answerer:
    os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"
    from haystack import Document, Pipeline
    from haystack.components.joiners import DocumentJoiner
    from haystack.components.retrievers import InMemoryBM25Retriever, InMemoryEmbeddingRetriever
    from haystack.document_stores.in_memory import InMemoryDocumentStore
    from haystack_integrations.components.embedders.sentence_transformers import SentenceTransformersTextEmbedder
    from haystack_integrations.components.rankers.sentence_transformers import SentenceTransformersSimilarityRanker
    from haystack_integrations.components.readers.transformers import TransformersExtractiveReader

    store = InMemoryDocumentStore()
    store.write_documents(
        [
            Document(row["id"], f"{row['title']}. {row['text']}", embedding=list(map(float, row["embeddings"])))
            for row in model.index.dataset
        ]
    )
    components = {
        "embedder": SentenceTransformersTextEmbedder(model=flags.retriever, progress_bar=False),
        "dense": InMemoryEmbeddingRetriever(store, top_k=10),
        "bm25": InMemoryBM25Retriever(store, top_k=10),
        "joiner": DocumentJoiner(),
        "ranker": SentenceTransformersSimilarityRanker(model=flags.reranker, top_k=model.config.top_k),
        # Its "no answer" has to beat all the top_k answers together, so it declines most readily with one.
        "reader": TransformersExtractiveReader(model=flags.span_reader, top_k=1),
    }
    pipeline = Pipeline()
    for name, component in components.items():
        pipeline.add_component(name, component)
    pipeline.connect("embedder.embedding", "dense.query_embedding")
    for sender, receiver in (("dense", "joiner"), ("bm25", "joiner"), ("joiner", "ranker"), ("ranker", "reader")):
        pipeline.connect(f"{sender}.documents", f"{receiver}.documents")

    def answer(question: str) -> Record:
        inputs = {"embedder": {"text": question}} | {name: {"query": question} for name in ("bm25", "ranker", "reader")}
        answers = pipeline.run(inputs)["reader"]["answers"]
        best = next(found for found in answers if found.data is not None)
        return {"text": answers[0].data, "phrase": best.data, "score": best.score}

    return answer


def recorded(path: Path, rows: list[Row], make: Callable[[], Answerer]) -> list[Record]:
    records = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []
    if len(records) < len(rows):
        answer = make()
        answer("How long does a warm-up take?")
        with path.open("a") as file:
            for row in rows[len(records) :]:
                started = time.perf_counter()
                record = answer(row["question"])
                records.append(record | {"question": row["question"], "seconds": time.perf_counter() - started})
                print(json.dumps(records[-1]), file=file, flush=True)
    return records


def seconds_in_batches(path: Path, rows: list[Row], make: Callable[[], EMDR2ForOpenQA]) -> float:
    if not path.exists():
        model = make()
        model.answer("How long does a warm-up take?")
        started = time.perf_counter()
        model.answer([row["question"] for row in rows])
        path.write_text(str((time.perf_counter() - started) / len(rows)))
    return float(path.read_text())


def with_best_threshold(records: list[Record], rows: list[Row], most_wrong: int) -> list[Record]:
    """Declining just enough to be wrong no more often than that. The threshold is chosen on these very questions."""
    wrong = [r["score"] for r, row in zip(records, rows, strict=True) if outcome(r["phrase"], row) == "wrong"]
    floor = [*sorted(wrong, reverse=True), *[-1.0] * (most_wrong + 1)][most_wrong]
    return [record | {"text": record["phrase"] if record["score"] > floor else None} for record in records]


def summary(records: list[Record], rival: list[Record], rows: list[Row]) -> list[str]:
    def outcomes(records: list[Record], name: str, answerable: bool | None = None) -> list[float]:
        pairs = zip(records, rows, strict=True)
        return [float(outcome(r["text"], row) == name) for r, row in pairs if answerable in (None, "answers" in row)]

    cells = []
    for name, answerable in (("right", True), ("wrong", None), ("declined", False)):
        own, theirs = outcomes(records, name, answerable), outcomes(rival, name, answerable)
        test = f", p = {paired(own, theirs, binary=True)['p']:.2g}" if own and records is not rival else ""
        cells.append(f"{100 * fmean(own):.1f} ({sum(own):.0f} of {len(own)}{test})" if own else "")
    facts = [(r, row) for r, row in zip(records, rows, strict=True) if kind_of(row) == "factoid"]
    f1 = fmean(metrics.f1(record["phrase"] or "", row["answers"]) for record, row in facts)
    return [*cells, f"{100 * f1:.1f}"]


def point_of(records: list[Record], rows: list[Row]) -> tuple[float, float, float]:
    """The seconds for a question, and the percentages of right and of wrong answers."""
    outcomes = [outcome(record["text"], row) for record, row in zip(records, rows, strict=True)]
    right = outcomes.count("right") / sum("answers" in row for row in rows)
    return fmean(record["seconds"] for record in records), 100 * right, 100 * outcomes.count("wrong") / len(rows)


def report(runs: dict[str, list[Record]], in_batches: dict[str, float], rows: list[Row]) -> None:
    """The first of the `runs` is the one that the others are tested against."""
    own = next(iter(runs.values()))
    wrong = sum(outcome(record["text"], row) == "wrong" for record, row in zip(own, rows, strict=True))
    cautious = {"Haystack, declining until it is wrong as seldom": with_best_threshold(runs["Haystack"], rows, wrong)}
    theirs = point_of(runs["Haystack"], rows)[0]
    lines = []
    for name, records in (runs | cautious).items():
        times = [point_of(records, rows)[0], in_batches.get(name)]
        cells = [f"{seconds:.2f} ({theirs / seconds:.1f}x)" if seconds else "" for seconds in times]
        lines.append([name, *summary(records, own, rows), *cells])
    header = ["p is against the first row", "Answerable, right, %", "All, wrong, %", "Unanswerable, declined, %"]
    print(table([*header, "F1 on facts", "Seconds alone", "In batches"], lines))
    for name in ("The preset", "Haystack"):
        header, *lines = kind_cells(outcomes_by_kind([record["text"] for record in runs[name]], rows))
        print(table([name, *header[1:]], lines))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="an untrained preset with its index, as `emdr2 index` makes")
    add("--questions", required=True)
    add("--output-dir", required=True, type=Path)
    add("--plot", type=Path)
    add("--device", default="cpu", help="ours; Haystack takes a GPU if there is one")
    add("--retriever", default="sentence-transformers/all-MiniLM-L6-v2", help="Haystack's, as are the next two")
    add("--reranker", default=CROSS_ENCODER)
    add("--span-reader", default=SPAN_READER)
    flags = parser.parse_args(argv)
    flags.output_dir.mkdir(parents=True, exist_ok=True)
    unanswerable: list[Row] = []
    rows = plain_rows(read_questions(flags.questions, None, unanswerable)) + unanswerable

    def opened(name: str) -> EMDR2ForOpenQA:
        precision, settings = VARIANTS[name]
        return EMDR2ForOpenQA.from_pretrained(flags.model, **settings).run_on(flags.device, precision)

    makers = {name: lambda name=name: ours(opened(name)) for name in VARIANTS}
    makers["Haystack"] = lambda: haystack(opened("The preset"), flags)
    runs = {name: recorded(flags.output_dir / f"{name}.jsonl", rows, make) for name, make in makers.items()}
    in_batches = {
        name: seconds_in_batches(flags.output_dir / f"{name}.seconds", rows, partial(opened, name))
        for name, (_, settings) in VARIANTS.items()
        if not settings
    }
    print(f"{hardware(torch.device(flags.device))}\n")
    report(runs, in_batches, rows)
    if flags.plot:
        save_plot(flags.plot, {name: point_of(records, rows) for name, records in runs.items()})


if __name__ == "__main__":
    main()
