"""Letting a model write questions, and keeping those that hold up."""

import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, cast

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from tqdm.auto import tqdm

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.outputs import Passage
from emdr2_hf.core.validation import require_count
from emdr2_hf.core.words import counted
from emdr2_hf.data.questions import load_questions, read_questions
from emdr2_hf.data.records import Source
from emdr2_hf.data.splitting import sentence_spans
from emdr2_hf.data.tables.arrow import build_dataset
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.store import IndexStore
from emdr2_hf.metrics.text import f1, has_answer, normal_words
from emdr2_hf.modeling.answering import AnyReader, as_reader, named_reader
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import require_index
from emdr2_hf.processing.inputs import Example
from emdr2_hf.ranking.search import Retrieval
from emdr2_hf.readers.base import MORE_TOKENS, Reader, Reading, Writer, is_unfinished, readings_of
from emdr2_hf.readers.citing import source_spans
from emdr2_hf.storage.digests import Journal
from emdr2_hf.storage.files import StrPath, write_whole
from emdr2_hf.training.run import Run
from emdr2_hf.training.workspace import Workspace

# Which sentences to ask about.


_SHORTEST = 25  # characters of a sentence that may state a fact


def spread_sentences(corpus: Corpus, seed: int) -> Iterator[tuple[Passage, str]]:
    """Every document has a turn before any has two, and every passage too. No sentence comes twice."""
    rows = np.random.default_rng([seed, 0]).permutation(len(corpus))
    documents = (
        pc.coalesce(corpus.table["doc_id"], corpus.table["id"])
        .combine_chunks()
        .dictionary_encode()
        .indices.to_numpy()[rows]
    )
    order = np.argsort(documents, kind="stable")
    turns = np.empty(len(rows), np.int64)
    turns[order] = np.arange(len(rows)) - np.searchsorted(documents[order], documents[order])
    left = rows[np.argsort(turns, kind="stable")].tolist()
    for turn in itertools.count():
        rows_with_more = []
        for row in left:
            (passage,) = corpus.fetch([row], [None])
            sentences = [passage.text[start:end] for start, end in sentence_spans(passage.text)]
            sentences = [text for text in sentences if len(text) >= _SHORTEST]
            if turn < len(sentences):
                rows_with_more.append(row)
                yield passage, sentences[np.random.default_rng([seed, 1, row]).permutation(len(sentences))[turn]]
        left = rows_with_more
        if not left:
            return


# Writing questions with their answers, and keeping those that hold up.


_INSTRUCTION = "{style}Topic: {title}\nText: {sentence}\n\nWrite one short question that this text answers."
_STYLE = "People ask questions like these:\n{questions}\n\n"
_NEEDS_THE_PASSAGE = re.compile(
    r"(?i)\b(?:th(?:is|e|at)|above|given|following|provided) (?:passage|text|article|paragraph|sentence|excerpt"
    r"|context)\b|\bthis document\b|\bmentioned\b"
)
_AT_ONCE = 16
_TRIES_FOR_EACH = 8
_EXAMPLES = 5
_QUESTION_TOKENS = 48
_LONGEST_QUESTION = 400
_SAME_ANSWER = 0.5  # F1
_OUT_OF_TOKENS = "the generator ran out of tokens"
_CACHE_VERSION = 3  # of the checks that a draft has passed
Draft = tuple[str, str, str | None]  # a question, its answer, and what is wrong with them, if anything


def generate_questions(
    model: EMDR2ForOpenQA,
    generator: AnyReader | None = None,
    count: int = 1000,
    *,
    examples: Source | None = None,
    seed: int = 1234,
    cache_dir: StrPath | None = None,
    max_answer_length: int | None = None,
) -> Dataset:
    """Let a model write questions and answers for passages spread over the index. An interrupted call resumes.

    Args:
        model: one that has an index. A pair is kept only if the answer is the source's words, the model's reader
            finds it again, and the question retrieves its passage.
        generator: a model's name, a reader or an `EndpointReader`; by default the model's own reader.
        count: how many pairs to keep. It gives up after eight times as many tries, with a warning.
        examples: real questions, as `load_questions` takes them. The first five show the generator their style.
        seed: of the choice of passages.
        cache_dir: where the work so far is kept; by default in Hugging Face's cache.
        max_answer_length: the generator's, in place of its own. A question may always have 48 tokens.

    Returns:
        A `Dataset` with `question`, `answers`, the source's `passage_id` and `document`, and `generated`.

    Example:
        >>> questions = generate_questions(model, "google/flan-t5-base", count=1000)  # doctest: +SKIP
    """
    if not isinstance(model, EMDR2ForOpenQA):
        raise InputError(f"generate_questions needs an EMDR2ForOpenQA, not a {type(model).__name__}.")
    index = require_index(model)
    writer = as_writer(generator, model, max_answer_length)
    return questions_for(index, model, writer, count, examples, seed, cache_dir)


def as_writer(generator: AnyReader | None, model: EMDR2ForOpenQA, max_answer_length: int | None) -> Reader:
    writer = as_reader(generator or model, model.reader, max_answer_length)
    if not isinstance(writer, Writer):
        raise InputError(f"{writer.name} cannot write questions. A generator is a language model, here or on a server.")
    return writer


def questions_for(
    index: IndexStore,
    model: EMDR2ForOpenQA,
    writer: Reader,
    count: int,
    examples: Source | None,
    seed: int,
    cache_dir: StrPath | None,
) -> Dataset:
    require_count("count", count)
    require_count("seed", seed, 0)
    shown = [] if examples is None else load_questions(examples)["question"][:_EXAMPLES]
    reader = model.span_reader or model.reader
    retrieval = Retrieval(model.retriever, index)
    author = _Author(writer, reader, shown)
    identity = writer.identity()
    journal = Journal(cache_dir, "questions", identity and [_CACHE_VERSION, identity, reader.identity()])
    sentences = islice(spread_sentences(index.corpus, seed), _TRIES_FOR_EACH * count)
    rows: list[dict[str, Any]] = []
    dropped = Counter[str]()
    seen = {tuple(normal_words(text)) for text in shown}
    with tqdm(total=count, desc="Writing questions", unit="question", leave=False) as bar:
        while len(rows) < count:
            batch = list(islice(sentences, _AT_ONCE))
            if not batch:
                break
            drafts = journal.get(
                batch, lambda source: [author.instruction(*source), source[0].text], author.draft, _AT_ONCE
            )
            drafts = _with_searches(drafts, [passage for passage, _ in batch], retrieval, model.config.top_k)
            for (passage, _), (question, answer, fault) in zip(batch, drafts, strict=True):
                if len(rows) == count:
                    break
                words = tuple(normal_words(question))
                if fault or words in seen:
                    dropped[fault or "a repeat"] += 1
                    continue
                seen.add(words)
                source = {"passage_id": passage.id, "document": passage.metadata["doc_id"] or passage.id}
                rows.append({"question": question, "answers": [answer], **source, "generated": True})
            bar.update(len(rows) - bar.n)
            if not rows and set(dropped) == {_OUT_OF_TOKENS}:
                break
    _report(len(rows), count, dropped)
    return build_dataset("the generated questions", rows)


@dataclass(frozen=True)
class _Author:
    """The writer asks about a sentence and answers from it. The reader then answers from the whole passage."""

    writer: Reader
    reader: Reader
    examples: list[str]

    def instruction(self, passage: Passage, sentence: str) -> str:
        style = _STYLE.format(questions="\n".join(self.examples)) if self.examples else ""
        return _INSTRUCTION.format(style=style, title=passage.title, sentence=sentence)

    def draft(self, sources: list[tuple[Passage, str]]) -> list[Draft]:
        written = cast(Writer, self.writer).write([self.instruction(*source) for source in sources], _QUESTION_TOKENS)
        questions = [_question_in(reply.text or "") for reply in written]
        faults = list(map(_question_fault, written, questions))
        sentences = [replace(passage, text=sentence) for passage, sentence in sources]
        answers = {}
        for n, reading in _readings(self.writer, questions, sentences, faults).items():
            answers[n] = _words_of_the_source(_whole_text(reading), sentences[n].text)
            faults[n] = _answer_fault(reading, questions[n], answers[n])
        for n, own in _readings(self.reader, questions, [passage for passage, _ in sources], faults).items():
            faults[n] = None if f1(_whole_text(own), answers[n]) >= _SAME_ANSWER else "the reader answers otherwise"
        return [(question, answers.get(n, ""), faults[n]) for n, question in enumerate(questions)]


def _with_searches(drafts: list[Draft], sources: list[Passage], retrieval: Retrieval, top_k: int) -> list[Draft]:
    """A question that does not find its own passage is too vague to teach."""
    sound = [n for n, (_, _, fault) in enumerate(drafts) if fault is None]
    found = retrieval.find([drafts[n][0] for n in sound], [max(top_k, 1)] * len(sound))
    checked = list(drafts)
    for n, hits in zip(sound, found, strict=True):
        if all(passage.text != sources[n].text for passage in retrieval.passages(hits)):
            checked[n] = (drafts[n][0], drafts[n][1], "it does not retrieve its passage")
    return checked


def _words_of_the_source(answer: str, sentence: str) -> str:
    return next((sentence[start:end] for start, end in source_spans(answer, sentence)), "")


def _question_fault(reply: Reading, question: str) -> str | None:
    if is_unfinished(reply):
        return _OUT_OF_TOKENS
    if not question:
        return "no question"
    return "it speaks of the passage" if _NEEDS_THE_PASSAGE.search(question) else None


def _answer_fault(reading: Reading, question: str, in_source: str) -> str | None:
    if is_unfinished(reading):
        return _OUT_OF_TOKENS
    answer = _whole_text(reading)
    if not normal_words(answer) or has_answer(question, answer):
        return "no usable answer"
    return None if in_source else "the answer is not the source's words"


def _question_in(reply: str) -> str:
    """The first question of a reply, without a chat model's labels around it."""
    found = re.search(r"(?m)^[^\n?\uff1f\u061f]*[?\uff1f\u061f]", reply)
    question = re.sub(r"^\W*(?:\d+\.\s)?(?:[^:]{1,60}:[\s*])?\W*", "", found[0]) if found else ""
    return question if len(question) <= _LONGEST_QUESTION else ""


def _readings(
    reader: Reader, questions: list[str], passages: list[Passage], faults: list[str | None]
) -> dict[int, Reading]:
    """For the questions that have no fault yet."""
    places = [n for n, fault in enumerate(faults) if fault is None]
    if not places:
        return {}
    readings = readings_of(reader, [Example(questions[n], [passages[n]]) for n in places])
    return dict(zip(places, readings, strict=True))


def _whole_text(reading: Reading) -> str:
    """An answer that was cut off counts as none."""
    return "" if reading.truncated else reading.text or ""


def _report(kept: int, wanted: int, dropped: Counter[str]) -> None:
    tries = kept + dropped.total()
    reasons = "; ".join(f"{reason}, {number:,}" for reason, number in dropped.most_common()) or "none"
    text = f"Kept {kept:,} of {counted(tries, 'generated question')} ({kept / max(tries, 1):.0%}). Dropped: {reasons}."
    if not kept:
        cause = "Try a stronger generator." if tries else "The passages have no sentence long enough to ask about."
        cause = MORE_TOKENS if dropped[_OUT_OF_TOKENS] else cause
        raise InputError(f"{text} {cause}")
    logging.getLogger(__name__).info(text)
    if kept < wanted:
        warn(f"Only {kept:,} of the {wanted:,} questions could be made. {text}")


# A run's own generated questions.


def with_generated_questions(run: Run, workspace: Workspace) -> Run:
    """They join any real training questions, which show them their style."""
    args = run.args
    model = run.reading_model
    real = run.questions.get("train")
    if model is None or not run.has_passages:
        raise InputError("Generating questions needs passages to search. Give --passages, or a model with an index.")

    def write() -> None:
        if workspace.generated.exists() and workspace.has_trained():  # the reader that chose them has changed since
            return
        run.place_model()
        generator = named_reader(args.generator, args.generator_endpoint, args.request, args.max_requests)
        writer = as_writer(generator, model, run.answer_length)
        index = run.starting_index()
        rows = questions_for(index, model, writer, args.generate_questions, real, args.seed, args.cache_dir)
        write_whole(workspace.generated, (json.dumps(row, ensure_ascii=False) + "\n" for row in rows))

    run.ranks.on_main(write)
    training = read_questions(workspace.generated, None)
    if real is not None:
        training = build_dataset("the training questions", [*real, *training])
    others = {name: rows for name, rows in run.questions.items() if name != "train"}
    return replace(run, questions={"train": training} | others)
