"""Training from Python: the trainer, and a run from its start or its last checkpoint to its saved model."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback, TrainerState

from emdr2_hf.core.devices import pick_device
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.settings import WITHOUT_EFFECT
from emdr2_hf.data.records import Source
from emdr2_hf.data.tables.arrow import as_dataset
from emdr2_hf.evaluation.grading import JUDGED_BY, Row, generated_note, notes, with_judges
from emdr2_hf.evaluation.predictions import scores_by_stage
from emdr2_hf.index.store import IndexStore
from emdr2_hf.modeling.answering import AnyReader, named_reader
from emdr2_hf.modeling.configuration import settings_of
from emdr2_hf.modeling.loading import adopt_card
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.parts import retriever_of
from emdr2_hf.modeling.saving import upload_model
from emdr2_hf.ranking.terms import add_weight_parameters, keywords_in_use
from emdr2_hf.storage.digests import rows_digest, value_digest, weights_digest
from emdr2_hf.storage.files import StrPath
from emdr2_hf.storage.folders import INDEX_FOLDER, MODEL_MANIFEST, SavedFolder, current
from emdr2_hf.storage.hub import Repository
from emdr2_hf.training.arguments import EMDR2TrainingArguments, plain_copy, recorded
from emdr2_hf.training.calibrating import Calibrating
from emdr2_hf.training.callbacks import Callbacks, JsonLinesTracker, callback_list
from emdr2_hf.training.checks import announce, check_run
from emdr2_hf.training.drafting import with_generated_questions
from emdr2_hf.training.loop import Loop
from emdr2_hf.training.memory import explaining_memory_errors, within_memory
from emdr2_hf.training.optimizer import Groups, Optimizer, frozen_by_caller, only_trained_weights
from emdr2_hf.training.plan import Plan
from emdr2_hf.training.pretraining import InverseCloze, LabelledPassages, MaskedSpans, tagged_sentences
from emdr2_hf.training.ranks import Ranks, Stopped, asked_precision, is_first_process, start_accelerator
from emdr2_hf.training.refresh import Refresher, hand_over
from emdr2_hf.training.results import TrainingResults, setbacks, summary, write_report
from emdr2_hf.training.run import Run, Sources, load_run, require_evidence, require_trainable
from emdr2_hf.training.tasks import QuestionAnswering, Task, Teacher
from emdr2_hf.training.weight_fit import WeightFit
from emdr2_hf.training.workspace import Checkpoints, Trainable, Workspace, load_weights, saved_model, take_over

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
        _require_model(model, plain_copy(args))
        if teacher is not None and args.task != "qa":
            raise InputError(f"A teacher does not apply to the task {args.task!r}.")
        self.train_dataset = _listed(train_dataset)
        self.eval_dataset = _listed(eval_dataset)
        self.test_dataset = _listed(test_dataset)
        self.state = TrainerState()
        self._model = model
        self._teacher = teacher
        self._callbacks = callback_list(callbacks)
        self._indexed: object = None  # what a run has made the model's index from

    @property
    def model(self) -> Trainable:
        """The model that was given, or else the one that `args` names."""
        if self._model is not None:
            return self._model
        args, sources = self._settings()
        return self._load_run(args, sources, Ranks(start_accelerator(args))).model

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
                run = self._load_run(args, sources, ranks)
                require_trainable(run)
                teacher = self._open_teacher(run)
                if args.generate_questions:
                    run = with_generated_questions(run, workspace)
                if run.has_passages:
                    corpus = workspace.share_corpus(ranks, run.read_corpus, keywords_in_use(run.retriever.config))
                    run = replace(run, corpus=corpus)
                callbacks = Callbacks(self._callbacks, self.args, run.model)
                self.state = callbacks.state
                results = _start_or_resume(_task(run, teacher), workspace, callbacks)
        except Stopped as stop:
            raise (KeyboardInterrupt() if stop.code == 128 + signal.SIGINT else stop) from None
        finally:
            for tracker in ranks.accelerator.trackers:
                tracker.finish()
        self._indexed = _corpus_key(args, sources) if run.has_passages else None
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
        key = _corpus_key(args, sources)
        indexed = bool(getattr(self._model, "index", None)) and any(key) and key == self._indexed
        run = self._load_run(args, sources, Ranks(start_accelerator(args)), indexed)
        if "eval" not in run.questions:
            raise InputError("There is nothing to evaluate on. Give an eval_dataset, or a holdout.")
        run.model.run_on(run.ranks.accelerator.device, asked_precision(args) or run.model.run_precision)
        if run.reading_model is None or run.model.config.top_k:
            require_evidence(run)
        retrieval = run.retrieval(run.starting_index()) if run.has_passages else None
        predictions = run.evaluator(retrieval).predict(run.questions["eval"])
        questions = with_judges(run.questions["eval"], retrieval.index.corpus if retrieval else None)
        for note in notes(questions, retrieval is not None):
            run.ranks.log(note)
        scores = scores_by_stage(predictions, questions)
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
        if args.with_index and getattr(model, "index", None):
            own["with_index"] = True
        name = options.pop("repo_id", None) or args.hub_model_id or self._folder().resolve().name
        return model.push_to_hub(name, **own | options) if is_first_process() else None

    def _open_teacher(self, run: Run) -> Teacher | None:
        args, given = run.args, self._teacher
        if given is None:
            given = named_reader(args.teacher, args.teacher_endpoint, args.request, args.max_requests)
        if given is None or run.only_calibrates:
            return None
        run.place_model()  # a teacher that is given by name joins it
        return Teacher(given, run)

    def _folder(self) -> Path:
        if not self.args.output_dir:
            raise InputError("--output-dir is required.")
        return Path(self.args.output_dir).expanduser()

    def _settings(self) -> tuple[EMDR2TrainingArguments, Sources]:
        """A copy of the arguments, which names the data that has a name; and the data, objects before names."""
        first = "passages" if self.args.task in ("ict", "mss") else "train"
        objects = {first: self.train_dataset, "eval": self.eval_dataset, "test": self.test_dataset}
        sources = {name: getattr(self.args, flag) for name, flag in _FLAGS.items() if getattr(self.args, flag)}
        sources |= {name: rows for name, rows in objects.items() if rows is not None}
        if self.args.holdout and "eval" in sources:
            raise InputError("Give an eval_dataset or a holdout, not both.")
        names: dict[str, Any] = {
            _FLAGS[name]: rows if isinstance(rows, str | os.PathLike) else None for name, rows in sources.items()
        }
        return plain_copy(self.args, **names), sources

    def _load_run(self, args: EMDR2TrainingArguments, sources: Sources, ranks: Ranks, indexed: bool = False) -> Run:
        run = load_run(args, self._model, sources, ranks, indexed)
        self._model = run.model
        return run


def _start_or_resume(task: Task, workspace: Workspace, callbacks: Callbacks) -> TrainingResults:
    """Start the run, resume it, or take up its results if it has finished. The model ends as the one saved."""
    run, folder = task.run, workspace.folder
    args, model, ranks = run.args, run.model, run.ranks
    add_weight_parameters(run.retriever, model.device)  # for terms that were turned on after loading
    model.float()  # small updates vanish in 16-bit weights
    ranks.share_weights(run.place_model().eval())

    with _identified(task, workspace), only_trained_weights(run) as trained:
        name = args.hub_model_id or folder.resolve().name
        if args.push_to_hub:  # what would stop the upload shows now, not after the training
            name = ranks.on_main(lambda: Repository.writable(name, args.with_index, args.hub_private).name)
        finished = ranks.on_main(workspace.results)
        if finished:
            results = _take_up(run, folder, finished)
        else:
            results = _train(task, trained, workspace, callbacks)
            ranks.on_main(lambda: _publish(task, workspace, name, results))

    has_index = current(folder, MODEL_MANIFEST).exists()
    if has_index:
        hand_over(model, IndexStore.open(current(folder, INDEX_FOLDER)))
    adopt_card(model, current(folder))
    model.name_or_path = str(folder)
    ranks.log(f"\n{summary(results, args.metric)}\n\nSaved to {folder}")
    for setback in setbacks(results, args.metric):
        ranks.warn(setback)
    if args.push_to_hub:
        ranks.on_main(lambda: _push(run, folder, name, has_index))
    if not finished:
        callbacks.send("on_train_end")
    ranks.gather(None)  # nobody reads the folder any more
    return results


def _train(task: Task, trained: Groups, workspace: Workspace, callbacks: Callbacks) -> TrainingResults:
    run, teacher = task.run, task.teacher
    args, ranks = run.args, run.ranks
    scored = _scored_questions(run)
    refresher = _refresher(run, workspace)
    plan = Plan.make(run, len(task.examples))
    ranks.on_main(lambda: announce(run, len(task.examples), plan))
    if teacher:
        ranks.log(teacher.cost((plan.steps - plan.preludes) * args.batch_size, run.corpus))
    settings = settings_of(run.model.config) | recorded(args)
    plain = {name: value for name, value in settings.items() if isinstance(value, int | float | str)}
    ranks.accelerator.init_trackers("emdr2", plain)

    calibrating = Calibrating(run) if args.task == "qa" else None
    loop = Loop(
        task,
        plan,
        Optimizer(run, trained),
        workspace,
        callbacks,
        scored=scored,
        refresher=refresher,
        preludes=[WeightFit(run)] if run.fitted_questions else [],
        calibrating=calibrating,
    )
    with within_memory(run, teacher.weight_bytes if teacher else 0):
        results = loop.train()

    remarks = []
    for split, questions in (run.questions | scored).items():
        own = notes(questions, run.corpus is not None) if split in scored else generated_note(questions)
        remarks += [f"{split.capitalize()}: {note}" for note in own]
    return replace(results, notes=remarks + (calibrating.notes if calibrating else []))


def _task(run: Run, teacher: Teacher | None) -> Task:
    if run.args.task == "qa":
        return QuestionAnswering(run, run.questions["train"], teacher)
    if run.args.task == "dpr":
        return LabelledPassages(run, run.questions["train"])
    assert run.corpus is not None
    if run.args.task == "ict":
        return InverseCloze(run, as_dataset(run.corpus.table))
    return MaskedSpans(run, tagged_sentences(run.corpus, run.args, run.ranks))


def _scored_questions(run: Run) -> dict[str, Dataset]:
    scored = {split: with_judges(rows, run.corpus) for split, rows in run.questions.items() if split != "train"}
    for split, questions in scored.items():
        if run.args.metric.startswith("recall") and not any(questions[JUDGED_BY]):
            raise InputError(f"No {split} question names its source or has an answer in the passages, as recall needs.")
    return scored


def _refresher(run: Run, workspace: Workspace) -> Refresher | None:
    """A retriever alone needs an index only to be scored."""
    is_scored = bool(set(run.questions) - {"train"})
    if run.corpus is None or not (isinstance(run.model, EMDR2ForOpenQA) or is_scored):
        return None
    refresher = Refresher(run.model, run.corpus, run.index_kind, workspace, run.ranks)
    if run.index and run.index.manifest.kind == refresher.kind and not run.ranks.on_main(Checkpoints(workspace).find):
        refresher.adopt(run.index)
    return refresher


def _publish(task: Task, workspace: Workspace, name: str, results: TrainingResults) -> None:
    checkpoints = Checkpoints(workspace)
    folder = checkpoints.write_model(task.model)
    write_report(folder, name, results, task.run, task.teacher)
    checkpoints.publish(folder)


def _take_up(run: Run, folder: Path, finished: dict[str, Any]) -> TrainingResults:
    saved = saved_model(run.model, folder)
    if finished.get("weights") not in (None, weights_digest(saved)):
        raise InputError(f"This run has finished, but other weights are in {folder} now. Choose another folder.")
    run.ranks.log("This run has finished already.")
    take_over(run.model, saved)
    run.model.history.versions |= saved.history.versions
    names = [field.name for field in fields(TrainingResults)]
    return TrainingResults(**{name: finished[name] for name in names if name in finished})


def _push(run: Run, folder: Path, name: str, has_index: bool) -> None:
    with_index = run.args.with_index and has_index
    repository = Repository(name, with_index, private=run.args.hub_private)
    url = upload_model(run.model, repository, folder, with_index)
    run.ranks.log(f"Uploaded to {url}")
    if has_index and not with_index:
        run.ranks.log("The passages and their index were not uploaded; --with-index uploads them.")


# Which run a folder holds, so that only the same one resumes there.


@contextmanager
def _identified(task: Task, workspace: Workspace) -> Iterator[None]:
    """Check or record which run this is. A model that this run has changed still counts as the one it was."""
    model, ranks = task.model, task.ranks
    folder = SavedFolder(workspace.folder.resolve())
    start = _starting_point(model)
    earlier = model.history.runs.get((folder.path, weights_digest(model)))
    if ranks.on_main(lambda: workspace.continues(_identity(task, earlier or start))):
        start = earlier or start
    else:
        # An attempt that failed before its first checkpoint is undone, and tried again with the new settings.
        first = ranks.on_main(lambda: Checkpoints(workspace).find(0)) if earlier else None
        if earlier and first:
            load_weights(model, first)
            start = earlier
        ranks.gather(None)
        ranks.on_main(lambda: workspace.begin(_identity(task, start)))
    before = folder.version()
    try:
        yield
    finally:
        with suppress(RuntimeError):  # a device that has failed must not hide its error
            model.history.runs[folder.path, weights_digest(model)] = start
        after = folder.version()
        if after.records != before.records:
            model.history.versions[folder.path] = after


def _starting_point(model: Trainable) -> dict[str, Any]:
    """What a run changes of its model."""
    settings = settings_of(model.config)
    is_adapted = any(value for name, value in settings.items() if name.endswith("lora_rank"))
    # Runs in model format 1 recorded a digest of adapters that began with noise, which no model matches now.
    name = "starting weights and adapters" if is_adapted else "starting weights"
    return {name: weights_digest(model), "shared_towers": settings["shared_towers"]}


def _identity(task: Task, start: dict[str, Any]) -> dict[str, Any]:
    run = task.run
    return {
        **recorded(run.args, fixed_only=True),
        "holdout": run.args.holdout or 0,
        "only calibrates": run.only_calibrates,
        **{name: value for name, value in settings_of(run.model.config).items() if name not in WITHOUT_EFFECT},
        **start,
        **dict.fromkeys(("eval questions", "test questions")),
        **{f"{split} questions": rows_digest(map(_content, rows)) for split, rows in run.questions.items()},
        "unanswerable questions": value_digest(run.unanswerable.get("train", [])),
        "number of examples": len(task.examples),
        "weights without requires_grad": frozen_by_caller(run),
        "teacher": task.teacher.digest if task.teacher else None,
        "passages": run.corpus.digest if run.corpus else None,
    }


def _content(row: Row) -> list[Any]:
    texts = [passage["text"] for passage in row.get("ctxs") or row.get("passages") or ()]
    return [row["question"], row.get("answers"), row.get("target"), texts]


def _corpus_key(args: EMDR2TrainingArguments, sources: Sources) -> tuple[object, object]:
    """What tells the given passages and index from others."""
    return args.passages or (id(sources["passages"]) if "passages" in sources else None), args.index


def _require_model(model: object, args: EMDR2TrainingArguments) -> None:
    if model is None:
        lacks_a_backbone = bool(args.retriever) != bool(args.reader) if args.reads else not args.retriever
        if lacks_a_backbone and not (args.model or args.preset):
            raise InputError(f"Give either --model, or --retriever{' and --reader' if args.reads else ''}.")
        return
    if not isinstance(model, Trainable):
        raise InputError(f"The model must be an EMDR2ForOpenQA or an EMDR2Retriever, not a {type(model).__name__}.")
    if args.reranker and getattr(retriever_of(model), "reranker", None) is None:
        raise InputError("The given model has no re-ranker. Give reranker=... to from_pretrained or from_backbones.")
    for name, value in args.model_settings.items():
        if getattr(model.config, name, ...) != value:
            raise InputError(f"model_settings has another {name} than the given model. Set it on the model itself.")


def _listed(rows: Source | None) -> Source | None:
    """An iterator could be read only once."""
    return list(rows) if isinstance(rows, Iterator) else rows
