"""The study of the paper's claims trains what it says, reports what it scored, and resumes."""

import json
import sys

import pytest

import claims
import claims_report
import tiny
from runs import logged, results
from sentence_task import write_task


@pytest.fixture
def squad(tmp_path):
    """Two files in SQuAD's layout, with different animals."""

    def article(number):
        animal, asked = tiny.ANIMALS[number], tiny.QUESTIONS[2 * number : 2 * number + 2]
        text = (
            f"The {animal} lives in the {tiny.PLACES[number]}. The {animal} eats {tiny.FOODS[number]} 7{number} times."
        )
        asked = [*asked, {"question": "What spans two sentences?", "answers": [f"{tiny.PLACES[number]}. The"]}]
        qas = [{"question": row["question"], "answers": [{"text": row["answers"][0]}]} for row in asked]
        return {"title": animal, "paragraphs": [{"context": text, "qas": qas}]}

    for name, numbers in (("train", range(3)), ("dev", range(3, 6))):
        (tmp_path / f"{name}.json").write_text(json.dumps({"data": list(map(article, numbers))}))
    return tmp_path / "train.json", tmp_path / "dev.json"


def test_the_task_has_sentences_and_only_questions_that_one_answers(squad, tmp_path):
    assert write_task(tmp_path, *squad, 1, 100) == {"passages": 8, "pairs": 4, "train": 1, "dev": 6}
    dev = map(json.loads, (tmp_path / "dev.jsonl").read_text().splitlines())
    assert {row["question"] for row in dev} == set(tiny.ASKED[6:])


def test_other_rows_show_paired_differences_from_the_reference():
    half, fewer = [1] * 50 + [0] * 50, [1] * 40 + [0] * 60
    rows = {"b": {"EM": fewer}, "a": {"EM": half, "F1": [0.25, 0.75] * 50}}
    text = claims_report.tables([claims_report.Claim("Claim", rows, "a")])
    # -0.1 +- 1.984 x 0.3015 / 10; Wilson's interval of 50 in 100; 0.5 +- 1.984 x 0.2513 / 10.
    assert text.splitlines()[2:] == [
        "| b | 40.0 (-16.0 to -4.0) |  |",
        "| **a** | 50.0 (40.4 to 59.6) | 50.0 (45.0 to 55.0) |",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_runs_differ_as_named_and_a_second_call_repeats_none(squad, backbone, tmp_path, capsys):
    study = tmp_path / "study"
    flags = f"--train {squad[0]} --dev {squad[1]} --output-dir {study} --retriever {backbone('bert')} --tagger patterns"
    flags += f" --reader {backbone('flan')} --pretraining-steps 1 --steps 3 --batch-size 2 --top-k 2 --sweep-k 1"
    claims.main(flags.split())
    first = capsys.readouterr().out
    assert {results(study / name)["steps"] for name in claims.RUNS} == {3}
    assert not any(logged(study / "fid", "train/retriever_loss").values())
    assert [max(logged(study / name, "index/age").values()) for name in ("emdr2", "no-refresh")] == [0, 2]
    frozen, start = (json.loads((study / f"{name}-k2.json").read_text()) for name in ("fid", "mss"))
    assert frozen["recall@5"] == start["recall@5"]
    assert (study / "claims.png").stat().st_size

    claims.main(flags.split())
    again = capsys.readouterr().out
    assert "| closed-book |" in again
    assert "==" not in again
    assert first.endswith(again)
    with pytest.raises(SystemExit, match="holds a study with --steps 3"):
        claims.main([*flags.split(), "--steps=4"])
