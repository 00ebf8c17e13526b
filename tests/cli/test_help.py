"""Each command's help is short and has an example, and --help-all has the rest."""

import re
import shlex

import pytest

from emdr2_hf import parse_training_flags
from emdr2_hf.cli.main import COMMANDS, build_parser, main
from emdr2_hf.training.arguments import TASKS
from interface import parsers

PARSERS = {name.removeprefix("emdr2 "): parser for name, parser in parsers().items() if name != "emdr2"}
MOST_FLAGS = 25


@pytest.fixture
def printed_by(capsys):
    def help_of(parse, *arguments):
        with pytest.raises(SystemExit) as stop:
            parse(*arguments)
        assert stop.value.code == 0
        return capsys.readouterr().out

    return help_of


def listed_flags(text):
    """Each spelling by itself, so `-h, --help` is two."""
    entries = re.findall(r"(?m)^  (-\S+(?: \S+)*)", text)
    return {flag for entry in entries for flag in re.findall(r"(?:^|, )(--?[\w-]+)", entry)}


def flags_of(parser):
    return {flag for action in parser._actions for flag in action.option_strings}


def examples_in(text):
    block = re.search(r"\nexamples?:\n((?:  .*\n)+)", text)[1]
    return [shlex.split(line) for line in block.splitlines()]


def test_the_commands_come_in_the_order_that_a_user_meets_them(printed_by):
    listed = re.findall(r"(?m)^    (\w+)", printed_by(main, ["--help"]))
    assert listed[:6] == ["demo", "index", "ask", "serve", "review", "learn"]
    assert set(listed) == {name for name in PARSERS if " " not in name}


@pytest.mark.parametrize("command", PARSERS)
def test_help_has_a_few_flags_each_under_a_title(printed_by, command):
    text = printed_by(main, [*command.split(), "--help"])
    shown = listed_flags(text)
    assert {"--help", "--help-all"} <= shown and len(shown) <= MOST_FLAGS
    assert "options:" not in text and "positional arguments:" not in text
    assert ("--help-all has the rest" in text) == (shown != flags_of(PARSERS[command]))


@pytest.mark.parametrize("command", PARSERS)
def test_help_all_lists_every_flag_with_a_text(printed_by, command):
    assert listed_flags(printed_by(main, [*command.split(), "--help-all"])) == flags_of(PARSERS[command])
    assert all(action.help for action in PARSERS[command]._actions if action.option_strings)


@pytest.mark.parametrize("command", PARSERS)
def test_the_examples_parse(printed_by, command):
    examples = examples_in(printed_by(main, [*command.split(), "--help"]))
    assert 1 <= len(examples) <= 2
    for words in examples:
        assert shlex.join(words).startswith(f"emdr2 {command}")
        build_parser().parse_args(words[1:])


def test_a_commands_main_flags_are_flags_that_it_has():
    for command in [*COMMANDS, *(inner for outer in COMMANDS for inner in outer.subcommands)]:
        names = {flag.name for group in command.flags for flag in group.flags}
        assert set((command.main_flags or "").split()) <= names, command.name


@pytest.mark.parametrize("task", TASKS)
def test_a_script_of_ones_own_has_the_help_of_its_command(printed_by, task, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    command = ["train"] if task == "qa" else ["pretrain", task]
    for flag in ("--help", "--help-all"):
        text = printed_by(parse_training_flags, [flag], task)
        assert listed_flags(text) == listed_flags(printed_by(main, [*command, flag]))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text("top_k: 2")
    for words in examples_in(text):
        assert parse_training_flags(words[1:], task).task == task


def test_a_weight_without_a_number_is_explained(capsys):
    with pytest.raises(SystemExit):
        main(["index", "--initial-weights", "bm25"])
    assert "--initial-weights: give names with numbers" in capsys.readouterr().err
