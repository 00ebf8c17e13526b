"""F1 against seconds an answer: a trained preset, with and without its shortcuts, beside a stack of other libraries.

The stack fuses MiniLM and BM25 by reciprocal rank, re-ranks 20 passages with a cross-encoder, and gives the best 3 to
flan-t5-base in one prompt. It takes the model's stored vectors, so the model must have kept its passage tower frozen.
Every time is from the question's text to the answer's, in fp32, and the rows take turns.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import bm25s
import numpy as np
import Stemmer
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from emdr2_hf import EMDR2ForOpenQA, load_questions, metrics
from emdr2_hf.evaluation.uncertainty import paired
from emdr2_hf.presets import CROSS_ENCODER
from measure import hardware, measure, table

STACK = "the stack"
ROWS = {"ours": {}, "ours, with shortcuts": {"rerank_margin": 2.5, "passage_mass": 0.9}}
Answerer = Callable[[list[str]], list[str]]


class Stack:
    def __init__(self, flags: argparse.Namespace, texts: list[str], vectors: np.ndarray) -> None:
        self.texts, self.vectors, self.stemmer, self.keywords = texts, vectors, Stemmer.Stemmer("english"), bm25s.BM25()
        self.encoder = SentenceTransformer(flags.retriever, device="cpu")
        self.reranker = CrossEncoder(flags.reranker, device="cpu")
        self.reader = AutoModelForSeq2SeqLM.from_pretrained(flags.reader)
        self.tokenizer = AutoTokenizer.from_pretrained(flags.reader)
        self.keywords.index(self.words(texts), show_progress=False)

    def words(self, texts: list[str]) -> object:
        return bm25s.tokenize(texts, stopwords="en", stemmer=self.stemmer, show_progress=False)

    @torch.no_grad()
    def __call__(self, questions: list[str]) -> list[str]:
        depth = min(100, len(self.texts))
        dense = torch.from_numpy(self.encoder.encode(questions) @ self.vectors.T).topk(depth).indices.tolist()
        lexical = self.keywords.retrieve(self.words(questions), k=depth, show_progress=False).documents.tolist()
        groups = []
        for rankings in zip(dense, lexical, strict=True):
            fused: Counter[int] = Counter()
            for ranking in rankings:
                fused.update({row: 1 / (60 + place) for place, row in enumerate(ranking, 1)})
            groups.append([self.texts[row] for row, _ in fused.most_common(20)])
        asked = list(zip(questions, groups, strict=True))
        logits = self.reranker.predict([(q, text) for q, group in asked for text in group]).reshape(len(asked), -1)
        best = ["\n\n".join(group[n] for n in np.argsort(-row)[:3]) for group, row in zip(groups, logits, strict=True)]
        prompts = [f"question: {question} context: {text}" for question, text in zip(questions, best, strict=True)]
        ids = self.reader.generate(**self.tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=48)
        return self.tokenizer.batch_decode(ids, skip_special_tokens=True)


def ours(folder: str, settings: dict[str, float]) -> Answerer:
    model = EMDR2ForOpenQA.from_pretrained(folder, **settings).run_on("cpu", "fp32")
    return lambda questions: [answer.phrase or "" for answer in model.answer(questions, min_confidence=0)]


def report_indexing(model: EMDR2ForOpenQA, stack: Stack, count: int) -> None:
    rows = model.index.dataset.select_columns(["title", "text"]).to_list()[:count]
    work = {
        "sentence-transformers' encode": lambda: stack.encoder.encode(stack.texts[:count]),
        "index_passages, with BM25": lambda: model.index_passages(rows, split="never"),
    }
    turns = [[measure(job, fresh_memory=False).seconds for job in work.values()] for _ in range(2)]
    lines = [[name, *(f"{len(rows) / turn[n]:.1f}" for turn in turns)] for n, name in enumerate(work)]
    print(table([f"{len(rows)} passages, so many a second", "First turn", "Second"], lines))


def plot(points: dict[str, tuple[float, float, float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    for n, (axes, way) in enumerate(zip(figure.subplots(1, 2, sharey=True), ("alone", "in batches"), strict=True)):
        for name, (f1, *seconds) in points.items():
            axes.scatter(seconds[n], f1, label=name)
        axes.set(title=f"{title}, {way}", xlabel="Seconds an answer", ylabel="F1, %", xlim=(0, None))
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a trained preset with its index")
    add("--questions", required=True)
    add("--count", type=int, default=160, help="questions to score, and to time in batches")
    add("--batch-size", type=int, default=16)
    add("--alone", type=int, default=2, help="how many of each batch are also timed one by one")
    add("--indexed", type=int, default=0, help="also time the indexing of so many passages")
    add("--retriever", default="sentence-transformers/all-MiniLM-L6-v2", help="the stack's, as are the next two")
    add("--reranker", default=CROSS_ENCODER)
    add("--reader", default="google/flan-t5-base")
    add("--plot", type=Path, help="image to write; needs matplotlib")
    add("--title", default="")
    flags = parser.parse_args(argv)
    model, rows = EMDR2ForOpenQA.from_pretrained(flags.model), load_questions(flags.questions)[: flags.count]
    indexed = model.index.dataset[:]
    texts = [
        f"{title}. {text}".removeprefix(". ") for title, text in zip(indexed["title"], indexed["text"], strict=True)
    ]
    stack = Stack(flags, texts, np.array(indexed["embeddings"], np.float32))
    answerers: dict[str, Answerer] = {STACK: stack} | {name: ours(flags.model, own) for name, own in ROWS.items()}
    for answer in answerers.values():
        answer(["How long does a warm-up take?"])
    said, together, alone = defaultdict(list), defaultdict(float), defaultdict(list)
    for start in range(0, len(rows["question"]), flags.batch_size):
        batch = rows["question"][start : start + flags.batch_size]
        for name, answer in answerers.items():
            alone[name] += [measure(partial(answer, [q]), fresh_memory=False).seconds for q in batch[: flags.alone]]
            cost = measure(partial(answer, batch), fresh_memory=False)
            said[name] += cost.result
            together[name] += cost.seconds / len(rows["question"])
    f1 = {name: list(map(metrics.f1, found, rows["answers"])) for name, found in said.items()}
    points, lines = {name: (100 * fmean(f1[name]), fmean(alone[name]), together[name]) for name in f1}, []
    for name, (score, *seconds) in points.items():
        test = paired(f1[name], f1[STACK], binary=False)
        times = [f"{own:.2f} ({theirs / own:.1f}x)" for own, theirs in zip(seconds, points[STACK][1:], strict=True)]
        lines.append([name, f"{score:.1f}", f"{100 * test['difference']:+.1f}, p = {test['p']:.3f}", *times])
    print(f"{hardware()}\n")
    print(table([f"{len(f1[STACK])} questions", "F1", "Over the stack", "Alone, s", "In batches, s"], lines))
    if flags.indexed:
        report_indexing(model, stack, flags.indexed)
    if flags.plot:
        plot(points, flags.title, flags.plot)


if __name__ == "__main__":
    main()
