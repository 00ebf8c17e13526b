"""The commands that make a model better: review, learn, questions, check, train and pretrain."""

import json
from argparse import Namespace
from functools import partial
from pathlib import Path

import emdr2_hf
from emdr2_hf.cli.flags import (
    ANSWERING,
    HARDWARE,
    OTHER_READER,
    RUN_EXAMPLES,
    RUN_MAIN_FLAGS,
    Command,
    Flag,
    Group,
    answer_length,
    check_endpoint,
    endpoint_flags,
    load_model,
    loading_options,
    other_reader,
    run_arguments,
    run_flags,
    saved_model_flags,
)
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.settings import DEFAULT_PRESET, PRESETS
from emdr2_hf.storage.files import write_whole


def _review(flags: Namespace) -> None:
    emdr2_hf.review_feedback(
        flags.model,
        flags.feedback,
        port=flags.port,
        questions=flags.questions,
        reader=other_reader(flags.reader, flags),
        device=flags.device,
        precision=flags.precision,
        **loading_options(flags),
    )


_REVIEW = Command(
    name="review",
    summary="Review what was marked or declined.",
    details="It is a web page that only this machine can reach.",
    usage="model --feedback FILE",
    examples=["handbook-qa --feedback feedback.db", "handbook-qa --feedback feedback.db --questions tickets.csv"],
    flags=[
        saved_model_flags(),
        Group(
            "the review",
            Flag("--feedback", "the file of `emdr2 serve`; it is created if need be", required=True, metavar="FILE"),
            Flag("--questions", "add these to the queue: a .txt file with one a line, or a table", metavar="FILE"),
            Flag("--port", "default: 7960; 0 takes any free one", type=int),
        ),
        ANSWERING,
        OTHER_READER,
        HARDWARE,
    ],
    main_flags="--feedback --questions --port --reader --endpoint --device",
    check=check_endpoint,
    run=_review,
)


def _learn(flags: Namespace) -> None:
    if flags.undo:
        emdr2_hf.restore_previous(flags.model)
        print("The previous model is back. Doing this again undoes that.")
    else:
        print(emdr2_hf.learn(flags.model, flags.feedback, device=flags.device, precision=flags.precision))


_LEARN = Command(
    name="learn",
    summary="Learn from the reviewed questions.",
    details="The new model replaces the old one if it is no worse.",
    usage="model (--feedback FILE | --undo)",
    examples=["handbook-qa --feedback feedback.db", "handbook-qa --undo"],
    flags=[
        Group("the model", Flag("model", "folder of a saved model")),
        Group(
            "what to do",
            Flag("--feedback", "learn from the file that `emdr2 review` has written to", metavar="FILE"),
            Flag("--undo", "bring back the model from before", action="store_true"),
            choose_one=True,
        ),
        HARDWARE,
    ],
    run=_learn,
)


def _check_questions(flags: Namespace) -> None:
    if flags.output.exists():
        raise InputError(f"{flags.output} exists. Choose another --output, so that nothing is overwritten.")
    check_endpoint(flags)


def _write_questions(flags: Namespace) -> None:
    from emdr2_hf.evaluation.files import require_writable

    require_writable([flags.output], [])
    generator = other_reader(flags.generator, flags)
    rows = emdr2_hf.generate_questions(
        load_model(flags),
        generator,
        flags.count,
        examples=flags.examples,
        seed=flags.seed,
        cache_dir=flags.cache_dir,
        max_answer_length=answer_length(flags),
    )
    write_whole(flags.output, (json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    print(f"Saved {len(rows):,} model-written questions to {flags.output}")


_QUESTIONS = Command(
    name="questions",
    summary="Let a model write questions and answers for the passages.",
    usage="model --output FILE",
    examples=["handbook-qa --generator google/flan-t5-base --count 200 --output drafts.jsonl"],
    flags=[
        saved_model_flags(),
        Group(
            "the questions",
            Flag(
                "--output",
                "JSON Lines file to write; an interrupted command resumes",
                required=True,
                type=Path,
                metavar="FILE",
            ),
            Flag("--count", "how many to keep (default: %(default)s)", type=int, default=1000, metavar="N"),
            Flag("--examples", "real questions, whose style to follow", metavar="FILE"),
            Flag("--seed", "of the choice of passages (default: %(default)s)", type=int, default=1234, metavar="N"),
            Flag("--cache-dir", "folder for the work so far (default: in Hugging Face's cache)", metavar="FOLDER"),
        ),
        Group(
            "the model that writes them",
            Flag("--generator", "seq2seq or decoder-only model (default: the model's reader)", metavar="MODEL"),
            *endpoint_flags("--generator"),
        ),
        ANSWERING,
        HARDWARE,
    ],
    main_flags="--output --count --examples --generator --endpoint --device",
    check=_check_questions,
    run=_write_questions,
)


def _read_run_arguments(task: str, flags: Namespace) -> None:
    """To make them is to check them. They are kept, since a recipe may come through a pipe."""
    flags.run_arguments = run_arguments(flags, task)


def _report_problems(flags: Namespace) -> None:
    args = flags.run_arguments
    if (args.retriever or args.reader) and not args.preset:  # either may come alone
        default = PRESETS[DEFAULT_PRESET]["model"]
        args.retriever = args.retriever or [default["retriever"]]
        args.reader = args.reader or default["reader"]
    print(emdr2_hf.EMDR2Trainer(args=args).check())


_CHECK = Command(
    name="check",
    summary="Find what would waste a run, and estimate its time and memory.",
    details="It takes the flags of train, and trains nothing.",
    examples=["--passages handbook/ --train-questions questions.csv", "--config recipe.yaml"],
    flags=run_flags("qa"),
    main_flags=(
        "--config --preset --model --retriever --reader --passages --passage-columns --exclude --train-questions "
        "--eval-questions --test-questions --question-columns --batch-size --epochs --device --top-k"
    ),
    check=partial(_read_run_arguments, "qa"),
    run=_report_problems,
)


def _train(flags: Namespace) -> None:
    emdr2_hf.EMDR2Trainer(args=flags.run_arguments).train()


def _training_command(name: str, task: str, summary: str) -> Command:
    return Command(
        name=name,
        summary=summary,
        examples=RUN_EXAMPLES[task],
        flags=run_flags(task),
        main_flags=RUN_MAIN_FLAGS[task],
        check=partial(_read_run_arguments, task),
        run=_train,
    )


_TRAIN = _training_command("train", "qa", "Train the retriever and the reader on questions and answers.")
_PRETRAIN = Command(
    name="pretrain",
    summary="Prepare a model for training.",
    details="The tasks are inverse cloze, masked salient spans, and DPR's labelled passages.",
    subcommands=[
        _training_command("ict", "ict", "Train a retriever to find the passage that a sentence came from."),
        _training_command(
            "mss", "mss", "Train a retriever and a reader to fill in a sentence's names, dates and numbers."
        ),
        _training_command("dpr", "dpr", "Train a retriever on DPR's training JSON."),
    ],
)

COMMANDS = (_REVIEW, _LEARN, _QUESTIONS, _CHECK, _TRAIN, _PRETRAIN)
