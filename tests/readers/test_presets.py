"""A preset on its first day. Its span reader marks numbers, so that the right answers are known."""

import json
import warnings

import pytest

from emdr2_hf import (
    EMDR2ForOpenQA,
    EMDR2Trainer,
    EMDR2TrainingArguments,
    InputError,
    Reader,
    calibrate,
    evaluate_model,
    load_questions,
)
from processes import COMMAND, ranks
from tiny import write_rows

DEPOSIT = "What is the deposit for a boat?"
TERMS = "# Hire terms\n\n## Deposit\n\nThe deposit for a boat is {} euros. It is paid back.\n"
STEPS = [f"{letter} is the next thing to do for a badge" for letter in "abcdefghijklmnop"]


class Saying(Reader):
    def __init__(self, text, free_text=True):
        self.text, self.free_text, self.asked = text, free_text, []

    def answer(self, examples):
        self.asked += [example.question for example in examples]
        return [self.text(example.question) if callable(self.text) else self.text for example in examples]


@pytest.fixture
def preset(tiny_preset, backbone, tmp_path):
    def make(pages=None, **overrides):
        for name, text in (pages or {"terms.md": TERMS.format(120)}).items():
            (path := tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
        own = {"span_reader": backbone("numbers"), "reranker": None, "reader_language": "en", "max_answer_length": 4}
        model = EMDR2ForOpenQA.from_preset("small", **own | overrides)
        model.index_passages(tmp_path / "docs")
        return model

    return make


def test_a_fact_gets_a_phrase_with_its_sentence(preset):
    answer = preset().answer(DEPOSIT)
    assert (answer.text, answer.kind, answer.phrase, answer.alternatives) == ("120", "phrase", "120", [])
    (quote,) = answer.evidence
    assert (quote.text, quote.location) == ("The deposit for a boat is 120 euros.", "terms.md: Deposit")
    assert quote.holds_answer and answer.confidence > 0.5


def test_it_declines_by_default_and_keeps_the_nearest_sections(preset):
    model = preset({"boats.md": "# Boats\n\nThey are red."})
    answer = model.answer("How many kings has France had?")
    assert (answer.text, answer.kind, answer.phrase, answer.evidence) == (None, None, None, [])
    assert [passage.location for passage in answer.passages] == ["boats.md"]
    assert model.answer("How many kings has France had?", min_confidence=0).text in "They are red."


def test_letter_case_and_the_question_mark_change_nothing(preset, backbone):
    model = preset(span_reader=backbone("span-roberta"), reranker=backbone("cross"), min_confidence=0)
    model.config.choice.pop("close_calls")
    assert model.answer(DEPOSIT) == model.answer(DEPOSIT.upper()) == model.answer(DEPOSIT.lower()[:-1])


def test_a_yes_no_question_gets_the_deciding_sentence_and_never_a_bare_word(preset):
    model = preset({"dogs.md": "# Dogs\n\nCan dogs board a boat? Cats stay home. Dogs may not board a boat after 9."})
    for reader in (None, Saying("Yes"), Saying("yes", free_text=False)):
        answer = model.answer("Can dogs board a boat?", min_confidence=0, reader=reader)
        assert (answer.text, answer.kind) == ("Dogs may not board a boat after 9.", "sentence")


@pytest.mark.parametrize("knows", [True, False])
def test_a_bare_yes_or_no_comes_only_from_a_reader_that_has_beaten_a_constant(preset, knows):
    truths = {f"Is the deposit for a boat {n} euros?": "yes" if n % 4 else "no" for n in range(40)}
    model, reader = preset(), Saying(truths.get if knows else "yes")
    with pytest.warns(UserWarning, match="is rough"):
        calibrate(model, [{"question": question, "answer": truth} for question, truth in truths.items()], reader=reader)
    answer = model.answer(next(iter(truths)), reader=reader, min_confidence=0)
    assert (answer.text, answer.kind) == (("no", "written") if knows else (answer.evidence[0].text, "sentence"))


@pytest.mark.parametrize("filler", ["", "It is so. " * 100 + "\n\n"], ids=["short", "long"])
def test_how_do_i_gets_the_whole_list_though_it_was_split(preset, filler):
    steps = "To reset a badge:\n\n" + "\n".join(f"- {step}" for step in STEPS)
    model = preset({"badge.md": f"# Badges\n\n## Reset\n\n{filler}{steps}\n\n## Other\n\nThe fox is red."}, top_k=1)
    answer = model.answer("How do I reset a badge?", min_confidence=0)
    assert (answer.kind, answer.truncated) == ("section", False)
    assert answer.text.endswith(steps) and len(answer.text.split()) <= 250
    texts = {passage.id: passage.text for passage in answer.passages}
    assert len(answer.evidence) > 1 and all(texts[q.passage_id][q.start : q.end] == q.text for q in answer.evidence)


def test_a_look_up_reads_only_the_row_of_its_code(preset):
    shelves = {"KV-4107": "532", "KV-4170": "619", "KV-410": "411", "KV-4107-B": "703", "VK-4107": "617"}
    rows = "".join(f"| {part} | {shelf} |\n" for part, shelf in shelves.items())
    model = preset({"parts.md": f"# Parts\n\n| Part | Shelf |\n|---|---|\n{rows}"})
    for part, shelf in shelves.items():
        answer = model.answer(f"On which shelf is {part}?")
        assert (answer.text, answer.evidence[0].text) == (shelf, f"| {part} | {shelf} |")
    assert model.answer("On which shelf is KV-9999?").text is None


def test_a_look_up_reads_only_the_column_that_it_names(preset):
    model = preset(
        {"plans.md": "# Plans\n\n| Plan | Seats | Price |\n|---|---|---|\n| Basic | 5 | 10 |\n| Team | 50 | 90 |"}
    )
    asked = {"What is the price of the Team plan?": "90", "How many seats has Team?": "50", "Price of Basic": "10"}
    assert [answer.phrase for answer in model.answer(list(asked), min_confidence=0)] == list(asked.values())


def test_a_file_name_picks_a_version_and_otherwise_both_are_shown(preset, tmp_path):
    model = preset({"archive/terms-2023.md": TERMS.format(80), "current/terms-2026.md": TERMS.format(120)})
    for question, expected in (("in 2023", "80"), ("in 2026", "120"), ("in the archive", "80")):
        answer = model.answer(f"What is the deposit for a boat {question}?")
        assert (answer.text, answer.alternatives) == (expected, [])
    answer = model.answer(DEPOSIT)
    found = {one.text: one.evidence[0].location for one in (answer, *answer.alternatives)}
    assert found == {"80": "archive/terms-2023.md: Deposit", "120": "current/terms-2026.md: Deposit"}
    (tmp_path / "docs/archive/terms-2023.md").rename(tmp_path / "docs/archive/terms-1999.md")
    model.sync_passages(tmp_path / "docs")
    matched = {
        year: [hit.metadata["file"] for hit in model.retrieve(year) if hit.scores["bm25"]] for year in ("1999", "2023")
    }
    assert matched == {"1999": ["archive/terms-1999.md"], "2023": []}


def test_values_that_differ_in_a_sign_or_a_decimal_are_alternatives(preset):
    answer = preset({"a.md": TERMS.format("5"), "b.md": TERMS.format("0.5")}).answer(DEPOSIT)
    assert {one.text for one in (answer, *answer.alternatives)} == {"5", "0.5"}


def test_a_yes_or_no_that_is_not_shown_is_still_scored(preset):
    report = evaluate_model(preset(), [{"question": "Is the deposit 80 euros?", "answer": "no"}], reader=Saying("No"))
    assert report.scores["exact_match"] == 1


def test_sources_that_agree_or_speak_of_other_things_are_no_alternatives(preset):
    pages = {
        "a.md": TERMS.format(120),
        "b.md": TERMS.format(120) + "\nSo.",
        "c.md": "The deposit for a key is 5 euros.",
    }
    answer = preset(pages).answer(DEPOSIT)
    assert (answer.text, answer.alternatives) == ("120", [])


def test_an_unknown_language_gets_sentences_and_advice(preset, emdr2, tmp_path):
    sentences = ["Залог за лодку составляет две тысячи рублей.", "Ключи от причала хранятся у сторожа."]
    with pytest.warns(UserWarning, match="do not know, mostly 'ru'.*xlm-roberta"):
        model = preset({"ru.md": " ".join(sentences)})
    found = model.answer(["Какой залог за лодку?", "У кого хранятся ключи от причала?", "Кто написал эту книгу?"])
    assert [(answer.text, answer.kind) for answer in found] == [*((s, "sentence") for s in sentences), (None, None)]
    model.save_pretrained(tmp_path / "qa")
    assert "mostly 'ru'" in emdr2("check", "--model", tmp_path / "qa", "--passages", tmp_path / "docs").out


@pytest.mark.parametrize("written", ["£20", "£120", "twenty"])
def test_a_second_readers_phrase_is_shown_only_in_the_sources_characters(preset, written):
    answer = preset().answer(DEPOSIT, reader=Saying(written, free_text=False), min_confidence=0)
    assert answer.text == "120"


def test_agreement_raises_the_confidence(preset):
    model = preset()
    agreed, disputed = (model.answer(DEPOSIT, reader=Saying(text, free_text=False)) for text in ("120", "paid back"))
    assert agreed.text == "120" and agreed.confidence > disputed.confidence


def test_the_second_reader_is_not_run_where_the_first_is_sure(preset):
    model, calls = preset(), []
    model.reader.seq2seq.lm_head.register_forward_hook(lambda *_: calls.append(1))
    assert model.answer(DEPOSIT).text == "120" and not calls
    model.config.choice["close_calls"] = [-99, 99]
    assert model.answer(DEPOSIT).confidence > 0.55 and not calls
    model.config.stop_early = False
    assert model.answer(DEPOSIT).text == "120" and calls


def test_free_text_with_a_fact_of_its_own_is_named_and_declined(preset):
    model = preset()
    true, false = (model.answer(DEPOSIT, reader=Saying(f"You pay {n} euros."), min_confidence=0) for n in (120, 20))
    assert (true.kind, true.unsupported, false.unsupported) == ("written", [], ["20"])
    assert false.confidence < 0.1 < 0.5 < true.confidence
    assert not any(quote.holds_answer for quote in false.evidence)
    assert model.answer(DEPOSIT, reader=Saying("You pay 20 euros.")).text is None
    assert model.answer(DEPOSIT, reader=Saying("£20"), min_confidence=0).evidence == []


def test_free_text_that_drops_a_sign_gets_it_back(preset):
    model = preset({"cold.md": "Store the vaccine at −70 °C."})
    assert model.answer("At what temperature is it stored?", reader=Saying("70 °C"), min_confidence=0).text == "−70 °C"


@pytest.mark.parametrize(
    "options",
    [{"top_k": 1}, {"top_k": 50}, {"passages": ["The deposit for a boat is 120 euros."]}, {"num_beams": 2}],
    ids=str,
)
def test_other_settings_answer_without_a_warning_before_and_after_a_calibration(preset, options):
    model = preset()
    for _ in range(2):
        with warnings.catch_warnings(action="error", category=UserWarning):
            assert model.answer(DEPOSIT, **options).text == "120"
        calibrate(model, [{"question": f"{DEPOSIT} " + "So? " * (n % 3), "answer": "120"} for n in range(20)])


def test_closed_book_is_declined(preset):
    model = preset()
    assert model.answer(DEPOSIT, top_k=0).text is None
    assert model.answer(DEPOSIT, top_k=0, min_confidence=0).kind == "written"


def test_a_calibration_refines_the_confidence_and_names_its_reader(preset):
    model, rows = preset(), [{"question": f"{DEPOSIT} " + "So? " * (n % 3), "answer": "7"} for n in range(30)]
    before = model.answer(DEPOSIT).confidence
    calibrate(model, rows)
    assert 0.05 < model.answer(DEPOSIT).confidence < before - 0.05
    calibrate(model, rows, reader=Saying("120"))
    with pytest.raises(InputError, match=r"another reader \(Saying\)"):
        model.answer(DEPOSIT)


def test_without_a_span_reader_a_preset_never_declines(preset):
    answer = preset(span_reader=None).answer(DEPOSIT)
    assert answer.text is not None and answer.confidence is None


@pytest.mark.parametrize(("gold", "paraphrases"), [("paid back", False), ("the fox", True)])
def test_training_says_whether_it_taught_paraphrases_and_the_model_still_declines(preset, tmp_path, gold, paraphrases):
    model = preset({"terms.md": TERMS.format(120), "boats.md": "They are red."}, max_answer_length=12)
    args = EMDR2TrainingArguments(tmp_path / "run", holdout=0, max_steps=20, reader_learning_rate=2e-2, dropout=False)
    EMDR2Trainer(model, args, [{"question": DEPOSIT, "answer": gold}] * 8).train()
    saved = EMDR2ForOpenQA.from_pretrained(tmp_path / "run")
    assert saved.config.reader.paraphrases == paraphrases and "close_calls" not in saved.config.choice
    assert saved.answer("How many kings has France had?", where={"file": "boats.md"}).text is None
    calibrate(saved, [{"question": DEPOSIT, "answer": gold}] * 100)
    assert (saved.answer(DEPOSIT).phrase, saved.answer(DEPOSIT).kind) == (gold, "written" if paraphrases else "phrase")


def test_a_run_scores_its_test_questions_with_the_model_that_it_saves(preset, tmp_path):
    model, rows = preset(max_answer_length=12), [{"question": DEPOSIT, "answer": "paid back"}] * 60
    args = EMDR2TrainingArguments(tmp_path / "run", max_steps=20, reader_learning_rate=2e-2, dropout=False)
    scores = EMDR2Trainer(model, args, rows, rows, test_dataset=rows[:2]).train().scores
    assert scores["test"]["before"]["f1"] == 0
    assert scores["test"]["after"]["f1"] == evaluate_model(tmp_path / "run", rows[:2]).scores["f1"] == 1


def test_evaluate_counts_whole_answers_by_kind_and_scores_the_phrase(preset, tmp_path):
    model = preset({"terms.md": TERMS.format(120), "boats.md": "They are red."}, top_k=1)
    rows = [
        (DEPOSIT, "factoid", ["120"], []),
        (DEPOSIT, "factoid", ["80"], []),
        ("Is the deposit for a boat 120 euros?", "yesno", ["yes"], ["boat is 120"]),
        ("How do I get the deposit for a boat paid back?", "howto", ["paid back", "the fox"], []),
        ("How many kings are red?", "offtopic", [], []),
    ]
    records = [dict(zip(("question", "kind", "answers", "phrases"), row, strict=True)) for row in rows]
    path = write_rows(tmp_path / "q.jsonl", [row | {"file": "terms.md" if row["answers"] else None} for row in records])
    report = evaluate_model(model, path)
    counts = {kind: tuple(row.values()) for kind, row in report.kinds.items()}
    assert [counts[kind] for kind in ("factoid", "yesno", "howto", "offtopic", "all")] == [
        (1, 1, 0),
        (1, 0, 0),
        (1, 0, 0),
        (0, 0, 1),
        (3, 1, 1),
    ]
    assert report.scores["exact_match"] == 1 / 4 and report.scores["recall@1"] == 1 and "Declined" in str(report)
    model.config.min_confidence = 1
    strict = evaluate_model(model, path)
    assert strict.scores == report.scores and strict.kinds["all"]["declined"] == 5
    with pytest.warns(UserWarning, match="skipped 1 question"):
        assert set(load_questions(path)["document"]) == {"terms.md"}


def test_ask_is_for_people(preset, emdr2, tmp_path):
    preset({"old.md": TERMS.format(80), "new.md": TERMS.format(120)}).save_pretrained(tmp_path / "qa")
    printed = emdr2("ask", tmp_path / "qa", DEPOSIT).out
    for expected in ('"The deposit for a boat is 80 euros."', "From new.md: Deposit", "Another source differs", "%)."):
        assert expected in printed
    assert "bm25" not in printed and "bm25" in emdr2("ask", tmp_path / "qa", DEPOSIT, "--verbose").out
    declined = emdr2("ask", tmp_path / "qa", DEPOSIT, "--min-confidence", 1).out
    assert "Not found in the documents" in declined and "- old.md: Deposit" in declined
    record = json.loads(emdr2("ask", tmp_path / "qa", DEPOSIT, "--json").out)
    assert (record["question"], record["kind"], len(record["alternatives"])) == (DEPOSIT, "phrase", 1)


def test_two_processes_train_and_calibrate_it_alike(preset, tmp_path):
    preset().save_pretrained(tmp_path / "qa")
    file = write_rows(
        tmp_path / "rows.jsonl", [{"question": f"{DEPOSIT} {'So? ' * n}", "answer": "120"} for n in range(20)]
    )
    flags = f"train --model {tmp_path}/qa --train-questions {file} --eval-questions {file} --max-steps 1".split()
    for count in (1, 2):
        for child in ranks(count, COMMAND, *flags, f"--output-dir={tmp_path}/{count}"):
            child.wait()
    one, two = (EMDR2ForOpenQA.from_pretrained(tmp_path / name) for name in "12")
    assert one.config.calibration and one.answer(DEPOSIT).confidence == pytest.approx(two.answer(DEPOSIT).confidence)
