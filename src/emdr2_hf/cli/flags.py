"""How a command declares its flags, shows them in its help, and reads them from the command line or a recipe.

The flags for settings are made from the fields of the dataclasses that they set. transformers' HfArgumentParser would
take seconds to import for --help, and would not keep an empty `--freeze`.
"""

import argparse
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import Field, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import yaml

import emdr2_hf
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.settings import PRECISIONS, OpenQASettings, ReaderSettings, RetrieverSettings, setting_fields
from emdr2_hf.core.validation import require_known, shape_of
from emdr2_hf.training.arguments import READING, TASK_DEFAULTS, TASKS, EMDR2TrainingArguments, options

_HELP_WIDTH = 78


class Flag:
    """The arguments of argparse's `add_argument`. A `name` without hyphens is a positional argument."""

    def __init__(self, name: str, help: str, required: bool | None = None, **keywords: Any) -> None:
        self.name = name
        self.help = help
        self.required = required
        self.keywords = keywords


class Group:
    """Flags under one title of the help. With `choose_one`, exactly one of them must be given."""

    def __init__(self, title: str, *flags: Flag, choose_one: bool = False) -> None:
        self.title = title
        self.flags = flags
        self.choose_one = choose_one


def _do_nothing(flags: argparse.Namespace) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Command:
    """One command of `emdr2`.

    Attributes:
        name: the word that chooses it.
        summary: its line in the list of commands, which also opens its help.
        details: what its help says next.
        usage: the arguments that it cannot do without.
        examples: command lines, from after its name.
        flags: all that it takes. `--help-all` shows them.
        main_flags: the names of those that `--help` shows, with spaces between. By default it shows all.
        check: refuses bad flags. It runs first and imports nothing large, so that a mistake shows at once.
        run: does the work.
        subcommands: commands to choose from, in place of flags and work of its own.
    """

    name: str
    summary: str
    details: str = ""
    usage: str = ""
    examples: Sequence[str] = ()
    flags: Sequence[Group] = ()
    main_flags: str | None = None
    check: Callable[[argparse.Namespace], None] = _do_nothing
    run: Callable[[argparse.Namespace], None] = _do_nothing
    subcommands: Sequence["Command"] = ()


def add_commands(parser: argparse.ArgumentParser, commands: Iterable[Command]) -> None:
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in commands:
        own = _parser_of(command, partial(choices.add_parser, command.name, help=command.summary))
        own.set_defaults(command=command)


def _parser_of(
    command: Command, new_parser: Callable[..., argparse.ArgumentParser], show_all: bool = False
) -> argparse.ArgumentParser:
    """It takes every flag. Its help has only the main ones, unless `show_all`."""
    hidden = set() if show_all else _further_flags(command)
    usage = " ".join(["%(prog)s", *command.usage.split(), "[flags]"])
    parser = new_parser(
        usage=None if command.subcommands else usage,
        description=textwrap.fill(f"{command.summary} {command.details}", _HELP_WIDTH),
        epilog=_end_of_help(command, hidden),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,  # an abbreviation that works today would break when a flag is added
    )
    if command.subcommands:
        add_commands(parser, command.subcommands)
    for group in command.flags:
        _add_group(parser, group, hidden)
    helps = parser.add_argument_group("help")
    helps.add_argument("-h", "--help", action="help", help="show the main flags")
    helps.add_argument(
        "--help-all", action=_HelpAll, const=command, nargs=0, default=argparse.SUPPRESS, help="show every flag"
    )
    return parser


def _further_flags(command: Command) -> set[str]:
    """The names of those that only `--help-all` shows."""
    if command.main_flags is None:
        return set()
    names = {flag.name for group in command.flags for flag in group.flags if flag.name.startswith("--")}
    return names - set(command.main_flags.split())


def _add_group(parser: argparse.ArgumentParser, group: Group, hidden: set[str]) -> None:
    section: Any = parser.add_argument_group(group.title)
    if group.choose_one:
        section = section.add_mutually_exclusive_group(required=True)
    for flag in group.flags:
        text = argparse.SUPPRESS if flag.name in hidden else flag.help
        action = section.add_argument(flag.name, help=text, **flag.keywords)
        if flag.required is not None:
            action.required = flag.required  # as a keyword, argparse refuses it for a positional argument


def _end_of_help(command: Command, hidden: set[str]) -> str:
    examples = command.examples or [f"{inner.name} {inner.examples[0]}" for inner in command.subcommands[:2]]
    lines = ["examples:" if len(examples) > 1 else "example:"]
    lines += [f"  %(prog)s {example}".rstrip() for example in examples]
    if hidden:
        lines += ["", f"--help-all has the rest: {len(hidden)} more flags."]
    if command.subcommands:
        lines += ["", "`%(prog)s COMMAND --help` has a command's flags."]
    return "\n".join(lines)


class _HelpAll(argparse.Action):
    """Its `const` is the command."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        _parser_of(self.const, partial(argparse.ArgumentParser, prog=parser.prog), show_all=True).print_help()
        parser.exit()


# A dataclass's field as a flag, and as a key of a recipe.


_METAVARS = {str: "TEXT", int: "N", float: "X"}
_WANTED = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


def _flag_of(field: Field[Any], text: str) -> Flag:
    """If it is not given, it is absent from the parsed flags."""
    container, kind = shape_of(field.type)
    keywords: dict[str, Any]
    if container is dict:
        keywords = {"action": _StoreNamedNumbers, "nargs": "*", "metavar": "NAME=X"}
    elif kind is bool:
        keywords = {"action": argparse.BooleanOptionalAction}
    else:
        keywords = {"type": kind, "nargs": "*" if container else None, "metavar": _METAVARS[kind]}
    return Flag(flag_name(field.name), text, default=argparse.SUPPRESS, **keywords)


def flag_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _named_numbers(texts: Iterable[str]) -> dict[str, float]:
    pairs = [text.rpartition("=") for text in texts]
    return {name: float(number) for name, _, number in pairs}


class _StoreNamedNumbers(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        try:
            setattr(namespace, self.dest, _named_numbers(values))
        except ValueError:
            raise argparse.ArgumentError(self, "give names with numbers, as in bm25=0.5") from None


def _values_of(wanted: Iterable[Field[Any]], values: dict[str, Any]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in wanted if field.name in values}


def _read_recipe(path: Path, allowed: Iterable[Field[Any]]) -> dict[str, Any]:
    """A YAML mapping, with each value converted to its field's type. An empty value leaves the default."""
    known = {field.name: field for field in allowed}
    try:
        # Every scalar stays a string until its type is known: YAML would read 5e-5 as text and 007 as a number.
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold lines of the form 'setting: value'.")
    values = {}
    for key, value in content.items():
        name = key.replace("-", "_")
        try:
            require_known("setting", name, known)
            is_empty = value in ("null", "~") or (value == "" and known[name].type is not str)
            if not is_empty:
                values[name] = _recipe_value(known[name], value)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    return values


def _recipe_value(field: Field[Any], value: Any) -> Any:
    container, kind = shape_of(field.type)
    if container is dict and isinstance(value, dict):
        value = [f"{name}={number}" for name, number in value.items()]
    texts = value if container and isinstance(value, list) else [value]
    try:
        if not all(isinstance(text, str) for text in texts):
            raise ValueError
        if container is dict:
            return _named_numbers(texts)
        items = [yaml.SafeLoader.bool_values[text.lower()] if kind is bool else kind(text) for text in texts]
    except (ValueError, KeyError):
        wanted = "names with numbers" if container is dict else _WANTED[kind]
        raise InputError(f"{field.name} must be {wanted}, not {value!r}.") from None
    return items if container else items[0]


# A model's settings.


_SETTING_TITLES = {
    OpenQASettings: "settings of the model",
    RetrieverSettings: "settings of its retriever",
    ReaderSettings: "settings of its reader",
}
# Those that may differ each time that a saved model answers.
_ANSWER_SETTINGS = {
    "top_k": "how many passages to read",
    "min_confidence": "decline below this confidence; 0 never declines",
    "min_relevance": "decline below this relevance of the best passage",
    "min_score": "decline below this log-probability of the answer",
    "max_answer_length": "the most tokens in an answer",
    "rerank_top_k": "how many passages the re-ranker scores",
    "rerank_margin": "re-rank only the first three hits, and those within this of the best score",
    "passage_mass": "read only the best passages that hold this share of the probability",
    "stop_early": "read no more passages than the outcome needs",
    "prior_weight": "how much the retriever's probabilities steer the reader",
    "decoding": "the decoding rule, such as fused",
}
_SETTING_HELP = _ANSWER_SETTINGS | {
    "pool_size": "how many passages a training step ranks, if that is more than it reads",
    "pool_picks": "how many further passages with the answer it may judge",
    "objective": "the retriever's loss, such as emdr2",
    "reader_language": "the language that the span reader knows, as in en",
    "neighbor_padding": "extend each passage with its neighbours, as the paper does",
    "neighbors_in_likelihoods": "keep the neighbours when a passage is judged alone",
    "shared_towers": "use one encoder for questions and passages",
    "pooling": "how a text's tokens become one vector, such as cls or mean",
    "normalize": "scale the vectors to length 1",
    "lowercase": "give the encoder its text in lower case",
    "question_prefix": "text to put before each question",
    "passage_prefix": "text to put before each passage",
    "passage_format": "how title and text are joined: pair, or a template with {title} and {text}",
    "retriever_max_length": "the most tokens that the encoder reads",
    "retriever_temperature": "the divisor of dense scores",
    "lexical": "bm25, to rank by keywords too",
    "lexical_language": "the language of the keywords, as in german; or none",
    "lexical_tokens": "how BM25 finds words: unicode or simple",
    "distinct_passages": "count identical passages once",
    "search_file_names": "also match the names of files and folders",
    "uniform_questions": "ignore a question's letter case and final question mark",
    "scorers": "further terms of the ranking, such as sentence_bm25",
    "initial_weights": "the terms' starting weights, as in bm25=0.3",
    "reranker_max_length": "the most tokens that the re-ranker reads",
    "retriever_lora_rank": "above 0, train only LoRA adapters of the towers",
    "reranker_lora_rank": "above 0, train only LoRA adapters of the re-ranker",
    "low_memory": "recompute activations in the backward pass",
    "reader_template": "a seq2seq reader's input, with {question}, {title} and {text}",
    "closed_book_template": "its input without a passage",
    "reader_prompt": "a decoder-only reader's prompt, with {passages} and {question}",
    "reader_max_length": "the most tokens for each passage, or for a whole prompt",
    "answer_end_token": "a token that ends the labels, in place of the tokenizer's own",
    "neighbor_rule": "fill, or original to add neighbours exactly as the authors' code does",
    "reader_lora_rank": "above 0, train only LoRA adapters of both readers",
    "reader_by_name": "freeze the reader, and save its Hub name in place of its weights",
    "fast_path": "use the faster attention for T5",
}


def _setting_fields(*kinds: type) -> list[Field[Any]]:
    """The settings of these classes, or all, but `precision`: that flag says how one command computes."""
    return [field for name, field in setting_fields(*kinds).items() if name != "precision"]


def setting_flags(*kinds: type) -> list[Group]:
    """A group for each of these classes of settings, or for all. One that two classes have is in the first."""
    groups = []
    seen: set[str] = set()
    for kind in kinds or _SETTING_TITLES:
        own = [field for field in _setting_fields(kind) if field.name not in seen]
        seen.update(field.name for field in own)
        flags = [_flag_of(field, _SETTING_HELP[field.name]) for field in own]
        groups.append(Group(f"{_SETTING_TITLES[kind]} (see docs/reference.md)", *flags))
    return groups


def given_settings(flags: argparse.Namespace) -> dict[str, Any]:
    return _values_of(_setting_fields(), vars(flags))


# Opening a saved model, and a reader in place of its own.


HARDWARE = Group(
    "hardware",
    Flag("--device", "auto, cpu, cuda, cuda:1 or mps (default: auto)", default="auto"),
    Flag(
        "--precision",
        "default: the model's own, else auto, which is bf16 where the hardware has it",
        choices=PRECISIONS,
    ),
)
ANSWERING = Group(
    "answering (default: as the model was saved)",
    *(_flag_of(setting_fields()[name], text) for name, text in _ANSWER_SETTINGS.items()),
)


def saved_model_flags(optional: bool = False) -> Group:
    return Group(
        "the model",
        Flag("model", "folder or Hub repository of a saved model", nargs="?" if optional else None),
        Flag("--index", "use this index in place of the model's own", metavar="FOLDER"),
        Flag("--accept-index-mismatch", "use an index that another encoder made", action="store_true"),
    )


def endpoint_flags(model_flag: str) -> list[Flag]:
    return [
        Flag("--endpoint", f"OpenAI-compatible server that has the {model_flag}", metavar="URL"),
        Flag("--request", "further fields of each request to it; null leaves one out", metavar="JSON"),
        Flag("--max-requests", "how many may be under way at once (default: 8)", type=int, metavar="N"),
    ]


OTHER_READER = Group(
    "another reader",
    Flag(
        "--reader", "seq2seq, decoder-only or extractive model that reads in place of the model's own", metavar="MODEL"
    ),
    *endpoint_flags("--reader"),
)


def columns_flag(kind: str) -> Flag:
    example = {"passage": "text=body id=key", "question": "answers=gold"}[kind]
    return Flag(f"--{kind}-columns", f"names of their columns, as in {example}", nargs="+", metavar="NAME")


def loading_options(flags: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `from_pretrained`."""
    return {"index": flags.index or None, "accept_index_mismatch": flags.accept_index_mismatch} | given_settings(flags)


def load_model(flags: argparse.Namespace) -> "emdr2_hf.EMDR2ForOpenQA":
    model: emdr2_hf.EMDR2ForOpenQA = emdr2_hf.EMDR2ForOpenQA.from_pretrained(flags.model, **loading_options(flags))
    return model.run_on(flags.device, flags.precision)


def check_endpoint(flags: argparse.Namespace) -> None:
    if not flags.endpoint and (flags.request is not None or flags.max_requests is not None):
        raise InputError("--request and --max-requests need --endpoint.")


def other_reader(name: str | None, flags: argparse.Namespace) -> Any:
    """The reader or generator of that name, on the server that the flags give, if any."""
    from emdr2_hf.modeling.answering import named_reader

    return named_reader(name, flags.endpoint, flags.request, flags.max_requests)


def answer_length(flags: argparse.Namespace) -> int | None:
    return getattr(flags, "max_answer_length", None)


# A training run: its task's defaults, then a recipe, then the flags.


RUN_EXAMPLES = {
    "qa": [
        "--model handbook-qa --train-questions questions.csv --output-dir trained",
        "--config recipe.yaml --epochs 3",
    ],
    "ict": ["--retriever distilbert/distilbert-base-uncased --passages handbook/ --output-dir ict"],
    "mss": ["--retriever ict --reader google/flan-t5-small --passages handbook/ --output-dir mss"],
    "dpr": ["--retriever distilbert/distilbert-base-uncased --train-questions nq-train.json --output-dir dpr"],
}
_OF_EVERY_RUN = (
    "--config --output-dir --retriever --passages --eval-questions --batch-size --epochs --max-steps --learning-rate "
    "--device"
)
RUN_MAIN_FLAGS = {
    "qa": f"{_OF_EVERY_RUN} --preset --model --reader --train-questions --holdout --test-questions --freeze --top-k",
    "ict": f"{_OF_EVERY_RUN} --language --keep-sentence",
    "mss": f"{_OF_EVERY_RUN} --model --reader --language --tagger --tagger-model --top-k",
    "dpr": f"{_OF_EVERY_RUN} --train-questions --hard-negatives",
}
# Each title holds from that field of EMDR2TrainingArguments until the next title.
_RUN_TITLES = {
    "output_dir": "the run",
    "preset": "the model to start from",
    "passages": "passages",
    "train_questions": "questions",
    "generate_questions": "teaching by another model",
    "batch_size": "training",
    "refresh_steps": "refreshing the index",
    "eval_steps": "along the way",
    "device": "hardware",
    "push_to_hub": "the Hub",
    "language": "this task",
}
_RECIPE = Flag("--config", "YAML recipe whose keys are these flags; flags override it", type=Path, metavar="FILE")
# Ways to say one thing: a flag for the first of a pair overrides a recipe's value for the others.
_REPLACES = {
    "model": ("retriever", "reader", "span_reader", "preset"),
    "preset": ("model",),
    "retriever": ("model",),
    "reader": ("model",),
    "epochs": ("max_steps",),
    "eval_questions": ("holdout",),
    "holdout": ("eval_questions",),
    "learning_rate": tuple(f"{part}_learning_rate" for part in ("retriever", "reranker", "reader", "span_reader")),
}


def parse_training_flags(argv: Sequence[str] | None = None, task: str = "qa") -> EMDR2TrainingArguments:
    """Give a script of your own the flags of `emdr2 train`, with --config, --help and --help-all.

    Args:
        argv: by default the script's command line.
        task: "ict", "mss" or "dpr" for the flags of `emdr2 pretrain`.

    Returns:
        The arguments. Flags such as --top-k are in their `model_settings`.

    Example:
        >>> args = parse_training_flags(["--output-dir", "run", "--top-k", "4"])
    """
    require_known("task", task, TASKS)
    script = Command(
        name=task,
        summary="Train a model.",
        examples=RUN_EXAMPLES[task],
        flags=run_flags(task),
        main_flags=RUN_MAIN_FLAGS[task],
    )
    parser = _parser_of(script, argparse.ArgumentParser)
    return run_arguments(parser.parse_args(argv), task)


def run_flags(task: str) -> list[Group]:
    own = options(task)
    title = _RUN_TITLES["output_dir"]
    by_title = {title: [_RECIPE]}
    for field in fields(EMDR2TrainingArguments):
        title = _RUN_TITLES.get(field.name, title)
        if field in own:
            by_title.setdefault(title, []).append(_flag_of(field, _help_with_default(field, task)))
    groups = [Group(title, *flags) for title, flags in by_title.items()]
    return groups + setting_flags(*_setting_classes(task))


def run_arguments(flags: argparse.Namespace, task: str) -> EMDR2TrainingArguments:
    own = options(task)
    settings = _setting_fields(*_setting_classes(task))
    recipe = _read_recipe(flags.config, own + settings) if flags.config else {}
    typed = _values_of(own + settings, vars(flags))
    replaced = {other for name in typed for other in _REPLACES.get(name, ())}
    values = {name: value for name, value in recipe.items() if name not in replaced} | typed
    return EMDR2TrainingArguments(task=task, model_settings=_values_of(settings, values), **_values_of(own, values))


def _setting_classes(task: str) -> list[type]:
    return list(_SETTING_TITLES) if task in READING else [RetrieverSettings]


def _help_with_default(field: Field[Any], task: str) -> str:
    text: str = field.metadata["help"]
    default = TASK_DEFAULTS[task].get(field.name, field.default)
    return text if default is None else f"{text} (default: {default})"
