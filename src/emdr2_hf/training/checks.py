"""What a run says before it starts: the faults in its data, and what it will cost."""

import copy
import math
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import psutil
import torch
from datasets import Dataset
from transformers import PreTrainedModel

from emdr2_hf.core.devices import pick_precision
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.words import counted, duration
from emdr2_hf.data.questions import load_questions
from emdr2_hf.data.tables.cells import column_pairs
from emdr2_hf.evaluation.grading import SEARCHED_PASSAGES, Row, answers_in, corpus_texts, plain_rows
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.metrics.text import normal_words, spaced_tokens
from emdr2_hf.processing.reader_inputs import ReaderProcessor
from emdr2_hf.ranking.terms import reranks
from emdr2_hf.readers.choosing import UNCHECKED
from emdr2_hf.readers.language import language_advice
from emdr2_hf.training.arguments import EMDR2TrainingArguments
from emdr2_hf.training.memory import memory_needs, memory_text
from emdr2_hf.training.optimizer import only_trained_weights, trained_parts
from emdr2_hf.training.plan import Plan
from emdr2_hf.training.ranks import Ranks, start_accelerator
from emdr2_hf.training.run import Run, Sources, given_passages, load_run, require_trainable, too_few
from emdr2_hf.training.workspace import Trainable

_EMBEDDED, _READ, _QUESTIONS = 32, 8, 2  # how much is timed


def announce(run: Run, examples: int, plan: Plan) -> None:
    ranks, model = run.ranks, run.model
    device = ranks.accelerator.device
    index = f" and {counted(len(run.corpus), 'passage')}" if run.corpus else ""
    reading = ""
    if run.args.reads:
        refreshes = counted(plan.refreshes(run), "index refresh", "index refreshes")
        reading = f", {counted(model.config.top_k, 'passage')} each, {refreshes}"
    ranks.log(
        f"Training on {counted(examples, 'example')}{index}: "
        f"{counted(plan.steps, 'step')} of {run.args.batch_size}{reading}, "
        f"on {ranks.count} x {device.type} in {pick_precision(device, model.run_precision)}."
    )
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ  # which `accelerate launch` sets
    one_thread = device.type == "cpu" and ranks.count * torch.get_num_threads() == 1
    if launched and one_thread and (psutil.cpu_count(logical=False) or 1) > 1:
        ranks.warn("Training uses one CPU core. Give `accelerate launch` the flag --cpu to use all of them.")
    if run.args.task == "qa":
        for problem in _problems(run):
            ranks.warn(problem)


def check_run(args: EMDR2TrainingArguments, model: Trainable | None, sources: Sources) -> str:
    """What `emdr2 check` prints."""
    if not sources:
        raise InputError("Give --passages or questions to check.")
    ranks = Ranks(start_accelerator(args))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            run = load_run(args, copy.deepcopy(model), sources, ranks)
            require_trainable(run, needs_passages=False)
        except InputError as error:
            raise InputError("\n".join(dict.fromkeys([str(error), *_file_errors(args, sources)]))) from None
        if run.has_passages:
            run = replace(run, corpus=run.read_corpus())
    problems = [str(warning.message) for warning in caught if warning.category is UserWarning] + _problems(run)
    counts = [counted(len(run.corpus), "passage")] if run.corpus else []
    counts += [counted(len(rows), f"{name} question") for name, rows in run.questions.items()]
    lines = [f"Read {', '.join(counts)}."]
    lines += [f"- {problem}" for problem in problems] or ["Found no problems."]
    if run.only_calibrates:
        lines.append(too_few(len(run.questions["train"])))
    elif "train" in run.questions and (run.corpus or not run.trains_retriever):
        lines += _costs(run)
    return "\n".join(lines)


# Faults in the data that would waste a run.


def _file_errors(args: EMDR2TrainingArguments, sources: Sources) -> Iterator[str]:
    """The first fault of each file, so that one pass shows them all."""
    for name, source in sources.items():
        try:
            if name == "passages":
                given_passages(source, args)
            else:
                load_questions(source, columns=column_pairs(args.question_columns))
        except InputError as error:
            yield str(error)


def _problems(run: Run) -> list[str]:
    corpus = run.corpus
    searched = corpus if corpus is None or len(corpus) <= SEARCHED_PASSAGES else None
    found = [] if searched is None else _passage_problems(searched)
    advice = None if corpus is None else language_advice(corpus, run.model.config.reader_language)
    if advice:
        found.append(advice)
    if run.questions:
        found += _question_problems(run.questions, searched, run.model)
    if searched is not corpus:
        found.append(f"With over {SEARCHED_PASSAGES:,} passages, repeats and absent answers were not looked for.")
    return found


def _passage_problems(corpus: Corpus) -> list[str]:
    counts = Counter(hash(text) for text in corpus_texts(corpus))
    repeats = counts.total() - len(counts)
    return [f"{repeats:,} of the {len(corpus):,} passages repeat the text of another."] if repeats else []


def _question_problems(questions: Mapping[str, Dataset], corpus: Corpus | None, model: PreTrainedModel) -> list[str]:
    rows = {name: plain_rows(own) for name, own in questions.items()}
    in_passages = answers_in(corpus, [answer for own in rows.values() for row in own for answer in row["answers"]])
    trained = set(map(_wording, rows.get("train", ())))
    lines = []
    for name, own in rows.items():
        for fault, faulty in _faults(own, in_passages, set() if name == "train" else trained, model).items():
            if faulty:
                example = f"{faulty[0]['question']!r:.100} ({faulty[0]['place']})"
                lines.append(f"{len(faulty):,} of the {len(own):,} {name} questions {fault}, such as {example}.")
    return lines


def _faults(
    rows: list[Row], in_passages: set[str] | None, trained: set[str], model: PreTrainedModel
) -> dict[str, list[Row]]:
    """The rows that have each."""

    def taught(row: Row) -> list[str]:
        return [row["target"]] if row.get("target") else row["answers"]

    def has_no_literal_answer(row: Row) -> bool:
        return in_passages is not None and in_passages.isdisjoint(map(spaced_tokens, row["answers"]))

    room, limit = model.config.retriever_max_length, model.config.max_answer_length
    tokens = model.retriever.processor.question_tokens([row["question"] for row in rows])
    lengths, unwritable = _spelling(model.reader.processor, {answer for row in rows for answer in taught(row)})
    repeats = Counter(map(_wording, rows))
    return {
        f"fill the retriever's {room} tokens, so it may not see their end": [
            row for row, own in zip(rows, tokens, strict=True) if len(own["input_ids"]) >= room
        ],
        "are asked more than once": [row for row in rows if repeats[_wording(row)] > 1],
        "are also training questions, which inflates their scores": [row for row in rows if _wording(row) in trained],
        "have no answer that occurs in the passages": list(filter(has_no_literal_answer, rows)),
        f"have only answers longer than max_answer_length, {limit} tokens": [
            row for row in rows if min(lengths[answer] for answer in taught(row)) > limit
        ],
        "have only answers with characters that the reader cannot write": [
            row for row in rows if set(taught(row)) <= unwritable
        ],
    }


def _wording(row: Row) -> str:
    return " ".join(normal_words(row["question"]))


def _spelling(reader: ReaderProcessor, answers: set[str]) -> tuple[dict[str, int], set[str]]:
    """Each answer's number of tokens, and the answers that need the unknown token."""
    ids = dict(zip(answers, reader.answer_ids(list(answers)), strict=True))
    unknown = reader.text.tokenizer.unk_token_id
    unwritable = {answer for answer, row in ids.items() if unknown is not None and unknown in row}
    return {answer: len(row) for answer, row in ids.items()}, unwritable


# Time.


def _costs(run: Run) -> list[str]:
    plan = Plan.make(run, len(run.questions["train"]))
    run.model.float()
    run.place_model()
    with only_trained_weights(run):
        memory = memory_text(memory_needs(run, processes=1))
        seconds = _time_estimate(run, plan)
    refreshes = counted(plan.refreshes(run), "index refresh", "index refreshes")
    parts = ", ".join(f"{name} {duration(value)}" for name, value in seconds.items())
    return [
        f"The run has {counted(plan.steps, 'step')} of {run.args.batch_size} and {refreshes}.",
        f"Memory: {memory}.",
        f"Time on one {run.model.device.type} process: roughly {duration(sum(seconds.values()))} ({parts}).",
    ]


def _time_estimate(run: Run, plan: Plan) -> dict[str, float]:
    """From a few real passes, without an update, scaled to the run."""
    model = run.model
    config = run.model.config
    indexed = len(run.corpus or ())
    rows = run.questions["train"].take(min(_QUESTIONS, len(run.questions["train"])))
    questions = list(rows["question"])
    answers = [gold[0] for gold in rows["answers"]]
    sample = _sample_passages(run.corpus, rows[0])
    depth = min(config.top_k, indexed or len(sample))
    read = min(depth, _READ, len(sample))
    options: dict[str, Any] = {"passages": sample[:read] or None, "top_k": read}
    if read:  # a span reader learns only from an answer that a passage holds
        answers = [" ".join(sample[0]["text"].split()[: len(answer.split())]) for answer in answers]
    for_one_question = (depth / read if read else 1) / len(rows)
    reranked = min(config.rerank_top_k, indexed) if reranks(config.retriever) else 0

    def timed(work: Callable[[], Any]) -> float:
        started = time.perf_counter()
        work()
        torch.get_device_module(model.device).synchronize()
        return time.perf_counter() - started

    model.answer(questions[0], **options, **UNCHECKED)  # a warm-up
    reading = for_one_question * timed(lambda: model.answer(questions, **options, **UNCHECKED))
    one_vector = timed(lambda: run.retriever.embed_passages(sample)) / len(sample) if indexed else 0.0
    one_pair = timed(lambda: run.retriever.rerank(questions[0], sample)) / len(sample) if reranked else 0.0
    for part in trained_parts(run).values():
        part.train(run.args.dropout)
    learning = for_one_question * timed(lambda: model(**model.prepare(questions, answers, **options)).loss.backward())

    # A pass with gradients costs about three without. The timed step has those of the passages that are read.
    one_pooled = (one_pair if run.trains("reranker") else 0) + (one_vector if run.trains("passage_tower") else 0)
    pool = 3 * one_pooled * max(0, config.pool_size - depth)
    reranking = one_pair * reranked
    trained = run.args.batch_size * (plan.steps - plan.preludes)
    fitted = min(run.fitted_questions, len(run.questions["train"]))
    builds = plan.refreshes(run) + (0 if run.index else 1)
    rounds = {"eval": 1 + sum(map(plan.evaluates_at, range(1, plan.steps + 1))), "test": 2}
    scored = sum(rounds.get(name, 0) * len(asked) for name, asked in run.questions.items())
    return {
        "steps": (learning + pool + reranking) * trained + reranking * fitted,
        "indexing": one_vector * indexed * builds,
        "evaluation": (reading + reranking) * scored,
    }


def _sample_passages(corpus: Corpus | None, row: Row) -> list[dict[str, str]]:
    stride = math.ceil(len(corpus or ()) / _EMBEDDED)
    records = corpus.records(range(0, len(corpus), stride)) if corpus else row.get("ctxs") or []
    return [{"title": record["title"], "text": record["text"]} for record in records]
