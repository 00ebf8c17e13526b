"""What a run consists of: its model, its questions, its passages, and which parts it trains."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset

from emdr2_hf.backbones.loading import BACKBONES
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.words import counted
from emdr2_hf.data.passages import Loaded, Origin, read_passages
from emdr2_hf.data.questions import load_labelled, read_questions, report_skipped
from emdr2_hf.data.records import Source
from emdr2_hf.data.tables.cells import column_pairs
from emdr2_hf.evaluation.calibration import has_a_confidence
from emdr2_hf.evaluation.grading import Row, real_rows
from emdr2_hf.evaluation.predictions import Evaluator
from emdr2_hf.index.build import build_index
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.store import IndexStore
from emdr2_hf.metrics.text import normal_words
from emdr2_hf.modeling.loading import saved_model_type
from emdr2_hf.modeling.objectives import objectives
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA, model_from_flags
from emdr2_hf.modeling.parts import WHOLE, length_limits, passage_encoder, require_index, retrieval_of
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.processing.lengths import require_readable, split_to_fit
from emdr2_hf.ranking.search import Retrieval
from emdr2_hf.ranking.terms import is_weighted, reranks
from emdr2_hf.training.arguments import PARTS, EMDR2TrainingArguments, with_frozen, with_preset
from emdr2_hf.training.ranks import Ranks, asked_precision
from emdr2_hf.training.workspace import Trainable, Workspace

Sources = dict[str, Source]  # by "passages", "train", "eval" and "test"
FEWEST_TO_JUDGE = 100  # questions in all
_SPLITS = ("train", "eval", "test")
_ONE_IN = 5
_FEWEST_HELD_OUT = 30
_MOST_HELD_OUT = 200
_FITTED = 200  # questions, in a run that fits only the terms' weights


@dataclass(frozen=True, kw_only=True)
class Run:
    """Each process has one.

    Attributes:
        args: the run's own copy, with the preset's values and the holdout filled in.
        questions: those that have answers, by "train", "eval" and "test".
        unanswerable: those that are marked so, under the same names.
        passages: reads the given ones, if the run retrieves from them.
        index: the one to start from.
        corpus: the passages of either, once they are split and shared among the processes.
        reads_contexts: whether the questions bring their own passages.
        idle: the parts that the model lacks, or that the task has no use for.
        only_calibrates: whether the questions are too few to judge any training by.
    """

    args: EMDR2TrainingArguments
    model: Trainable
    ranks: Ranks
    questions: dict[str, Dataset]
    unanswerable: dict[str, list[Row]]
    passages: Callable[[], Loaded] | None = None
    index: IndexStore | None = None
    corpus: Corpus | None = None
    reads_contexts: bool = False
    idle: tuple[str, ...] = ("reader", "span_reader", "reranker")
    holds_out_by_default: bool = False
    only_calibrates: bool = False

    def trains(self, part: str) -> bool:
        return not self.only_calibrates and part not in (*(self.args.freeze or ()), *self.idle)

    @property
    def trains_retriever(self) -> bool:
        return any(map(self.trains, ("question_tower", "passage_tower", "reranker")))

    @property
    def takes_gradient_steps(self) -> bool:
        return not (self.args.weights_only or self.only_calibrates)

    @property
    def fitted_questions(self) -> int:
        """How many the terms' weights are fitted to, as a first step."""
        if self.only_calibrates:
            return 0
        return self.args.fit_weights or (_FITTED if self.args.weights_only else 0)

    @property
    def retriever(self) -> EMDR2Retriever:
        return self.model.retriever if isinstance(self.model, EMDR2ForOpenQA) else self.model

    @property
    def reading_model(self) -> EMDR2ForOpenQA | None:
        """The model, if the task lets it answer."""
        return self.model if isinstance(self.model, EMDR2ForOpenQA) and self.args.reads else None

    @property
    def answer_length(self) -> int | None:
        """The `max_answer_length` that the user has given, which applies to a teacher and a generator too."""
        return self.args.model_settings.get("max_answer_length")

    @property
    def has_passages(self) -> bool:
        return self.passages is not None or self.index is not None

    @property
    def index_kind(self) -> dict[str, Any]:
        """The options of `build_index`: those of the given index, if any."""
        kind = self.index.manifest.kind if self.index else {"dtype": "float32"}
        return kind | {"dtype": self.args.index_dtype or kind["dtype"]}

    def read_corpus(self) -> Corpus:
        if self.index is not None:
            return self.index.corpus
        assert self.passages is not None
        loaded = self.passages()
        return split_to_fit(loaded.table, length_limits(self.model), self.args.split, loaded.origin)

    def starting_index(self) -> IndexStore:
        """The given one, or else one that is built now, in memory."""
        return self.index or build_index(self.read_corpus(), passage_encoder(self.retriever), **self.index_kind)

    def retrieval(self, index: IndexStore) -> Retrieval:
        """Only a reader needs the hits' neighbours."""
        return retrieval_of(self.model, index) if self.args.reads else Retrieval(self.retriever, index)

    def evaluator(self, retrieval: Retrieval | None) -> Evaluator:
        """One whose work the processes share."""
        return Evaluator(self.reading_model, retrieval, progress=self.ranks.is_main, share=self.ranks.map)

    def place_model(self) -> Trainable:
        """On this process's device, in the precision that was asked for."""
        return self.model.run_on(self.ranks.accelerator.device, asked_precision(self.args))


def load_run(
    args: EMDR2TrainingArguments, model: Trainable | None, sources: Sources, ranks: Ranks, indexed: bool = False
) -> Run:
    """Files are read, and so checked, before any model loads. Only the first process reads the passages now.

    `indexed` says that the model's own index has taken the place of the given passages or index.
    """
    unanswerable: dict[str, list[Row]] = {name: [] for name in _SPLITS}
    questions = _load_questions(args, sources, ranks, unanswerable)
    passages = None
    if "passages" in sources and not indexed:
        passages = functools.cache(lambda: given_passages(sources["passages"], args))
    read = passages().passages if passages and ranks.is_main else None
    ranks.gather(None)

    has_passages = bool(passages or args.index or indexed)
    reads_contexts = not has_passages and args.task == "qa" and _have_contexts(questions)
    if model is None:
        model = _named_model(args, own_index=not (has_passages or reads_contexts))
    run = Run(
        args=args,
        model=model,
        ranks=ranks,
        questions=questions,
        unanswerable=unanswerable,
        passages=passages,
        reads_contexts=reads_contexts,
    )
    if not isinstance(model, EMDR2ForOpenQA):
        if args.reads:
            raise InputError(f"The task {args.task!r} needs an EMDR2ForOpenQA. A retriever alone takes 'ict' or 'dpr'.")
        return run

    if args.reads:
        objectives.get(model.config.objective)
        require_readable(model.retriever.processor, model.reader.processor, questions.values(), answers=True)
    index = model.index.store if model.index and not passages else None
    if args.index and not indexed:
        index = _given_index(model, args, read)
    run = _with_holdout(_with_parts_settled(replace(run, index=index), model))
    _report_unused(run, sources, unanswerable)
    return run


def given_passages(source: Source, args: EMDR2TrainingArguments) -> Loaded:
    origin = Origin.of(source, column_pairs(args.passage_columns), args.exclude or ())
    return read_passages(source, origin).reported()


def require_trainable(run: Run, needs_passages: bool = True) -> None:
    """Refuse inputs and settings that cannot make a run together."""
    args, config = run.args, run.model.config
    _require_real_judges(run)
    if args.reads and not config.top_k:
        if args.task == "mss" or (args.metric.startswith("recall") and not run.reads_contexts):
            raise InputError("With --top-k 0 nothing is retrieved, which this task or metric needs.")
    elif needs_passages:
        require_evidence(run)
    if run.only_calibrates and not run.has_passages:
        raise InputError(
            f"Fewer than {FEWEST_TO_JUDGE} questions cannot show whether training helps. Give --eval-questions, or "
            "--holdout 0 to train unjudged."
        )
    if run.takes_gradient_steps and not any(map(run.trains, PARTS)):
        raise InputError("Every part is frozen or unused, so there is nothing to train.")
    if run.fitted_questions and not (run.has_passages and is_weighted(run.retriever.config)):
        raise InputError("Fitting weights needs passages to search, and several terms, as --lexical bm25 gives.")
    if args.reads and run.trains_retriever and config.top_k == 1 and config.pool_size < 2:
        raise InputError(
            "With --top-k 1 the retriever gets no gradient. Raise it or --pool-size, or "
            "--freeze question_tower passage_tower reranker."
        )


def require_evidence(run: Run) -> None:
    if run.has_passages or run.reads_contexts or (run.args.task == "dpr" and set(run.questions) == {"train"}):
        return
    others = ", or --index, or questions that have ctxs, or --top-k 0 for closed-book" if run.args.task == "qa" else ""
    raise InputError(f"There are no passages. Give a model that has an index, or --passages{others}.")


def _with_parts_settled(run: Run, model: EMDR2ForOpenQA) -> Run:
    """Which of a whole model's parts are frozen, and which are idle."""
    args = with_preset(run.args, model.config.preset)
    config = model.config
    if config.reader_by_name:
        args = with_frozen(args, ["reader"])
    is_used = {
        "reader": args.reads,
        "reranker": args.reads and reranks(config.retriever),
        "span_reader": args.task == "qa" and model.span_reader is not None and config.top_k > 0,
    }
    if run.reads_contexts or (args.reads and not config.top_k):  # nothing is retrieved
        args = replace(args, freeze=sorted({*(args.freeze or ()), "question_tower", "passage_tower"}))
        is_used["reranker"] = False
        run = replace(run, passages=None, index=None)
    idle = PARTS if args.weights_only else tuple(part for part in is_used if not is_used[part])
    return replace(run, args=args, idle=idle)


def _given_index(model: EMDR2ForOpenQA, args: EMDR2TrainingArguments, passages: Dataset | None) -> IndexStore:
    """Checked as `attach_index` checks it, unless this run has changed the model since. The model keeps its own."""
    resumed = any(folder == Path(args.output_dir or "").expanduser().resolve() for folder, _ in model.history.runs)
    holder = copy.copy(model)
    holder.attach_index(args.index, passages=passages, accept_mismatch=args.accept_index_mismatch or resumed)
    return require_index(holder)


def _have_contexts(questions: dict[str, Dataset]) -> bool:
    bare = [name for name, rows in questions.items() if "ctxs" not in rows.column_names]
    first = next(iter(questions), None)
    if bare and bare[0] != first:
        raise InputError(f"The {first} questions have ctxs, but the {bare[0]} questions have none. Give --passages.")
    return bool(questions) and not bare


def _load_questions(
    args: EMDR2TrainingArguments, sources: Sources, ranks: Ranks, unanswerable: dict[str, list[Row]]
) -> dict[str, Dataset]:
    def load(name: str) -> Dataset:
        if (args.task, name) == ("dpr", "train"):
            return load_labelled(sources[name], ranks.warn)
        kept_apart = unanswerable[name] if args.task == "qa" and name != "test" else None
        return read_questions(sources[name], column_pairs(args.question_columns), kept_apart)

    return {name: load(name) for name in _SPLITS if name in sources}


def _report_unused(run: Run, sources: Sources, unanswerable: dict[str, list[Row]]) -> None:
    """Unanswerable questions teach a span reader, and calibrate."""
    are_used = {"train": run.trains("span_reader") or run.only_calibrates, "eval": run.args.calibrate}
    for name in are_used:
        if unanswerable[name] and not (are_used[name] and run.has_passages):
            report_skipped(sources[name], unanswerable[name])


def _named_model(args: EMDR2TrainingArguments, own_index: bool) -> Trainable:
    """Only a model whose own passages it trains on stays whole in `ict`."""
    torch.manual_seed(args.seed)  # of any new adapters
    if args.model and (args.reads or (args.task == "ict" and own_index and saved_model_type(args.model) == WHOLE)):
        model: Trainable = EMDR2ForOpenQA.from_pretrained(
            args.model,
            dtype="float32",  # small updates vanish in 16-bit weights
            index=None if own_index else False,
            accept_index_mismatch=args.accept_index_mismatch,
            reranker=args.reranker,
            **args.model_settings,
        )
        return model
    if args.reads:
        return model_from_flags(args.preset, {name: getattr(args, name) for name in BACKBONES}, args.model_settings)
    return EMDR2Retriever.from_backbones(args.model or args.retriever or [], **args.model_settings)


# The questions that are kept aside to judge a run.


def default_holdout(count: int) -> int:
    """How many of so many questions are held out. 0 where they are too few to train on some and be judged by others."""
    if count < FEWEST_TO_JUDGE:
        return 0
    return min(max(count // _ONE_IN, _FEWEST_HELD_OUT), _MOST_HELD_OUT)


def too_few(count: int) -> str:
    return (
        f"No network is trained: {counted(count, 'question')} with answers cannot show whether that would help. "
        f"Give {FEWEST_TO_JUDGE}, or --eval-questions, or --holdout 0 to train unjudged."
    )


def hold_out(questions: Dataset, count: int, seed: int) -> tuple[Dataset, Dataset]:
    """The questions to train on, and `count` real others. Repeats of a held-out question are not trained on."""
    real = set(real_rows(questions))
    order = np.random.default_rng([seed, 0]).permutation(len(questions)).tolist()
    aside = sorted([row for row in order if row in real][:count])
    words = [tuple(normal_words(text)) for text in questions["question"]]
    taken = {words[row] for row in aside}
    kept = [row for row in range(len(questions)) if words[row] not in taken]
    if not kept:
        raise InputError(
            f"Holding out {count} leaves none of the {len(questions)} questions to train on. "
            "Give --eval-questions, or a lower --holdout."
        )
    return questions.select(kept), questions.select(aside)


def _hold_out_unanswerable(rows: list[Row], share: float, seed: int) -> dict[str, list[Row]]:
    """Those to train on, and that share of others."""
    order = np.random.default_rng([seed, 5]).permutation(len(rows))
    aside = {rows[number]["question"] for number in order[: round(share * len(rows))]}
    return {
        "train": [row for row in rows if row["question"] not in aside],
        "eval": [row for row in rows if row["question"] in aside],
    }


def _with_holdout(run: Run) -> Run:
    """Without eval questions, some of the real training questions become those."""
    if run.args.task != "qa" or "train" not in run.questions or "eval" in run.questions:
        return run
    real = len(real_rows(run.questions["train"]))
    if run.args.holdout is None:
        run = _with_default_holdout(run, real)
    if not (run.args.holdout and real):
        return run
    kept, aside = hold_out(run.questions["train"], run.args.holdout, run.args.seed)
    others = {name: rows for name, rows in run.questions.items() if name != "train"}
    unanswerable = _hold_out_unanswerable(run.unanswerable["train"], len(aside) / real, run.args.seed)
    return replace(run, questions={"train": kept, "eval": aside} | others, unanswerable=unanswerable)


def _with_default_holdout(run: Run, real: int) -> Run:
    """With too few `real` questions, only a model that has no confidence to lose is trained."""
    args = run.args
    if args.weights_only:  # that fit is cross-validated
        return run
    if args.output_dir and Workspace(Path(args.output_dir).expanduser()).has_trained_without_holdout():
        return replace(run, args=replace(args, holdout=0))
    count = default_holdout(real)
    if count:
        return replace(run, args=replace(args, holdout=count), holds_out_by_default=True)
    return replace(run, only_calibrates=has_a_confidence(run.model.config))


def _require_real_judges(run: Run) -> None:
    """Generated questions flatter a model, so they cannot tell whether training on them has done harm."""
    generated = {name: len(rows) - len(real_rows(rows)) for name, rows in run.questions.items()}
    trains_on_generated = run.args.generate_questions or generated.get("train")
    is_judged_by_real = "eval" in generated and not generated["eval"]
    if run.args.task == "qa" and trains_on_generated and not is_judged_by_real:
        raise InputError(
            "Generated questions can do harm, so real ones must judge the run. Give --eval-questions that people have "
            "asked. Or write drafts with `emdr2 questions`, and correct them with `emdr2 review`."
        )
