"""A run's inputs checked and its cost estimated, without training."""

import math
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from emdr2_hf._words import counted
from emdr2_hf.data.columns import column_pairs
from emdr2_hf.data.passages import load_passages
from emdr2_hf.data.questions import load_questions
from emdr2_hf.errors import InputError
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.training.announce import describe_memory, memory_needs
from emdr2_hf.training.arguments import TrainingArguments
from emdr2_hf.training.checks import problems
from emdr2_hf.training.inputs import Inputs, load_inputs
from emdr2_hf.training.optimizer import set_trainable, trained_parts
from emdr2_hf.training.plan import Plan
from emdr2_hf.training.ranks import Ranks, asked_precision, start_accelerator

_EMBEDDED, _READ, _QUESTIONS = 32, 8, 2  # how much is timed


def check_run(args: TrainingArguments, settings: dict[str, Any]) -> None:
    if not (args.passages or args.train_questions or args.eval_questions or args.test_questions):
        raise InputError("Give --passages or questions to check.")
    ranks = Ranks(start_accelerator(args))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            inputs = load_inputs(args, settings, ranks, checking=True)
        except InputError as error:
            raise InputError("\n".join(dict.fromkeys([str(error), *_file_errors(args)]))) from None
        corpus = inputs.corpus() if inputs.has_corpus else None
    found = [str(w.message) for w in caught if w.category is UserWarning] + problems(
        inputs.questions, corpus, inputs.model
    )
    counts = [counted(len(rows), f"{name} question") for name, rows in inputs.questions.items()]
    print(f"Read {', '.join([counted(len(corpus), 'passage'), *counts] if corpus else counts)}.")
    print("\n".join(f"- {problem}" for problem in found) if found else "Found no problems.")
    if "train" in inputs.questions and (corpus or not inputs.args.trains_retriever):
        set_trainable(inputs.model._run_on(ranks.accelerator.device, asked_precision(args)), inputs.args)
        plan = Plan.make(inputs.args, len(inputs.questions["train"]), len(corpus or ()), inputs.model.config.top_k)
        print(
            f"The run has {counted(plan.steps, 'step')} of {args.batch_size} and "
            f"{counted(plan.refreshes(inputs.args), 'index refresh', 'index refreshes')}."
        )
        print(f"Memory: {describe_memory(memory_needs(inputs, corpus, 1))}.")
        seconds = _time_estimate(inputs, corpus, plan)
        parts = ", ".join(f"{name} {_duration(value)}" for name, value in seconds.items())
        print(f"Time on one {inputs.model.device.type} process: roughly {_duration(sum(seconds.values()))} ({parts}).")


def _file_errors(args: TrainingArguments) -> list[str]:
    """The first fault of each file, so that one pass shows them all."""
    files = [(load_passages, args.passages, args.passage_columns)]
    files += [
        (load_questions, q, args.question_columns)
        for q in (args.train_questions, args.eval_questions, args.test_questions)
    ]
    errors = []
    for load, path, columns in files:
        try:
            if path:
                load(path, columns=column_pairs(columns))
        except InputError as error:
            errors.append(str(error))
    return errors


def _time_estimate(inputs: Inputs, corpus: Corpus | None, plan: Plan) -> dict[str, float]:
    """From a few real passes, without an update, scaled to the run."""
    args, model = inputs.args, inputs.model
    rows = inputs.questions["train"].take(min(_QUESTIONS, len(inputs.questions["train"])))
    questions, answers = list(rows["question"]), [gold[0] for gold in rows["answers"]]
    sample = corpus.records(range(0, len(corpus), math.ceil(len(corpus) / _EMBEDDED))) if corpus else []
    with suppress(KeyError):
        sample = sample or rows[0]["ctxs"]
    sample = [{"title": passage["title"], "text": passage["text"]} for passage in sample]
    depth = min(model.config.top_k, len(corpus) if corpus else len(sample))
    read = min(depth, _READ, len(sample))
    options, scale = {"passages": sample[:read] or None, "top_k": read}, (depth / read if read else 1) / len(rows)

    def timed(work: Callable[[], Any]) -> float:
        started = time.perf_counter()
        work()
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - started

    model.answer(questions[0], **options)  # a warm-up
    answer = scale * timed(lambda: model.answer(questions, **options))
    embed = timed(lambda: model.retriever.embed_passages(sample)) / len(sample) if corpus else 0.0
    for part in trained_parts(model, args).values():
        part.train(args.dropout)
    step = (
        scale * args.batch_size * timed(lambda: model(**model.prepare(questions, answers, **options)).loss.backward())
    )
    rounds = {"eval": 1 + sum(map(plan.evaluates_at, range(1, plan.steps + 1))), "test": 2}
    return {
        "steps": step * plan.steps,
        "indexing": embed * len(corpus or ()) * (plan.refreshes(args) + (inputs.index is None)),
        "evaluation": answer * sum(rounds.get(name, 0) * len(asked) for name, asked in inputs.questions.items()),
    }


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
