"""What a run starts from: its questions, its model, its passages and their index."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset

from emdr2_hf.components.objectives import objectives
from emdr2_hf.configuration import reranks
from emdr2_hf.data.columns import column_pairs
from emdr2_hf.data.origins import Origin
from emdr2_hf.data.passages import Loaded, read_passages
from emdr2_hf.data.questions import read_questions, report_skipped
from emdr2_hf.data.records import Source
from emdr2_hf.errors import InputError
from emdr2_hf.evaluation.relevance import Row
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.store import IndexStore
from emdr2_hf.interfaces import length_limits
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.persistence.indexes import require_index
from emdr2_hf.persistence.loading import saved_model_type
from emdr2_hf.persistence.records import WHOLE
from emdr2_hf.presets import DEFAULT_PRESET, span_reader_keyword
from emdr2_hf.processing.lengths import require_readable, split_to_fit
from emdr2_hf.training.arguments import PARTS, RunArguments
from emdr2_hf.training.holdout import FEWEST_TO_JUDGE, default_holdout, hold_out, hold_out_unanswerable, real_rows
from emdr2_hf.training.ranks import Ranks
from emdr2_hf.training.tasks.base import Trainable, retriever_in
from emdr2_hf.training.tasks.contrastive import load_labelled
from emdr2_hf.training.workspace import Workspace

Sources = dict[str, Source]  # by "passages", "train", "eval" and "test"
_SPLITS = ("train", "eval", "test")


@dataclass(frozen=True)
class Inputs:
    """`index` is the one to start from. `passages` reads those that were given, if the run retrieves from them.

    `questions` have answers. Those that are marked `unanswerable` are kept apart, under the same names.
    """

    args: RunArguments
    model: Trainable
    questions: dict[str, Dataset]
    passages: Callable[[], Loaded] | None
    index: IndexStore | None
    reads_contexts: bool
    unanswerable: dict[str, list[Row]] = field(default_factory=dict)

    @property
    def has_corpus(self) -> bool:
        return self.passages is not None or self.index is not None

    @property
    def index_kind(self) -> dict[str, Any]:
        """The options of `build_index`: those of the given index, if any."""
        kind = self.index.manifest.kind if self.index else {"dtype": "float32"}
        return kind | {"dtype": self.args.index_dtype or kind["dtype"]}

    def corpus(self) -> Corpus:
        if self.index is not None:
            return self.index.corpus
        assert self.passages is not None
        loaded = self.passages()
        return split_to_fit(loaded.table, length_limits(self.model), self.args.split, loaded.origin)


def given_passages(source: Source, args: RunArguments) -> Loaded:
    origin = Origin.of(source, column_pairs(args.passage_columns), args.exclude or ())
    return read_passages(source, origin).reported()


def load_inputs(
    args: RunArguments, model: Trainable | None, sources: Sources, ranks: Ranks, indexed: bool = False
) -> Inputs:
    """Files are read, and so checked, before any model loads. Only the first process reads the passages now.

    `indexed` says that the model's own index has taken the place of the given passages or index.
    """
    unanswerable: dict[str, list[Row]] = {name: [] for name in _SPLITS}
    questions, passages = _load_questions(args, sources, ranks, unanswerable), None
    if "passages" in sources and not indexed:
        passages = functools.cache(lambda: given_passages(sources["passages"], args))
    read = passages().passages if passages and ranks.is_main else None
    ranks.gather(None)
    given = bool(passages or args.index or indexed)
    contexts = not given and args.task == "qa" and _have_contexts(questions)
    if model is None:
        model = _load_model(args, own_index=not (given or contexts))
    if not isinstance(model, EMDR2ForOpenQA):
        if args.reads:
            raise InputError(f"The task {args.task!r} needs an EMDR2ForOpenQA. A retriever alone takes 'ict' or 'dpr'.")
        return Inputs(args, model, questions, passages, None, contexts)

    has = {"reranker": reranks(model.config.retriever), "span_reader": model.span_reader is not None}
    args = args.for_model(model.config.preset, [part for part in has if not has[part]], model.config.reader_by_name)
    if args.reads:
        objectives.get(model.config.objective)
        require_readable(model.retriever.processor, model.reader.processor, questions.values(), answers=True)
    index = model.index.store if model.index and not passages else None
    if args.index and not indexed:
        index = _given_index(model, args, read)
    if contexts or (args.reads and not model.config.top_k):
        frozen = sorted({*(args.freeze or ()), "question_tower", "passage_tower"})
        idle = ("reranker",) if model.config.top_k else ("reranker", "span_reader")
        args, passages, index = args.changed(freeze=frozen, unused=(*args.unused, *idle)), None, None
    inputs = _with_holdout(Inputs(args, model, questions, passages, index, contexts, unanswerable))
    _report_unused(inputs, sources, unanswerable)
    return inputs


def require_trainable(inputs: Inputs, needs_corpus: bool = True) -> None:
    """Refuse inputs and settings that cannot make a run together."""
    args, top_k = inputs.args, getattr(inputs.model.config, "top_k", None)
    _require_real_judges(inputs)
    if args.reads and not top_k:
        if args.task == "mss" or (args.metric.startswith("recall") and not inputs.reads_contexts):
            raise InputError("With --top-k 0 nothing is retrieved, which this task or metric needs.")
    elif needs_corpus:
        require_evidence(inputs)
    if args.only_calibrates and not inputs.has_corpus:
        raise InputError(
            f"Fewer than {FEWEST_TO_JUDGE} questions cannot show whether training helps. Give --eval-questions, or "
            "--holdout 0 to train unjudged."
        )
    if not (args.weights_only or args.only_calibrates or any(map(args.trains, PARTS))):
        raise InputError("Every part is frozen or unused, so there is nothing to train.")
    if args.fitted_questions and not (inputs.has_corpus and len(retriever_in(inputs.model).term_weights) > 1):
        raise InputError("Fitting weights needs passages to search, and several terms, as --lexical bm25 gives.")
    if args.reads and args.trains_retriever and top_k == 1 and inputs.model.config.pool_size < 2:
        raise InputError(
            "With --top-k 1 the retriever gets no gradient. Raise it or --pool-size, or "
            "--freeze question_tower passage_tower reranker."
        )


def require_evidence(inputs: Inputs) -> None:
    if inputs.has_corpus or inputs.reads_contexts or (inputs.args.task == "dpr" and set(inputs.questions) == {"train"}):
        return
    others = ", or --index, or questions that have ctxs, or --top-k 0 for closed-book" * (inputs.args.task == "qa")
    raise InputError(f"There are no passages. Give a model that has an index, or --passages{others}.")


def _given_index(model: EMDR2ForOpenQA, args: RunArguments, passages: Dataset | None) -> IndexStore:
    """Checked as `attach_index` checks it, unless this run has changed the model since. The model keeps its own."""
    resumed = any(folder == Path(args.output_dir or "").expanduser().resolve() for folder, _ in model.history.runs)
    holder = copy.copy(model)
    holder.attach_index(args.index, passages=passages, accept_mismatch=args.accept_index_mismatch or resumed)
    return require_index(holder)


def _have_contexts(questions: dict[str, Dataset]) -> bool:
    bare = [name for name, rows in questions.items() if "ctxs" not in rows.column_names]
    if bare and bare[0] != (first := next(iter(questions))):
        raise InputError(f"The {first} questions have ctxs, but the {bare[0]} questions have none. Give --passages.")
    return bool(questions) and not bare


def _load_questions(
    args: RunArguments, sources: Sources, ranks: Ranks, unanswerable: dict[str, list[Row]]
) -> dict[str, Dataset]:
    def load(name: str) -> Dataset:
        if (args.task, name) == ("dpr", "train"):
            return load_labelled(sources[name], ranks)
        kept_apart = unanswerable[name] if args.task == "qa" and name != "test" else None
        return read_questions(sources[name], column_pairs(args.question_columns), kept_apart)

    return {name: load(name) for name in _SPLITS if name in sources}


def _with_holdout(inputs: Inputs) -> Inputs:
    """Without eval questions, some of the real training questions become those."""
    if inputs.args.task != "qa" or "train" not in inputs.questions or "eval" in inputs.questions:
        return inputs
    real = len(real_rows(inputs.questions["train"]))
    args = _with_default_holdout(inputs, real) if inputs.args.holdout is None else inputs.args
    if not (args.holdout and real):
        return replace(inputs, args=args)
    kept, aside = hold_out(inputs.questions["train"], args.holdout, args.seed)
    questions = {"train": kept, "eval": aside} | {name: q for name, q in inputs.questions.items() if name != "train"}
    unanswerable = hold_out_unanswerable(inputs.unanswerable["train"], len(aside) / real, args.seed)
    return replace(inputs, args=args, questions=questions, unanswerable=dict(zip(_SPLITS, unanswerable, strict=False)))


def _with_default_holdout(inputs: Inputs, real: int) -> RunArguments:
    """With too few `real` questions, only a model that has no confidence to lose is trained."""
    args, config = inputs.args, inputs.model.config
    if args.weights_only:  # that fit is cross-validated
        return args
    if args.output_dir and Workspace(Path(args.output_dir).expanduser()).has_trained_without_holdout():
        return args.changed(holdout=0)
    if count := default_holdout(real):
        return args.changed(holdout=count, holds_out_by_default=True)
    return args.changed(only_calibrates=bool(config.choice or config.calibration))


def _require_real_judges(inputs: Inputs) -> None:
    """Generated questions flatter a model, so they cannot tell whether training on them has done harm."""
    generated = {name: len(rows) - len(real_rows(rows)) for name, rows in inputs.questions.items()}
    trains_on_generated = inputs.args.generate_questions or generated.get("train")
    is_judged_by_real = "eval" in generated and not generated["eval"]
    if inputs.args.task == "qa" and trains_on_generated and not is_judged_by_real:
        raise InputError(
            "Generated questions can do harm, so real ones must judge the run. Give --eval-questions that people have "
            "asked. Or write drafts with `emdr2 questions`, and correct them with `emdr2 review`."
        )


def _report_unused(inputs: Inputs, sources: Sources, unanswerable: dict[str, list[Row]]) -> None:
    """Unanswerable questions teach a span reader, and calibrate."""
    args = inputs.args
    teach = args.trains("span_reader") or args.only_calibrates
    for name, are_used in (("train", teach), ("eval", args.calibrate)):
        if unanswerable[name] and not (are_used and inputs.has_corpus):
            report_skipped(sources[name], unanswerable[name])


def _load_model(args: RunArguments, own_index: bool) -> Trainable:
    """The model that the arguments name. Only one whose own passages it trains on stays whole in `ict`."""
    torch.manual_seed(args.seed)  # of any new adapters
    if args.model and (args.reads or (args.task == "ict" and own_index and saved_model_type(args.model) == WHOLE)):
        options: dict[str, Any] = args.model_settings | {"index": None if own_index else False}
        options |= {"accept_index_mismatch": args.accept_index_mismatch, "reranker": args.reranker}
        # Small updates vanish in 16-bit weights, so training keeps them in fp32 whatever it computes in.
        model: Trainable = EMDR2ForOpenQA.from_pretrained(args.model, dtype="float32", **options)
        return model
    if args.reads:
        named = {name: value for name in ("retriever", "reranker", "reader") if (value := getattr(args, name))}
        named |= span_reader_keyword(args.span_reader)
        if args.preset or not args.retriever:
            return EMDR2ForOpenQA.from_preset(args.preset or DEFAULT_PRESET, **named, **args.model_settings)
        return EMDR2ForOpenQA.from_backbones(**named, **args.model_settings)
    return EMDR2Retriever.from_backbones(args.model or args.retriever or [], **args.model_settings)
