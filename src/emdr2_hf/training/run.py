"""A run from its settings: read the inputs, train, report."""

import json
from pathlib import Path
from typing import Any

import xxhash
from datasets import Dataset

from emdr2_hf.data.tables import as_dataset
from emdr2_hf.hub.layout import MODEL_MANIFEST
from emdr2_hf.hub.upload import Repository
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.modeling.devices import pick_device
from emdr2_hf.modeling.fingerprint import weights_digest
from emdr2_hf.training.announce import announce
from emdr2_hf.training.arguments import TrainingArguments
from emdr2_hf.training.checkpoints import Checkpoints
from emdr2_hf.training.guards import explaining_memory_errors
from emdr2_hf.training.inputs import Inputs, load_inputs
from emdr2_hf.training.loop import Trainer
from emdr2_hf.training.plan import Plan
from emdr2_hf.training.ranks import Ranks, asked_precision, start_accelerator
from emdr2_hf.training.refresh import Refresher
from emdr2_hf.training.report import Results, setbacks, summary, write_report
from emdr2_hf.training.tasks.base import Task
from emdr2_hf.training.tasks.contrastive import InverseCloze, LabelledPassages
from emdr2_hf.training.tasks.masked_spans import MaskedSpans
from emdr2_hf.training.tasks.reading import QuestionAnswering
from emdr2_hf.training.tasks.tagging import tagged_sentences
from emdr2_hf.training.tracking import JsonLinesTracker
from emdr2_hf.training.workspace import Workspace

_SAME_MATHEMATICS = ("low_memory", "fast_path", "precision")


def run_training(args: TrainingArguments, settings: dict[str, Any]) -> Results:
    """Start the run, resume it, or show its results if it has finished. `settings` override the model's config."""
    args.require_data_and_folder()
    workspace = Workspace(Path(str(args.output_dir)))
    for device in args.refresh_devices or ():
        pick_device(device)
    ranks = Ranks(start_accelerator(args, [JsonLinesTracker(workspace.log)], workspace.folder / "trackers"))
    with ranks.failing_together(), workspace.claimed(ranks), explaining_memory_errors():
        inputs = load_inputs(args, settings, ranks)
        corpus = workspace.share_corpus(ranks, inputs.corpus) if inputs.has_corpus else None
        task = _task(inputs, corpus, ranks)
        ranks.on_main(lambda: workspace.identify(_identity(inputs, corpus, task)))
        name = args.hub_model_id or workspace.folder.resolve().name
        if args.push_to_hub:  # what would stop the upload shows now, not after the training
            name = ranks.on_main(lambda: Repository.writable(name, args.hub_private or None).name)
        if finished := ranks.on_main(workspace.results):
            ranks.print("This run has finished already.")
            results = Results.from_dict(finished)
        else:
            results = _train(inputs, corpus, task, workspace, name)
        ranks.print(f"\n{summary(results, args.metric)}\n\nSaved to {workspace.folder}")
        for setback in setbacks(results, args.metric):
            ranks.warn(setback)
        if args.push_to_hub:
            ranks.on_main(lambda: _push(type(inputs.model), workspace.folder, name, args))
    for tracker in ranks.accelerator.trackers:
        tracker.finish()
    return results


def _train(inputs: Inputs, corpus: Corpus | None, task: Task, workspace: Workspace, name: str) -> Results:
    args, ranks, model = inputs.args, task.ranks, inputs.model
    model._run_on(ranks.accelerator.device, asked_precision(args))
    scored = {key: rows for key, rows in inputs.questions.items() if key != "train"}
    refresher = None
    if corpus is not None and (args.reads or scored):
        refresher = Refresher(corpus, inputs.index_kind, workspace, ranks)
        usable = inputs.index and inputs.index._manifest.kind == refresher.kind
        if inputs.index and usable and not ranks.on_main(Checkpoints(workspace).find):
            refresher.adopt(inputs.index)
    plan = Plan.make(args, len(task.examples), len(corpus or ()), model.config.top_k if args.reads else 0)
    trainer = Trainer(task, plan, scored, refresher, workspace)
    ranks.on_main(lambda: announce(inputs, corpus, task, plan))
    logged = {
        key: value for key, value in (_settings(model) | vars(args)).items() if isinstance(value, int | float | str)
    }
    ranks.accelerator.init_trackers("emdr2", config=logged)
    results = trainer.train()

    def publish() -> None:
        checkpoints = Checkpoints(workspace)
        folder = checkpoints.write_model(model)
        write_report(folder, name, results, model, args, ranks.count)
        checkpoints.publish(folder)

    ranks.on_main(publish)
    return results


def _task(inputs: Inputs, corpus: Corpus | None, ranks: Ranks) -> Task:
    args = inputs.args
    if args.task in ("qa", "dpr"):
        return (QuestionAnswering if args.reads else LabelledPassages)(
            inputs.model, inputs.questions["train"], args, ranks
        )
    assert corpus is not None
    if args.task == "ict":
        return InverseCloze(inputs.model, as_dataset(corpus.table), args, ranks)
    return MaskedSpans(inputs.model, tagged_sentences(corpus, args, ranks), args, ranks)


def _settings(model: Any) -> dict[str, Any]:
    return {name: getattr(model.config, name) for name in model.config.settings}


def _identity(inputs: Inputs, corpus: Corpus | None, task: Task) -> dict[str, Any]:
    settings = {name: value for name, value in _settings(inputs.model).items() if name not in _SAME_MATHEMATICS}
    adapted = any(value for name, value in settings.items() if name.endswith("lora_rank"))
    content = {f"{name} questions": _digest(rows) for name, rows in inputs.questions.items()}
    return {
        **inputs.args.binding(),
        **settings,
        **dict.fromkeys(("eval questions", "test questions")),
        **content,
        "number of examples": len(task.examples),
        "passages": corpus.digest if corpus else None,
        # Runs in model format 1 recorded a digest of adapters that began with noise, which no model matches now.
        "starting weights" + " and adapters" * adapted: weights_digest(inputs.model),
    }


def _digest(rows: Dataset) -> str:
    digest = xxhash.xxh3_128()
    for row in rows:
        texts = [passage["text"] for passage in row.get("ctxs") or row.get("passages") or ()]
        digest.update(json.dumps([row["question"], row.get("answers"), row.get("target"), texts]).encode())
    return digest.hexdigest()


def _push(kind: Any, folder: Path, name: str, args: TrainingArguments) -> None:
    model = kind.from_pretrained(folder, **({"index": False} if args.reads else {}))
    has_index = (folder / MODEL_MANIFEST).exists()
    repository = Repository(name, private=args.hub_private or None)
    print(f"Uploaded to {model._upload(repository, folder, with_index=args.with_index and has_index)}")
    if has_index and not args.with_index:
        print("The passages and their index were not uploaded; --with-index uploads them.")
