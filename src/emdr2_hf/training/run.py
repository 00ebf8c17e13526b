"""A training run from its settings: read the data, load the model, train, report."""

from pathlib import Path
from typing import Any

from accelerate import Accelerator
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from datasets import Dataset

from emdr2_hf._files import make_folder
from emdr2_hf.components.objectives import objectives
from emdr2_hf.data.passages import load_passages
from emdr2_hf.data.questions import load_questions
from emdr2_hf.errors import InputError, require_known
from emdr2_hf.modeling.devices import pick_device, pick_precision
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.training.arguments import TrainingArguments
from emdr2_hf.training.loop import Trainer
from emdr2_hf.training.plan import hold_out
from emdr2_hf.training.ranks import shared_encoder
from emdr2_hf.training.report import Results, summary, write_report
from emdr2_hf.training.tracking import JsonLinesTracker


def run_training(args: TrainingArguments, settings: dict[str, Any]) -> Results:
    """`settings` override the model's config. Input is checked, and read, before any model loads."""
    folder = Path(str(args.output_dir))
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(
            f"{folder} is not an empty folder. Choose another --output-dir, so that nothing is overwritten."
        )
    accelerator = _accelerator(args, folder)
    questions = _load_questions(args)
    passages = load_passages(args.passages) if args.passages else None
    accelerator.wait_for_everyone()  # all have seen the empty folder
    make_folder(folder)

    model = _load_model(args, settings).to(accelerator.device)
    if args.index:
        model.attach_index(args.index, passages=passages, accept_mismatch=args.accept_index_mismatch)
    elif passages is not None:
        with accelerator.autocast():
            encoder = shared_encoder(accelerator, model.retriever._passage_encoder())
            model._build(passages, encoder, progress=accelerator.is_main_process)
    trainer = Trainer(model, questions, args, accelerator)
    simple = {key: value for key, value in vars(args).items() if isinstance(value, int | float | str)}
    accelerator.init_trackers(
        "emdr2", config=simple | {key: getattr(model.config, key) for key in model.config.settings}
    )
    results = trainer.train()
    if accelerator.is_main_process:
        write_report(folder, results, model, args, accelerator.num_processes)
        print(f"\n{summary(results, args.metric)}\n\nSaved to {folder}")
    accelerator.end_training()
    return results


def _accelerator(args: TrainingArguments, folder: Path) -> Accelerator:
    for tracker in args.log_with or ():
        require_known("tracker", tracker, LOGGER_TYPE_TO_CLASS)
        if tracker not in map(str, get_available_trackers()):
            raise InputError(f"--log-with {tracker} needs that tracker's package, which is not installed.")
    device = pick_device()
    precision = pick_precision(device, args.precision)
    return Accelerator(
        cpu=device.type == "cpu",  # without this, the processes that torchrun starts on a CPU would not connect
        mixed_precision="no" if precision == "fp32" else precision,
        log_with=[JsonLinesTracker(folder / "log.jsonl"), *(args.log_with or ())],
        project_dir=folder / "trackers",
    )


def _load_questions(args: TrainingArguments) -> dict[str, Dataset]:
    sources = {"train": args.train_questions, "eval": args.eval_questions, "test": args.test_questions}
    questions = {name: load_questions(source) for name, source in sources.items() if source}
    if args.holdout:
        count = len(questions["train"])
        questions["train"], questions["eval"] = hold_out(questions["train"], args.holdout, args.seed)
        if not len(questions["train"]):
            raise InputError(f"--holdout {args.holdout} leaves none of the {count} questions to train on.")
    return {name: questions[name] for name in sources if name in questions}


def _load_model(args: TrainingArguments, settings: dict[str, Any]) -> EMDR2ForOpenQA:
    if args.model:
        index = False if args.index or args.passages else None
        # Small updates vanish in 16-bit weights, so training keeps them in fp32 whatever it computes in.
        options: dict[str, Any] = {
            "index": index,
            "accept_index_mismatch": args.accept_index_mismatch,
            "dtype": "float32",
        }
        model: EMDR2ForOpenQA = EMDR2ForOpenQA.from_pretrained(args.model, **options, **settings)
    else:
        model = EMDR2ForOpenQA.from_backbones(args.retriever or [], str(args.reader), **settings)
    objectives.get(model.config.objective)
    if args.trains_retriever and model.config.top_k == 1:
        raise InputError(
            "With --top-k 1 the retriever gets no gradient. Raise it, or --freeze question_tower passage_tower."
        )
    return model
