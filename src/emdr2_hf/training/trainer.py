"""Training from Python."""

import os
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from emdr2_hf._files import StrPath
from emdr2_hf.configuration import neighbor_rule
from emdr2_hf.data.records import Source
from emdr2_hf.devices import pick_device
from emdr2_hf.errors import InputError
from emdr2_hf.evaluation.relevance import notes, with_judges
from emdr2_hf.evaluation.scoring import predict, score, stage_scores
from emdr2_hf.index.build import build_index
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.other_readers import AnyReader, named_reader
from emdr2_hf.persistence.fingerprint import passage_encoder
from emdr2_hf.retrieval.search import Retrieval
from emdr2_hf.training.arguments import EMDR2TrainingArguments, RunArguments
from emdr2_hf.training.callbacks import Callbacks, callback_list
from emdr2_hf.training.dry_run import check_run
from emdr2_hf.training.generated import with_generated_questions
from emdr2_hf.training.guards import explaining_memory_errors
from emdr2_hf.training.inputs import Inputs, Sources, load_inputs, require_evidence, require_trainable
from emdr2_hf.training.ranks import Ranks, Stopped, asked_precision, is_first_process, start_accelerator
from emdr2_hf.training.results import TrainingResults
from emdr2_hf.training.run import Run
from emdr2_hf.training.tasks.base import Trainable, retriever_in
from emdr2_hf.training.teaching import Teacher
from emdr2_hf.training.tracking import JsonLinesTracker
from emdr2_hf.training.workspace import Workspace

_FLAGS = {"passages": "passages", "train": "train_questions", "eval": "eval_questions", "test": "test_questions"}


class EMDR2Trainer:
    """Trains a model in place, as `emdr2 train` and `emdr2 pretrain` do. Under a launcher, every process makes one.

    Args:
        model: an `EMDR2ForOpenQA`, which retrieves from its own index unless `args` names passages. The tasks "ict"
            and "dpr" also take an `EMDR2Retriever`. By default, the one that `args` names, or else the preset "small".
        args: by default, one epoch into the folder "trainer_output".
        train_dataset: whatever `load_questions` takes. For "ict" and "mss" it is passages, by default the model's own.
        eval_dataset: questions that are scored at intervals, and choose the best model. By default, some of the
            training questions are held out for that.
        callbacks: transformers' `TrainerCallback`s, such as `EarlyStoppingCallback`.
        test_dataset: questions that are scored only before and after, and choose nothing.
        teacher: a frozen reader that judges the passages in place of the model's own: a model's name, a reader or an
            `EndpointReader`.

    Attributes:
        state: transformers' `TrainerState` of the last run, with its `log_history`.

    Example:
        >>> args = EMDR2TrainingArguments("run", max_steps=2, holdout=20)
        >>> trainer = EMDR2Trainer(model, args, train_dataset="questions.csv")
    """

    def __init__(
        self,
        model: Trainable | None = None,
        args: EMDR2TrainingArguments | None = None,
        train_dataset: Source | None = None,
        eval_dataset: Source | None = None,
        callbacks: Iterable[TrainerCallback] | None = None,
        *,
        test_dataset: Source | None = None,
        teacher: AnyReader | None = None,
    ) -> None:
        self.args = args = EMDR2TrainingArguments("trainer_output") if args is None else args
        if not isinstance(args, EMDR2TrainingArguments):
            raise InputError(f"args must be EMDR2TrainingArguments, not {type(args).__name__}.")
        _check_model(model, RunArguments.of(args))
        self.train_dataset, self.eval_dataset, self.test_dataset = (
            list(rows) if isinstance(rows, Iterator) else rows for rows in (train_dataset, eval_dataset, test_dataset)
        )
        self.state, self._model, self._callbacks = TrainerState(), model, callback_list(callbacks)
        if teacher is not None and args.task != "qa":
            raise InputError(f"A teacher does not apply to the task {args.task!r}.")
        self._teacher = teacher
        self._indexed: object = None  # what a run has made the model's index from

    @property
    def model(self) -> Trainable:
        """The model that was given, or else the one that `args` names."""
        if self._model is not None:
            return self._model
        args, sources = self._settings()
        return self._inputs(args, sources, Ranks(start_accelerator(args))).model

    def train(self) -> TrainingResults:
        """Train, or resume the run in `output_dir`. The model ends with the best weights and their index.

        Ctrl-C and SIGTERM finish the step and write a checkpoint first. Call this again to go on from there.

        Returns:
            The scores before and after. `output_dir` holds them too, with the model and its card.

        Example:
            >>> print(trainer.train().scores["eval"]["after"]["f1"])
        """
        args, sources = self._settings()
        if args.task in ("qa", "dpr") and "train" not in sources and not args.generate_questions:
            raise InputError("A train_dataset, or --train-questions, is required.")
        workspace = Workspace(self._folder())
        for device in args.refresh_devices or ():
            pick_device(device)
        ranks = Ranks(start_accelerator(args, [JsonLinesTracker(workspace.log)], workspace.folder / "trackers"))
        try:
            with ranks.failing_together(), workspace.claimed(ranks), explaining_memory_errors():
                require_trainable(inputs := self._inputs(args, sources, ranks))
                teacher = self._open_teacher(inputs, ranks)
                inputs = with_generated_questions(inputs, workspace, ranks) if args.generate_questions else inputs
                callbacks = Callbacks(self._callbacks, self.args, inputs.model)
                self.state = callbacks.state
                results = Run(inputs, workspace, ranks, callbacks, teacher).complete()
        except Stopped as stop:
            raise (KeyboardInterrupt() if stop.code == 128 + signal.SIGINT else stop) from None
        finally:
            for tracker in ranks.accelerator.trackers:
                tracker.finish()
        self._indexed = _corpus_key(args, sources) if inputs.has_corpus else None
        return results

    def evaluate(self, eval_dataset: Source | None = None, metric_key_prefix: str = "eval") -> dict[str, float]:
        """Score the model as it is now. `evaluate_model` adds intervals and comparisons.

        Args:
            eval_dataset: by default the trainer's own, or its held-out questions.
            metric_key_prefix: what the names of the scores begin with.

        Returns:
            Scores from 0 to 1, such as "eval_f1" and "eval_recall@1".

        Example:
            >>> print(trainer.evaluate()["eval_f1"])
        """
        args, sources = self._settings()
        if eval_dataset is not None:
            sources = {name: rows for name, rows in sources.items() if name == "passages"} | {"eval": eval_dataset}
        indexed = bool(getattr(self._model, "index", None)) and self._indexed == _corpus_key(args, sources) != (
            None,
            None,
        )
        inputs = self._inputs(args, sources, ranks := Ranks(start_accelerator(args)), indexed)
        if "eval" not in inputs.questions:
            raise InputError("There is nothing to evaluate on. Give an eval_dataset, or a holdout.")
        model, retrieval = inputs.model, None
        model.run_on(ranks.accelerator.device, asked_precision(args) or model.run_precision)
        reader = model if isinstance(model, EMDR2ForOpenQA) and args.reads else None
        if reader is None or reader.config.top_k:
            require_evidence(inputs)
        if inputs.has_corpus:
            retriever = retriever_in(model)
            index = inputs.index or build_index(inputs.corpus(), passage_encoder(retriever), **inputs.index_kind)
            retrieval = Retrieval(retriever, index, None if reader is None else neighbor_rule(reader.config))
        predictions = predict(reader, retrieval, inputs.questions["eval"], progress=ranks.is_main, share=ranks.map)
        questions = with_judges(inputs.questions["eval"], retrieval.index.corpus if retrieval else None)
        for note in notes(questions, retrieval is not None):
            ranks.log(note)
        scores = score(predictions, questions) | stage_scores(predictions, questions)
        return {f"{metric_key_prefix}_{name}": value for name, value in scores.items()}

    def check(self) -> str:
        """Look for what would waste the run, and time a few passes. The model is left as it is.

        Returns:
            The problems in the data, and estimates of the time and the memory, as `emdr2 check` prints them.

        Example:
            >>> print(trainer.check())
        """
        args, sources = self._settings()
        if args.task != "qa":
            raise InputError(f"Only a run on questions and answers can be checked, not the task {args.task!r}.")
        return check_run(args, self._model, sources)

    def save_model(self, output_dir: StrPath | None = None, **options: Any) -> None:
        """Save the model with its index, and with the run's card if its weights are still the run's.

        Args:
            output_dir: by default that of the arguments, where `train` has saved it already.
            **options: those of the model's `save_pretrained`, such as `with_index` and `overwrite`.

        Example:
            >>> trainer.save_model("my-qa")
        """
        self.model.save_pretrained(output_dir or self._folder(), is_first_process(), **options)

    def push_to_hub(self, commit_message: str | None = None, **options: Any) -> str | None:
        """Upload the model and its card, as `hub_model_id`, `hub_private` and `with_index` of the arguments say.

        Args:
            commit_message: the commit's title.
            **options: `repo_id`, and the other keywords of the model's `push_to_hub`. They override the arguments.

        Returns:
            The commit's URL, in the first process.

        Example:
            >>> url = trainer.push_to_hub(repo_id="me/my-qa", private=True)
        """
        model, args = self.model, self.args
        own: dict[str, Any] = {"private": args.hub_private, "commit_message": commit_message}
        own |= {"with_index": True} if args.with_index and getattr(model, "index", None) else {}
        name = options.pop("repo_id", None) or args.hub_model_id or self._folder().resolve().name
        return model.push_to_hub(name, **own | options) if is_first_process() else None

    def _open_teacher(self, inputs: Inputs, ranks: Ranks) -> Teacher | None:
        args, model = inputs.args, inputs.model
        given = self._teacher
        if given is None:
            given = named_reader(args.teacher, args.teacher_endpoint, args.request, args.max_requests)
        if given is None or args.only_calibrates or not isinstance(model, EMDR2ForOpenQA):
            return None
        return Teacher(given, model.run_on(ranks.accelerator.device, asked_precision(args)), args)

    def _folder(self) -> Path:
        if not self.args.output_dir:
            raise InputError("--output-dir is required.")
        return Path(self.args.output_dir).expanduser()

    def _settings(self) -> tuple[RunArguments, Sources]:
        """The data, from objects or else from the arguments; and the arguments, which name the data that has a name."""
        first = "passages" if self.args.task in ("ict", "mss") else "train"
        objects = {first: self.train_dataset, "eval": self.eval_dataset, "test": self.test_dataset}
        sources = {name: path for name, flag in _FLAGS.items() if (path := getattr(self.args, flag))}
        sources |= {name: rows for name, rows in objects.items() if rows is not None}
        if self.args.holdout and "eval" in sources:
            raise InputError("Give an eval_dataset or a holdout, not both.")
        names = {_FLAGS[name]: rows if isinstance(rows, str | os.PathLike) else None for name, rows in sources.items()}
        return RunArguments.of(self.args, **names), sources

    def _inputs(self, args: RunArguments, sources: Sources, ranks: Ranks, indexed: bool = False) -> Inputs:
        inputs = load_inputs(args, self._model, sources, ranks, indexed)
        self._model = inputs.model
        return inputs


def _corpus_key(args: RunArguments, sources: Sources) -> tuple[object, object]:
    """What tells the given passages and index from others."""
    return args.passages or (id(sources["passages"]) if "passages" in sources else None), args.index


def _check_model(model: object, args: RunArguments) -> None:
    if model is None:
        if not (args.model or args.preset) and (
            bool(args.retriever) != bool(args.reader) if args.reads else not args.retriever
        ):
            raise InputError(f"Give either --model, or --retriever{' and --reader' if args.reads else ''}.")
    elif not isinstance(model, Trainable):
        raise InputError(f"The model must be an EMDR2ForOpenQA or an EMDR2Retriever, not a {type(model).__name__}.")
    elif args.reranker and retriever_in(model).reranker is None:
        raise InputError("The given model has no re-ranker. Give reranker=... to from_pretrained or from_backbones.")
    elif others := [name for name, value in args.model_settings.items() if getattr(model.config, name, ...) != value]:
        raise InputError(f"model_settings has another {others[0]} than the given model. Set it on the model itself.")
