"""A run from its inputs: claim the folder, train or resume, report."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from typing import Any

import xxhash
from datasets import Dataset

from emdr2_hf._files import current
from emdr2_hf._journal import digest
from emdr2_hf.configuration import keywords_in_use, settings_of
from emdr2_hf.data.tables import as_dataset
from emdr2_hf.errors import InputError
from emdr2_hf.evaluation.relevance import JUDGED_BY, generated_note, notes, with_judges
from emdr2_hf.hub.layout import INDEX_FOLDER, MODEL_MANIFEST
from emdr2_hf.hub.upload import Repository
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.store import IndexStore
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.persistence.fingerprint import weights_digest
from emdr2_hf.persistence.loading import adopt_card
from emdr2_hf.persistence.records import records
from emdr2_hf.persistence.saving import upload_model
from emdr2_hf.retrieval.weights import add_factors
from emdr2_hf.training.announce import announce
from emdr2_hf.training.calibrating import Calibrating
from emdr2_hf.training.callbacks import Callbacks
from emdr2_hf.training.checkpoints import Checkpoints, load_weights, saved_model, take_over
from emdr2_hf.training.frozen import remembering_frozen_parts
from emdr2_hf.training.inputs import Inputs
from emdr2_hf.training.loop import Loop
from emdr2_hf.training.memory import within_memory
from emdr2_hf.training.optimizer import Groups, frozen_by_caller, only_trained_weights
from emdr2_hf.training.plan import Plan
from emdr2_hf.training.ranks import Ranks, asked_precision
from emdr2_hf.training.refresh import Refresher, hand_over
from emdr2_hf.training.report import write_report
from emdr2_hf.training.results import TrainingResults, setbacks, summary
from emdr2_hf.training.tasks.base import Task, retriever_in
from emdr2_hf.training.tasks.contrastive import InverseCloze, LabelledPassages
from emdr2_hf.training.tasks.masked_spans import MaskedSpans
from emdr2_hf.training.tasks.reading import QuestionAnswering
from emdr2_hf.training.tasks.tagging import tagged_sentences
from emdr2_hf.training.teaching import Teacher
from emdr2_hf.training.weight_fit import WeightFit
from emdr2_hf.training.workspace import Workspace

_SAME_MATHEMATICS = ("low_memory", "fast_path", "precision", "reader_by_name")


class Run:
    """Made by all the processes, in a workspace that they have claimed."""

    def __init__(
        self, inputs: Inputs, workspace: Workspace, ranks: Ranks, callbacks: Callbacks, teacher: Teacher | None
    ) -> None:
        self._inputs, self._args, self._model = inputs, inputs.args, inputs.model
        self._workspace, self._ranks, self._callbacks = workspace, ranks, callbacks
        kinds = keywords_in_use(retriever_in(inputs.model).config)
        self._corpus = workspace.share_corpus(ranks, inputs.corpus, kinds) if inputs.has_corpus else None
        self._task, self._teacher = _task(inputs, self._corpus, ranks, teacher), teacher

    def complete(self) -> TrainingResults:
        """Start the run, resume it, or take up its results if it has finished. The model ends as the one saved."""
        args, model, ranks, folder = self._args, self._model, self._ranks, self._workspace.folder
        add_factors(retriever_in(model), model.device)  # for terms that were turned on after loading
        # Small updates vanish in 16-bit weights.
        ranks.share_weights(model.float().run_on(ranks.accelerator.device, asked_precision(args)).eval())
        with self._identified(), only_trained_weights(model, args) as trained:
            name = args.hub_model_id or folder.resolve().name
            if args.push_to_hub:  # what would stop the upload shows now, not after the training
                name = ranks.on_main(lambda: Repository.writable(name, args.with_index, args.hub_private).name)
            if finished := ranks.on_main(self._workspace.results):
                results = self._take_up(finished)
            else:
                results = self._train(trained, name)
        if has_index := current(folder, MODEL_MANIFEST).exists():
            hand_over(model, IndexStore.open(current(folder, INDEX_FOLDER)))
        adopt_card(model, current(folder))
        model.name_or_path = str(folder)
        ranks.log(f"\n{summary(results, args.metric)}\n\nSaved to {folder}")
        for setback in setbacks(results, args.metric):
            ranks.warn(setback)
        if args.push_to_hub:
            ranks.on_main(lambda: self._push(name, has_index))
        if not finished:
            self._callbacks.send("on_train_end")
        ranks.gather(None)  # nobody reads the folder any more
        return results

    def _train(self, trained: Groups, name: str) -> TrainingResults:
        args, model, ranks, inputs, corpus = self._args, self._model, self._ranks, self._inputs, self._corpus
        scored = {key: with_judges(rows, corpus) for key, rows in inputs.questions.items() if key != "train"}
        for key in scored if args.metric.startswith("recall") else ():
            if not any(scored[key][JUDGED_BY]):
                raise InputError(
                    f"No {key} question names its source or has an answer in the passages, as recall needs."
                )
        checkpoints, refresher = Checkpoints(self._workspace), None
        if corpus is not None and (isinstance(model, EMDR2ForOpenQA) or scored):
            refresher = Refresher(model, corpus, inputs.index_kind, self._workspace, ranks)
            if inputs.index and inputs.index.manifest.kind == refresher.kind and not ranks.on_main(checkpoints.find):
                refresher.adopt(inputs.index)
        plan = Plan.make(args, len(self._task.examples), len(corpus or ()), model.config.top_k if args.reads else 0)
        preludes = [WeightFit(self._task)] if args.fitted_questions else []
        ranks.on_main(lambda: announce(inputs, corpus, self._task, plan))
        if self._teacher:
            ranks.log(self._teacher.cost((plan.steps - plan.preludes) * args.batch_size, corpus))
        settings = (settings_of(model.config) | args.values()).items()
        ranks.accelerator.init_trackers("emdr2", {k: v for k, v in settings if isinstance(v, int | float | str)})
        remarks = [
            f"{key.capitalize()}: {note}"
            for key, rows in (inputs.questions | scored).items()
            for note in (notes(rows, corpus is not None) if key in scored else generated_note(rows))
        ]
        calibrating = Calibrating(inputs, corpus, refresher, ranks) if args.task == "qa" else None
        loop = Loop(
            self._task, trained, plan, scored, refresher, self._workspace, self._callbacks, preludes, calibrating
        )
        repeats = plan.steps - plan.preludes > math.ceil(len(self._task.examples) / args.batch_size)
        with (
            within_memory(inputs, corpus, ranks, self._teacher.weight_bytes if self._teacher else 0),
            remembering_frozen_parts(model, args, repeats, ranks.count),
        ):
            results = loop.train()
        results = replace(results, notes=remarks + (calibrating.notes if calibrating else []))

        def publish() -> None:
            folder = checkpoints.write_model(model)
            write_report(folder, name, results, model, args, ranks.count, self._teacher)
            checkpoints.publish(folder)

        ranks.on_main(publish)
        return results

    @contextmanager
    def _identified(self) -> Iterator[None]:
        """Check or record which run this is. A model that this run has changed still counts as the one it was."""
        model, ranks, workspace = self._model, self._ranks, self._workspace
        folder, start = workspace.folder.resolve(), self._start()
        earlier = model.history.runs.get((folder, weights_digest(model)))
        if ranks.on_main(lambda: workspace.continues(self._identity(earlier or start))):
            start = earlier or start
        else:
            # An attempt that failed before its first checkpoint is undone, and tried again with the new settings.
            if earlier and (first := ranks.on_main(lambda: Checkpoints(workspace).find(0))):
                load_weights(model, first)
                start = earlier
            ranks.gather(None)
            ranks.on_main(lambda: workspace.begin(self._identity(start)))
        seen = records(folder)
        try:
            yield
        finally:
            with suppress(RuntimeError):  # a device that has failed must not hide its error
                model.history.runs[folder, weights_digest(model)] = start
            if records(folder) != seen:
                model.history.records[folder] = records(folder)

    def _start(self) -> dict[str, Any]:
        """What a run changes of its model."""
        settings = settings_of(self._model.config)
        adapted = any(value for name, value in settings.items() if name.endswith("lora_rank"))
        # Runs in model format 1 recorded a digest of adapters that began with noise, which no model matches now.
        name = "starting weights" + " and adapters" * adapted
        return {name: weights_digest(self._model), "shared_towers": settings["shared_towers"]}

    def _identity(self, start: dict[str, Any]) -> dict[str, Any]:
        return {
            **self._args.values(fixed_only=True),
            "holdout": self._args.holdout or 0,
            "only calibrates": self._args.only_calibrates,
            **{name: value for name, value in settings_of(self._model.config).items() if name not in _SAME_MATHEMATICS},
            **start,
            **dict.fromkeys(("eval questions", "test questions")),
            **{f"{name} questions": _digest(rows) for name, rows in self._inputs.questions.items()},
            "unanswerable questions": digest(self._inputs.unanswerable.get("train", [])),
            "number of examples": len(self._task.examples),
            "weights without requires_grad": frozen_by_caller(self._model, self._args),
            "teacher": self._teacher and self._teacher.digest,
            "passages": self._corpus.digest if self._corpus else None,
        }

    def _take_up(self, finished: dict[str, Any]) -> TrainingResults:
        folder = self._workspace.folder
        saved = saved_model(self._model, folder)
        if finished.get("weights") not in (None, weights_digest(saved)):
            raise InputError(f"This run has finished, but other weights are in {folder} now. Choose another folder.")
        self._ranks.log("This run has finished already.")
        take_over(self._model, saved)
        self._model.history.records |= saved.history.records
        return TrainingResults(**{f.name: finished[f.name] for f in fields(TrainingResults) if f.name in finished})

    def _push(self, name: str, has_index: bool) -> None:
        with_index = self._args.with_index
        repository = Repository(name, with_index and has_index, private=self._args.hub_private)
        url = upload_model(self._model, repository, self._workspace.folder, with_index and has_index)
        self._ranks.log(f"Uploaded to {url}")
        if has_index and not with_index:
            self._ranks.log("The passages and their index were not uploaded; --with-index uploads them.")


def _task(inputs: Inputs, corpus: Corpus | None, ranks: Ranks, teacher: Teacher | None) -> Task:
    args = inputs.args
    if args.task == "qa":
        unanswerable = [row["question"] for row in inputs.unanswerable["train"]]
        parts = inputs.model, inputs.questions["train"], args, ranks
        return QuestionAnswering(*parts, teacher=teacher, unanswerable=unanswerable)
    if args.task == "dpr":
        return LabelledPassages(inputs.model, inputs.questions["train"], args, ranks)
    assert corpus is not None
    if args.task == "ict":
        return InverseCloze(inputs.model, as_dataset(corpus.table), args, ranks)
    return MaskedSpans(inputs.model, tagged_sentences(corpus, args, ranks), args, ranks)


def _digest(rows: Dataset) -> str:
    hashed = xxhash.xxh3_128()
    for row in rows:
        texts = [passage["text"] for passage in row.get("ctxs") or row.get("passages") or ()]
        hashed.update(json.dumps([row["question"], row.get("answers"), row.get("target"), texts]).encode())
    return hashed.hexdigest()
