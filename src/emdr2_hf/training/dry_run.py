"""A run's inputs checked and its cost estimated, without training."""

import copy
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from emdr2_hf._words import counted, duration
from emdr2_hf.configuration import reranks
from emdr2_hf.data.columns import column_pairs
from emdr2_hf.data.questions import load_questions
from emdr2_hf.errors import InputError
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.modeling.confidence import UNCHECKED
from emdr2_hf.training.arguments import RunArguments
from emdr2_hf.training.checks import problems
from emdr2_hf.training.holdout import too_few
from emdr2_hf.training.inputs import Inputs, Sources, given_passages, load_inputs, require_trainable
from emdr2_hf.training.memory import describe_memory, memory_needs
from emdr2_hf.training.optimizer import only_trained_weights, trained_parts
from emdr2_hf.training.plan import Plan
from emdr2_hf.training.ranks import Ranks, asked_precision, start_accelerator
from emdr2_hf.training.tasks.base import Trainable

_EMBEDDED, _READ, _QUESTIONS = 32, 8, 2  # how much is timed


def check_run(args: RunArguments, model: Trainable | None, sources: Sources) -> str:
    if not sources:
        raise InputError("Give --passages or questions to check.")
    ranks = Ranks(start_accelerator(args))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            inputs = load_inputs(args, copy.deepcopy(model), sources, ranks)
            require_trainable(inputs, needs_corpus=False)
        except InputError as error:
            raise InputError("\n".join(dict.fromkeys([str(error), *_file_errors(args, sources)]))) from None
        corpus, args, model = inputs.corpus() if inputs.has_corpus else None, inputs.args, inputs.model
    found = [str(w.message) for w in caught if w.category is UserWarning] + problems(inputs.questions, corpus, model)
    counts = [counted(len(rows), f"{name} question") for name, rows in inputs.questions.items()]
    lines = [f"Read {', '.join([counted(len(corpus), 'passage'), *counts] if corpus else counts)}."]
    lines += [f"- {problem}" for problem in found] or ["Found no problems."]
    if args.only_calibrates:
        lines.append(too_few(len(inputs.questions["train"])))
    elif "train" in inputs.questions and (corpus or not args.trains_retriever):
        plan = Plan.make(args, len(inputs.questions["train"]), len(corpus or ()), model.config.top_k)
        refreshes = counted(plan.refreshes(args), "index refresh", "index refreshes")
        with only_trained_weights(model.float().run_on(ranks.accelerator.device, asked_precision(args)), args):
            memory, seconds = describe_memory(memory_needs(inputs, corpus, 1)), _time_estimate(inputs, corpus, plan)
        parts = ", ".join(f"{name} {duration(value)}" for name, value in seconds.items())
        lines += [
            f"The run has {counted(plan.steps, 'step')} of {args.batch_size} and {refreshes}.",
            f"Memory: {memory}.",
            f"Time on one {model.device.type} process: roughly {duration(sum(seconds.values()))} ({parts}).",
        ]
    return "\n".join(lines)


def _file_errors(args: RunArguments, sources: Sources) -> Iterator[str]:
    """The first fault of each file, so that one pass shows them all."""
    for name, source in sources.items():
        try:
            if name == "passages":
                given_passages(source, args)
            else:
                load_questions(source, columns=column_pairs(args.question_columns))
        except InputError as error:
            yield str(error)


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
    options: dict[str, Any] = {"passages": sample[:read] or None, "top_k": read}
    if read:  # a span reader learns only from an answer that a passage holds
        answers = [" ".join(sample[0]["text"].split()[: len(answer.split())]) for answer in answers]
    scale = (depth / read if read else 1) / len(rows)

    def timed(work: Callable[[], Any]) -> float:
        started = time.perf_counter()
        work()
        torch.get_device_module(model.device).synchronize()
        return time.perf_counter() - started

    reranked = min(model.config.rerank_top_k, len(corpus or ())) * reranks(model.config.retriever)
    model.answer(questions[0], **options, **UNCHECKED)  # a warm-up
    answer = scale * timed(lambda: model.answer(questions, **options, **UNCHECKED))
    embed = timed(lambda: model.retriever.embed_passages(sample)) / len(sample) if corpus else 0.0
    pair = timed(lambda: model.retriever.rerank(questions[0], sample)) / len(sample) if reranked else 0.0
    # A pass with gradients costs about three without. The timed step has those of the passages that are read.
    pooled = (
        max(0, model.config.pool_size - depth)
        * 3
        * (pair * args.trains("reranker") + embed * args.trains("passage_tower"))
    )
    answer += pair * reranked
    for part in trained_parts(model, args).values():
        part.train(args.dropout)
    step = scale * timed(lambda: model(**model.prepare(questions, answers, **options)).loss.backward())
    fitted = min(args.fitted_questions, len(inputs.questions["train"])) * pair * reranked
    rounds = {"eval": 1 + sum(map(plan.evaluates_at, range(1, plan.steps + 1))), "test": 2}
    return {
        "steps": (step + pooled + pair * reranked) * args.batch_size * (plan.steps - plan.preludes) + fitted,
        "indexing": embed * len(corpus or ()) * (plan.refreshes(args) + (inputs.index is None)),
        "evaluation": answer * sum(rounds.get(name, 0) * len(asked) for name, asked in inputs.questions.items()),
    }
