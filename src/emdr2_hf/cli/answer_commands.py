"""The commands that get answers from documents: demo, index, ask and serve."""

import json
import shutil
import sys
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import emdr2_hf
from emdr2_hf.cli.flags import (
    ANSWERING,
    HARDWARE,
    OTHER_READER,
    Command,
    Flag,
    Group,
    answer_length,
    check_endpoint,
    columns_flag,
    flag_name,
    given_settings,
    load_model,
    loading_options,
    other_reader,
    saved_model_flags,
    setting_flags,
)
from emdr2_hf.core.errors import InputError, LeftOutWarning
from emdr2_hf.core.outputs import Answer
from emdr2_hf.core.settings import DEFAULT_PRESET, PRESETS, SPLITTING, VECTOR_DTYPES
from emdr2_hf.data.tables.cells import column_pairs
from emdr2_hf.readers.wording import answer_text
from emdr2_hf.storage.files import claimed
from emdr2_hf.storage.folders import current

_DEMO_DATA = Path(__file__).parent.parent / "demo"
_UNANSWERABLE = "How many people live on Lorrick?"
_INDEX_KIND = ("dtype", "factory", "search_parameters", "backend")


def _given(flags: Namespace, *names: str) -> dict[str, Any]:
    """The values of those of these flags that are not empty."""
    return {name: getattr(flags, name) for name in names if getattr(flags, name)}


def _demo(flags: Namespace) -> None:
    print("The demo's islands are fictional, and its documents and questions are model-written.")
    print("It shows the steps of a run; with so few test questions, its scores say little about other data.\n")
    backbones = _given(flags, "retriever", "reader")
    if backbones:  # whoever names some may have no others
        backbones |= {"reranker": None, "span_reader": None}
    model = emdr2_hf.EMDR2ForOpenQA.from_preset("small", **backbones)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            model.index_passages(_write_demo_documents(Path(scratch, "islands")))
            _answer_demo_questions(model, "The untrained model answers from a folder of Markdown files:")
            folder = flags.output_dir or Path(scratch, "model")
            args = emdr2_hf.EMDR2TrainingArguments(str(folder), epochs=2, holdout=24, eval_steps=0, dropout=False)
            emdr2_hf.EMDR2Trainer(
                model, args, _DEMO_DATA / "train.jsonl", test_dataset=_DEMO_DATA / "test.jsonl"
            ).train()
            trained = emdr2_hf.EMDR2ForOpenQA.from_pretrained(folder)
            _answer_demo_questions(trained, "\nThe saved model, which did not train on these:")
    finally:
        if flags.output_dir is None:
            print("The folder was temporary, and nothing is kept. To keep the model: emdr2 demo --output-dir FOLDER")


def _write_demo_documents(folder: Path) -> Path:
    """A page for each island, with a section for each of its passages."""
    pages: dict[str, str] = {}
    for row in emdr2_hf.load_passages(_DEMO_DATA / "passages.jsonl"):
        island = row["title"]
        topic = row["id"].rpartition("-")[2].title()
        pages[island] = pages.get(island, f"# {island}\n") + f"\n## {topic}\n\n{row['text']}\n"
    folder.mkdir()
    for island, text in pages.items():
        (folder / f"{island.lower()}.md").write_text(text, encoding="utf-8")
    return folder


def _answer_demo_questions(model: "emdr2_hf.EMDR2ForOpenQA", heading: str) -> None:
    print(f"{heading}\n")
    held_out = list(emdr2_hf.load_questions(_DEMO_DATA / "test.jsonl")["question"])
    questions = [*held_out[::13], _UNANSWERABLE]
    for question, answer in zip(questions, model.answer(questions), strict=True):
        print(answer_text(question, answer))


_DEMO = Command(
    name="demo",
    summary="See it work on fictional documents.",
    details="It answers with citations, then trains, saves, reloads and answers again.",
    examples=["--output-dir demo-qa"],
    flags=[
        Group(
            "the model",
            Flag("--output-dir", "keep the model here (default: a temporary folder)", type=Path, metavar="FOLDER"),
            Flag("--retriever", "an encoder, in place of the preset's", metavar="MODEL"),
            Flag("--reader", "a seq2seq model, in place of the preset's", metavar="MODEL"),
        )
    ],
    run=_demo,
)


def _check_index(flags: Namespace) -> None:
    if flags.update:
        _check_update(flags)
    else:
        _check_build(flags)


def _check_build(flags: Namespace) -> None:
    backbones = _given(flags, "retriever", "reader")
    names_two_models = flags.model and (backbones or flags.preset)
    names_half_a_model = len(backbones) == 1 and not flags.preset
    if names_two_models or names_half_a_model:
        raise InputError("Give either --model, or --preset, or both --retriever and --reader.")
    if flags.span_reader and flags.model:
        raise InputError("A saved model keeps its span reader. Give --span-reader with --preset or --retriever.")
    if flags.output_dir is None or flags.passages is None:
        raise InputError("Give --passages and --output-dir, or --update with the --model to bring up to date.")


def _check_update(flags: Namespace) -> None:
    """The model is --model or else --output-dir, and is saved to --output-dir or else where it was."""
    for name in ("preset", "retriever", "reader", "span_reader", *_INDEX_KIND):
        if getattr(flags, name):
            raise InputError(f"--update keeps the model and its kind of index, so it takes no {flag_name(name)}.")
    source = flags.model or flags.output_dir
    may_be_on_the_hub = flags.model and flags.output_dir
    if not source or not (may_be_on_the_hub or Path(source).is_dir()):
        raise InputError("--update needs the folder of a saved model, as --model or --output-dir.")
    if flags.index_only and Path(source).resolve() == _folder_to_write(flags).resolve():
        raise InputError("With --index-only, --update needs the --model, and the index's own folder as --output-dir.")


def _folder_to_write(flags: Namespace) -> Path:
    return Path(flags.output_dir or flags.model)


def _index(flags: Namespace) -> None:
    folder = _folder_to_write(flags)
    with claimed(folder), warnings.catch_warnings(action="ignore", category=LeftOutWarning):  # the account says it
        _require_no_other_model(flags, folder)
        report = _update_index(flags, folder) if flags.update else _build_index(flags, folder)
    print("\n".join(filter(None, report)))


def _require_no_other_model(flags: Namespace, folder: Path) -> None:
    in_place = Path(flags.model).resolve() == folder.resolve() if flags.model else flags.update
    if in_place or not current(folder, "config.json").exists():
        return
    if flags.update:
        raise InputError(f"{folder} already holds another model. Choose another --output-dir.")
    raise InputError(
        f"{folder} already holds a model. Choose another --output-dir, name it as --model too, or give --update."
    )


def _build_index(flags: Namespace, folder: Path) -> list[str]:
    from emdr2_hf.data.passages import Origin, read_passages
    from emdr2_hf.modeling.saving import require_room_for_index

    origin = Origin.of(flags.passages, column_pairs(flags.passage_columns), flags.exclude or ())
    loaded = read_passages(flags.passages, origin).reported(flags.strict)  # bad input shows before a download
    model = _model_to_index_with(flags).run_on(flags.device, flags.precision)
    options = {name: getattr(flags, name) for name in ("split", *_INDEX_KIND) if getattr(flags, name) is not None}
    if flags.index_only:
        index = model.index_passages(loaded, path=folder, **options)
    else:
        # The folder's model stays whole until one save replaces it, which links the new index's files.
        require_room_for_index(folder)  # what would stop the save shows before the long work
        index = model.index_passages(loaded, path=folder / ".building", **options)
        model.save_pretrained(folder)
        shutil.rmtree(folder / ".building")
    return [str(loaded.account or ""), f"Saved {index} to {folder}"]


def _model_to_index_with(flags: Namespace) -> Any:
    from emdr2_hf.backbones.loading import BACKBONES
    from emdr2_hf.modeling.open_qa import model_from_flags

    settings = given_settings(flags)
    if flags.model:
        return emdr2_hf.EMDR2ForOpenQA.from_pretrained(flags.model, index=False, reranker=flags.reranker, **settings)
    return model_from_flags(flags.preset, _given(flags, *BACKBONES), settings)


def _update_index(flags: Namespace, folder: Path) -> list[str]:
    model = emdr2_hf.EMDR2ForOpenQA.from_pretrained(
        flags.model or folder,
        index=folder if flags.index_only else None,
        reranker=flags.reranker,
        **given_settings(flags),
    )
    changes = model.run_on(flags.device, flags.precision).sync_passages(
        flags.passages,
        split=flags.split,
        columns=column_pairs(flags.passage_columns),
        exclude=flags.exclude,
        strict=flags.strict,
        allow_removal=flags.allow_removal,
    )
    updated = model.index if flags.index_only else model
    updated.save_pretrained(folder)
    return [changes.account, str(changes), f"Saved {model.index} to {folder}"]


_INDEX = Command(
    name="index",
    summary="Index documents, and save a model that answers from them.",
    examples=["--passages handbook/ --output-dir handbook-qa", "--update --model handbook-qa"],
    flags=[
        Group(
            "documents",
            Flag("--passages", "file, folder or Hub data set of passages or documents", metavar="SOURCE"),
            Flag("--exclude", "what to leave out, as in .gitignore", nargs="*", action="extend", metavar="PATTERN"),
            columns_flag("passage"),
            Flag("--split", "auto, the default, cuts documents into sections that fit the encoders", choices=SPLITTING),
            Flag("--strict", "stop if a file cannot be read", action="store_true"),
        ),
        Group(
            "the result",
            Flag("--output-dir", "folder to write; an interrupted build resumes", type=Path, metavar="FOLDER"),
            Flag("--update", "take up the changes in --passages, or in all sources", action="store_true"),
            Flag("--allow-removal", "let --update remove a large share of a source", action="store_true"),
            Flag("--index-only", "write the index alone, without the model", action="store_true"),
        ),
        Group(
            "the model",
            Flag("--preset", f"a ready-made model (default: {DEFAULT_PRESET}, if none is named)", choices=PRESETS),
            Flag("--model", "saved EMDR2 model, in place of --retriever and --reader"),
            Flag("--retriever", "encoder, or a question and a passage encoder", nargs="+", metavar="MODEL"),
            Flag("--reranker", "cross-encoder to add to the model", metavar="MODEL"),
            Flag("--reader", "seq2seq or decoder-only model", metavar="MODEL"),
            Flag(
                "--span-reader", "extractive model to read beside it, or none to leave out a preset's", metavar="MODEL"
            ),
        ),
        Group(
            "large indexes",
            Flag("--dtype", "of the stored vectors (default: float32)", choices=VECTOR_DTYPES),
            Flag("--factory", "hnsw, ivfpq or a faiss factory string, for approximate search"),
            Flag("--search-parameters", "for such an index, as in nprobe=64 or efSearch=256", metavar="TEXT"),
            Flag("--backend", "a plug-in that searches the stored vectors"),
        ),
        HARDWARE,
        *setting_flags(),
    ],
    main_flags=(
        "--passages --exclude --passage-columns --split --strict --output-dir --update --preset --model --retriever "
        "--reader --device --top-k --min-confidence --lexical-language"
    ),
    check=_check_index,
    run=_index,
)


def _ask(flags: Namespace) -> None:
    print_answers = _answer_printer(flags)
    if flags.questions:
        print_answers(flags.questions)
        return
    unanswered = 0
    for question in _typed_questions():
        try:
            print_answers([question])
        except (InputError, ConnectionError) as error:
            print(f"emdr2: error: {error}", file=sys.stderr)
            unanswered += 1
    if unanswered and not sys.stdin.isatty():
        raise InputError(f"{unanswered:,} of the lines could not be answered.")


def _answer_printer(flags: Namespace) -> Callable[[list[str]], None]:
    """Load the models once, and return what prints the answers to some questions."""
    from emdr2_hf.modeling.answering import as_reader

    reader = other_reader(flags.reader, flags)
    model = load_model(flags)
    options: dict[str, Any] = {}
    if flags.num_beams is not None:
        options["num_beams"] = flags.num_beams
    if reader is not None:
        options["reader"] = as_reader(reader, model.reader)
        options["max_answer_length"] = answer_length(flags)

    def print_answers(questions: list[str]) -> None:
        for question, answer in zip(questions, model.answer(questions, **options), strict=True):
            print(_shown_answer(question, answer, flags), flush=True)

    return print_answers


def _shown_answer(question: str, answer: Answer, flags: Namespace) -> str:
    if flags.json:
        return json.dumps({"question": question} | answer.to_dict(), ensure_ascii=False)
    return answer_text(question.strip(), answer, flags.verbose)


def _typed_questions() -> Iterator[str]:
    """The lines of the standard input. The prompt goes to the terminal, and stays out of a redirected output."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        print("Ask a question, or end with Ctrl-D.", file=sys.stderr)
    while True:
        if is_typed:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip()


_ASK = Command(
    name="ask",
    summary="Answer questions, and show the sources.",
    details="Without a question, it takes one after another.",
    usage="model [question ...]",
    examples=['handbook-qa "Who approves refunds?"', "handbook-qa --min-confidence 0 --verbose"],
    flags=[
        saved_model_flags(),
        Group(
            "questions and answers",
            # With nargs="*", argparse would refuse a question that follows a flag.
            Flag("questions", "in quotation marks", nargs="+", required=False, metavar="question"),
            Flag("--verbose", "also print the scores of the answer and its passages", action="store_true"),
            Flag("--json", "print one JSON object per question, with every passage", action="store_true"),
            Flag("--num-beams", "beam search in place of greedy decoding", type=int, metavar="N"),
        ),
        ANSWERING,
        OTHER_READER,
        HARDWARE,
    ],
    main_flags="--verbose --json --top-k --min-confidence --max-answer-length --reader --endpoint --device",
    check=check_endpoint,
    run=_ask,
)


def _serve(flags: Namespace) -> None:
    emdr2_hf.serve_model(
        flags.model,
        flags.host,
        flags.port,
        feedback=flags.feedback,
        watch=flags.watch,
        no_key=flags.no_key,
        allowed_hosts=flags.allowed_hosts,
        reader=other_reader(flags.reader, flags),
        device=flags.device,
        precision=flags.precision,
        **loading_options(flags),
    )


_SERVE = Command(
    name="serve",
    summary="Answer over HTTP and on a web page.",
    details="EMDR2_API_KEY in the environment sets a key.",
    usage="model",
    examples=["handbook-qa", "handbook-qa --feedback feedback.db --watch"],
    flags=[
        saved_model_flags(),
        Group(
            "who can reach it",
            Flag("--host", "one beyond loopback needs a key, or --no-key (default: %(default)s)", default="127.0.0.1"),
            Flag("--port", "default: 7860; 0 takes any free one", type=int),
            Flag("--no-key", "let all who reach the host read the passages", action="store_true"),
            Flag("--allowed-hosts", "further names of a server that has no key", nargs="+", default=(), metavar="NAME"),
        ),
        Group(
            "keeping it current",
            Flag(
                "--feedback", "keep marks and declined questions there, and give its reviewed answers", metavar="FILE"
            ),
            Flag("--watch", "update the model's index whenever its documents change", action="store_true"),
        ),
        ANSWERING,
        OTHER_READER,
        HARDWARE,
    ],
    main_flags=(
        "--host --port --no-key --allowed-hosts --feedback --watch --top-k --min-confidence --reader --endpoint "
        "--device"
    ),
    check=check_endpoint,
    run=_serve,
)

COMMANDS = (_DEMO, _INDEX, _ASK, _SERVE)
