"""Warnings name the line of the user's code that led to them."""

import warnings

import pytest

import tiny
from emdr2_hf import EMDR2Config, EMDR2Trainer, EMDR2TrainingArguments, load_questions
from tiny import QUESTIONS


@pytest.mark.parametrize(
    "call",
    [
        lambda m, _: m.index_passages(["so " * 600], split="never"),
        lambda m, _: m.answer("Why?", passages=["so " * 600]),
        lambda m, _: m.retrieve("so " * 200),
        lambda m, _: m.prepare("Why?", "so " * 50),
        lambda m, _: m.half().run_on("cpu"),
        lambda m, _: EMDR2Config(topk=3),
        lambda m, _: load_questions([QUESTIONS[0], {"question": "Why?", "is_impossible": True}]),
        lambda m, path: (next(m.parameters()).data.mul_(2), m.save_pretrained(path)),
        lambda m, path: EMDR2Trainer(m, EMDR2TrainingArguments(path, max_steps=1), tiny.QUESTIONS[:1] * 2).train(),
    ],
)
def test_a_warning_points_at_the_callers_line(model, tmp_path, call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        call(model, tmp_path)
    places = {(warning.filename, warning.lineno) for warning in caught if warning.category is UserWarning}
    assert places == {(__file__, call.__code__.co_firstlineno)}
