"""The feedback file, and how a reviewed answer follows its sentence."""

import shutil
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from emdr2_hf import InputError, load_passages, load_questions
from emdr2_hf.data import feedback
from emdr2_hf.data.feedback import FeedbackFile, FullError, Mark, Review
from emdr2_hf.readers.reviewed import reviewed_answer, selected
from processes import ROOT
from tiny import write_files

TERMS = "# Terms\n## Canoes\nHire is by the hour. The deposit is 50 euros.\n## Punts\nThe deposit is 50 euros.\n"


@pytest.fixture
def file(tmp_path):
    return FeedbackFile.beside(None, tmp_path / "feed back?.db")


def test_repeats_are_joined_and_the_most_useful_come_first(file):
    marks = [Mark("Who?", "right", "Kim"), Mark("When is it?", "declined"), Mark("WHEN  is it", "declined")]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda mark: file.add([mark]), [*marks, Mark("'; DROP TABLE marks; --", "wrong", "x")]))
    found = [(waiting.question.lower()[:4], waiting.marks[0].count) for waiting in file.waiting()]
    assert found == [("when", 2), ("'; d", 1), ("who?", 1)]
    assert stat.S_IMODE(file.path.stat().st_mode) == 0o600


def test_a_reviewed_question_waits_again_only_if_it_is_doubted(file):
    file.add([Mark("Who?", "wrong", "Lee", words="a secret")])
    before = file.decide(Review(question="Who?", outcome="answered", answer="Kim", kind="phrase"))
    assert b"a secret" not in file.path.read_bytes()
    file.add([Mark("who", "right", "Kim"), Mark("Who?", "listed")])
    assert file.waiting() == [] and file.counted_reviews()[0][1] == 2  # a list is no asker
    file.add([Mark("Who?", "wrong", "Kim")])
    assert file.waiting()[0].review == file.review_of("WHO")
    file.reopen(before)
    assert file.review_of("Who?") is None and len(file.waiting()[0].marks) == 2


def test_a_full_file_refuses_new_marks_and_keeps_the_old(file, monkeypatch):
    monkeypatch.setattr(feedback, "MOST_WAITING", 2)
    file.add([Mark("One?", "declined"), Mark("Two?", "declined")])
    with pytest.raises(FullError):
        file.add([Mark("One?", "declined"), Mark("Three?", "declined")])
    assert [waiting.marks[0].count for waiting in file.waiting()] == [1, 1]


def test_other_files_are_refused_and_left_as_they_are(file, tmp_path, saved):
    with sqlite3.connect(tmp_path / "other.db") as other:
        other.execute("CREATE TABLE mine (a)")
    for path in (tmp_path / "other.db", write_files(tmp_path, {"notes.txt": "Mine. " * 50}) / "notes.txt"):
        before = path.read_bytes()
        with pytest.raises(InputError, match="not a feedback file"):
            FeedbackFile.beside(None, path)
        assert path.read_bytes() == before
    with pytest.raises(InputError, match="inside the model's folder"):
        FeedbackFile.beside(saved, saved / "index/feedback.db")
    with pytest.raises(InputError, match="holds questions and no passages"):
        load_passages(file.path)
    sqlite3.connect(file.path).execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match="Upgrade emdr2_hf"):
        load_questions(file.path)


def test_a_file_of_format_1_opens_whole(tmp_path):
    file = FeedbackFile(shutil.copy(ROOT / f"tests/formats/feedback/{feedback.FORMAT_VERSION}.db", tmp_path))
    with pytest.warns(UserWarning, match="1 question marked as unanswerable"):
        assert load_questions(file.path).to_list() == [{"question": "Where does the fox live?", "answers": ["wood"]}]
    assert file.review_of("where does the fox live").excerpts[0].text == "The fox lives in the wood."
    assert file.waiting()[0].marks == [Mark("What does the owl eat?", "wrong", "corn", "mice", "owl-meal", 2)]
    assert file.trained() == {"where does the fox live?"}


@pytest.mark.parametrize(
    ("files", "location"),
    [
        ({"terms.md": TERMS.replace("Hire is by the hour.", "A new first sentence.")}, "terms.md: Canoes"),
        ({"terms.md": TERMS.replace("Canoes", "Our canoes")}, "terms.md: Our canoes"),
        ({"renamed.md": TERMS}, "renamed.md: Canoes"),
        ({"terms.md": TERMS.replace("50", "80", 1), "archive.md": TERMS}, None),
        ({"terms.md": TERMS.replace("hour. The", "hour, and it is false that: The")}, None),
        ({"other.md": "Nothing."}, None),
    ],
)
def test_a_reviewed_answer_holds_for_as_long_as_its_sentence_does(make_model, tmp_path, files, location):
    def corpus(name, pages):
        return make_model(passages=write_files(tmp_path / name, pages)).index.store.corpus

    (passage,) = corpus("before", {"terms.md": TERMS}).fetch([0], [None])
    start = passage.text.index(" 50")
    review = selected("What is the deposit for a canoe?", passage, start, start + len(" 50 euros"))
    now = corpus("now", files)
    answer = reviewed_answer(review, now)
    assert (answer and answer.evidence[0].location) == location
    if answer:
        ((start, end),) = answer.passages[0].answer_offsets
        assert (answer.text, answer.passages[0].text[start:end], answer.reviewed) == ("50 euros", "50 euros", True)
        assert reviewed_answer(review, now, where={"file": "elsewhere.md"}) is None
