"""POST /feedback, noted declines and reviewed answers, on real servers."""

import json
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx

from emdr2_hf import EMDR2ForOpenQA
from emdr2_hf.data.feedback import FeedbackFile, Mark
from emdr2_hf.readers.reviewed import uncovered
from emdr2_hf.serving.feedback import EACH_A_MINUTE, Rate
from processes import COMMAND
from servers import eventually, review_saying, serving
from tiny import ASKED

MARK = {"question": "What does a canoe cost?", "answer": "12 euros", "verdict": "wrong"}


def answer(url, question, **options):
    return httpx.post(f"{url}/answer", json={"question": question, **options}, timeout=60).json()


def test_a_bad_mark_names_its_field_and_no_mark_changes_an_answer(site):
    bad = {"question": [" ", "x" * 10_001], "answer": ["\ud800", 5], "verdict": ["listed", None], "who": ["kim"]}
    for field, values in (bad | {"words": ["x" * 20_001]}).items():
        for value in values:
            body, headers = json.dumps(MARK | {field: value}), {"Content-Type": "application/json"}
            reply = httpx.post(f"{site.url}/feedback", content=body, headers=headers)
            assert (reply.status_code, reply.json()["detail"][0]["loc"]) == (422, ["body", field])
    assert site.file.waiting() == []
    assert httpx.post(f"{site.url}/feedback", json=MARK | {"words": "Unreviewed", "passage_id": "shop.md"}).is_success
    assert "Unreviewed" not in httpx.get(site.url, params={"q": MARK["question"]}).text
    assert answer(site.url, MARK["question"])["answer"] == "12 euros"


def test_reviews_take_effect_at_once_and_declines_are_noted(site):
    site.file.decide(review_saying(site.model, "When does it open?", "dusk"))
    given = answer(site.url, " when does it OPEN")
    assert (given["answer"], given["reviewed"], given["evidence"][0]["text"]) == ("dusk", True, "2. It closes at dusk.")
    filtered = answer(site.url, "When does it open?", where={"file": "hostile.txt"})
    assert not filtered["reviewed"] and "dusk" not in json.dumps(filtered)
    assert answer(site.url, "When does it open?", where={"colour": "red"})["detail"][0]["loc"] == ["body", "where"]

    site.file.decide(uncovered("Is a punt free?", site.model.retrieve("Is a punt free?")))
    given = answer(site.url, "Is a punt free?")
    assert (given["answer"], given["reviewed"]) == (None, True)
    assert answer(site.url, "Why?")["answer"] is None
    assert httpx.post(f"{site.url}/retrieve", json={"question": "How?"}).is_success
    assert [waiting.marks for waiting in site.file.waiting()] == [[Mark("Why?", "declined")]]
    assert site.file.counted_reviews()[1][1] == 1


def test_a_mark_waits_for_its_commit_and_holds_up_no_one(site):
    with ThreadPoolExecutor(1) as thread, closing(sqlite3.connect(site.file.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        marking = thread.submit(httpx.post, f"{site.url}/feedback", json=MARK, timeout=60)
        assert answer(site.url, "Why?")["answer"] is None
        assert not marking.done()
        other.rollback()
        assert marking.result().json() == {"status": "stored"}
    eventually(lambda: len(site.file.waiting()) == 2)


def test_limits_a_lapsed_review_and_a_kill(saved, model, tmp_path):
    def mark(question, client="192.0.2.1"):
        body = {"question": question, "answer": None, "verdict": "right"}
        return session.post(f"{url}/feedback", json=body, headers={"X-Forwarded-For": client})

    small = "import emdr2_hf.data.feedback as feedback; feedback.MOST_WAITING = 2"
    logs = "import logging; logging.basicConfig(level=logging.INFO)"
    flags = ("--feedback", tmp_path / "feedback.db", "--min-relevance", 99)
    with serving(saved, *flags, code=f"{small}\n{logs}\n{COMMAND}") as (url, child), httpx.Client() as session:
        file = FeedbackFile(tmp_path / "feedback.db")
        file.decide(review_saying(model, ASKED[0], "wood"))
        assert answer(url, ASKED[0])["answer"] == "wood"
        changed = EMDR2ForOpenQA.from_pretrained(saved)
        changed.remove_passages("fox-home")
        changed.save_pretrained(saved)
        eventually(lambda: answer(url, ASKED[0])["answer"] is None)

        assert {mark("Often?").status_code for _ in range(EACH_A_MINUTE)} == {200}
        refused = mark("Often?")
        assert refused.status_code == 429 and 0 < int(refused.headers["Retry-After"]) <= 60
        assert mark("A third?", "192.0.2.2").status_code == 507
        assert answer(url, "A private matter?")["answer"] is None  # though it cannot be noted
        assert session.get(f"{url}/?q=private").is_success
        assert mark("Often?", "192.0.2.2").is_success
        child.process.kill()
        assert "private" not in child.wait(-signal.SIGKILL)
    assert file.waiting()[0].marks == [Mark("Often?", "right", count=EACH_A_MINUTE + 1)]


def test_the_file_may_not_be_in_the_models_folder(saved, emdr2):
    for command in ("serve", "review"):
        assert "inside the model's folder" in emdr2(command, saved, "--feedback", saved / "feedback.db", status=2).err


def test_a_rate_holds_for_each_and_for_all_and_recovers():
    now = 0
    rate = Rate(2, 3, lambda: now)
    assert rate.take_turn("a") == 0
    now = 10
    assert [rate.take_turn(client) for client in "aabc"] == [0, 50, 0, 50]
    now = 60
    assert [rate.take_turn(client) for client in "cc"] == [0, 10]
