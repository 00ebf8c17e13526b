"""The script behind the presets' numbers."""

import json
import runpy

from emdr2_hf.core.settings import fitted_choice
from processes import ROOT
from tiny import ANIMALS, write_rows

SCRIPT = runpy.run_path(str(ROOT / "examples/confidence/fit.py"))


def test_the_shipped_numbers_have_the_scripts_threshold_and_range():
    assert (fitted_choice()["threshold"], fitted_choice()["close_calls"]) == (
        SCRIPT["THRESHOLD"],
        SCRIPT["CLOSE_CALLS"],
    )


def test_it_fits_numbers_that_tell_answers_from_near_misses(make_model, tmp_path):
    texts = [
        f"The {animal} is {age} years old, and it lives in the garden." for age, animal in enumerate(ANIMALS[:3], 1)
    ]
    texts += [f"The {animal} is very old, and it lives in the garden." for animal in ANIMALS[3:]]
    rows = [{"question": f"How old is the {animal}?", "answer": str(age)} for age, animal in enumerate(ANIMALS[:3], 1)]
    rows += [{"question": f"How old is the {animal}?", "kind": "nearmiss"} for animal in ANIMALS[3:]]
    passages = write_rows(tmp_path / "passages.jsonl", [{"text": text} for text in texts])
    questions = write_rows(tmp_path / "questions.jsonl", rows)
    model = make_model(span_reader="numbers", passages=texts, top_k=1, lexical="bm25", initial_weights={"bm25": 50})
    model.save_pretrained(tmp_path / "qa")
    sets = [str(part) for name in "ab" for part in ("--set", name, passages, questions)]
    SCRIPT["main"]([*sets, f"--model={tmp_path}/qa", f"--work-dir={tmp_path}", f"--output={tmp_path}/choice.json"])
    model.config.choice = json.loads((tmp_path / "choice.json").read_text())
    answers = model.answer([row["question"] for row in rows], min_confidence=model.config.choice["threshold"])
    assert [answer.phrase for answer in answers] == ["1", "2", "3", None, None, None]
