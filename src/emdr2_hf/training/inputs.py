"""What a run starts from: its questions, its model, its passages and their index."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from datasets import Dataset

from emdr2_hf.components.objectives import objectives
from emdr2_hf.data.columns import column_pairs
from emdr2_hf.data.passages import load_passages
from emdr2_hf.data.questions import read_questions
from emdr2_hf.errors import InputError
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.passage_index import PassageIndex
from emdr2_hf.modeling.lengths import Gauge, fitted, gauges, require_readable
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.training.arguments import TrainingArguments
from emdr2_hf.training.plan import hold_out
from emdr2_hf.training.ranks import Ranks
from emdr2_hf.training.tasks.contrastive import load_labelled


@dataclass(frozen=True)
class Inputs:
    """`passages` are read by the first process alone. `args` has the retriever frozen if nothing is retrieved."""

    args: TrainingArguments
    model: Any
    questions: dict[str, Dataset]
    passages: Dataset | None
    index: PassageIndex | None
    has_corpus: bool

    @property
    def gauges(self) -> list[Gauge]:
        return gauges(self.model.retriever, self.model.reader) if self.args.reads else gauges(self.model)

    @property
    def index_kind(self) -> dict[str, Any]:
        """The options of `build_index`: those of the given index, if any."""
        kind = self.index._manifest.kind if self.index else {"dtype": "float32"}
        return kind | {"dtype": self.args.index_dtype or kind["dtype"]}

    def corpus(self) -> Corpus:
        if self.index is not None:
            return self.index._corpus
        assert self.passages is not None
        return Corpus(fitted(self.passages.data.table, self.gauges, self.args.split))


def load_inputs(args: TrainingArguments, settings: dict[str, Any], ranks: Ranks, checking: bool = False) -> Inputs:
    """`settings` override the model's config. Files are read, and so checked, before any model loads."""
    questions = _load_questions(args, ranks)
    passages = None
    if args.passages and ranks.is_main:
        passages = load_passages(args.passages, columns=column_pairs(args.passage_columns))
    ranks.gather(None)
    given = bool(args.passages or args.index)
    with_contexts = not given and args.task == "qa" and "ctxs" in next(iter(questions.values())).column_names
    if with_contexts and (bare := [name for name, rows in questions.items() if "ctxs" not in rows.column_names]):
        raise InputError(f"The training questions have ctxs, but the {bare[0]} questions have none. Give --passages.")
    torch.manual_seed(args.seed)  # every process draws the same adapters
    if not args.reads:
        if not given and set(questions) - {"train"}:
            raise InputError("Scoring a retriever needs --passages to retrieve from.")
        retriever = EMDR2Retriever.from_backbones(args.model or args.retriever or [], **settings)
        if retriever.config.lexical:
            raise InputError("This task trains a dense retriever. Turn --lexical on in the stage after it.")
        return Inputs(args, retriever, questions, passages, None, given)

    model = _load_model(args, settings, own_index=not (given or with_contexts))
    require_readable(model.reader, questions.values(), answers=True)
    if args.index:
        model.attach_index(args.index, passages=passages, accept_mismatch=args.accept_index_mismatch)
    index, model.index = model.index, None
    retrieves = model.config.top_k > 0 and not with_contexts
    if (retrieves or args.task == "mss") and not (given or index or checking):
        raise InputError("Give --passages or --index, or questions that have ctxs, or --top-k 0 for closed-book.")
    if not retrieves:
        if args.task == "mss" or (args.metric.startswith("recall") and not with_contexts):
            raise InputError("With --top-k 0 nothing is retrieved, which this task or metric needs.")
        args = replace(args, freeze=sorted({*(args.freeze or ()), "question_tower", "passage_tower"}))
    if args.trains_retriever and model.config.top_k == 1:
        raise InputError(
            "With --top-k 1 the retriever gets no gradient. Raise it, or --freeze question_tower passage_tower."
        )
    return Inputs(args, model, questions, passages, index if retrieves else None, retrieves and bool(given or index))


def _load_questions(args: TrainingArguments, ranks: Ranks) -> dict[str, Dataset]:
    sources = {"train": args.train_questions, "eval": args.eval_questions, "test": args.test_questions}
    columns = column_pairs(args.question_columns)
    questions = {
        name: load_labelled(path, ranks) if (args.task, name) == ("dpr", "train") else read_questions(path, columns)
        for name, path in sources.items()
        if path
    }
    if args.holdout and "train" in questions:
        count = len(questions["train"])
        questions["train"], questions["eval"] = hold_out(questions["train"], args.holdout, args.seed)
        if not len(questions["train"]):
            raise InputError(f"--holdout {args.holdout} leaves none of the {count} questions to train on.")
    return {name: questions[name] for name in sources if name in questions}


def _load_model(args: TrainingArguments, settings: dict[str, Any], own_index: bool) -> EMDR2ForOpenQA:
    if args.model:
        options: dict[str, Any] = {
            "index": None if own_index else False,
            "accept_index_mismatch": args.accept_index_mismatch,
        }
        # Small updates vanish in 16-bit weights, so training keeps them in fp32 whatever it computes in.
        model: EMDR2ForOpenQA = EMDR2ForOpenQA.from_pretrained(args.model, dtype="float32", **options, **settings)
    else:
        model = EMDR2ForOpenQA.from_backbones(args.retriever or [], str(args.reader), **settings)
    objectives.get(model.config.objective)
    return model
