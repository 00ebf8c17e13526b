"""The owner's page."""

import io
import json
import os
import signal
from dataclasses import replace

import httpx
import openpyxl
import psutil
from selenium.webdriver import Keys

from emdr2_hf import EMDR2ForOpenQA
from emdr2_hf.data.feedback import FeedbackFile, Mark, Review
from servers import eventually, review_saying, serving


def test_a_queue_is_reviewed_by_keyboard_alone(site, browser):
    def press(*keys, then):
        browser.press(*keys)
        browser.until(lambda: browser.texts("h1") == [then] and is_loaded())

    def is_loaded():
        return browser.execute_script("return document.readyState") == "complete"

    canoe, close, place, wifi, junk = "A canoe's price?", "When is it shut?", "Where is it?", "Wifi?", "asdf"
    marks = [Mark(junk, "listed"), Mark(wifi, "declined"), Mark(place, "wrong"), Mark(canoe, "right", "12 euros")]
    marks += [Mark(close, "wrong", "nine", "at dusk", "shop.md#1"), Mark("a CANOE'S price", "wrong", count=2)]
    site.file.add(marks)
    browser.get(site.review)
    assert browser.texts("aside li [dir]") == [canoe, close, place, wifi, junk]
    assert browser.texts(".marks .count") == ["2×", "1×"]
    eventually(lambda: close in site.asked)  # prepared ahead
    for scheme in ("light", "dark"):
        browser.look(390, 800, scheme)
        assert not browser.scrolls_sideways() and browser.faint_texts() == []
    browser.look()

    press("a", then=close)
    before = site.file.waiting()
    press("d", then=place)
    press("u", then=close)
    assert site.file.waiting() == before
    press("w", then=place)
    press("s", then=wifi)
    press("n", then=junk)
    press("d", then=place)
    browser.press("/")
    browser.press("sand and shop\n")  # these letters are not keys here
    browser.until(lambda: browser.texts("#found") and is_loaded())
    browser.press("p")
    while "by the lock" not in browser.switch_to.active_element.text:
        browser.press("p")
    press(Keys.RIGHT * 3, Keys.SHIFT, Keys.RIGHT * 2, Keys.NULL, Keys.ENTER, then="Nothing waits for review")

    decided = {review.question: review.answer or review.outcome for review, _ in site.file.counted_reviews()}
    assert decided == {canoe: "12 euros", close: "at dusk", place: "by the lock", wifi: "uncovered", junk: "dismissed"}
    assert httpx.post(f"{site.url}/answer", json={"question": place}).json()["answer"] == "by the lock"


def test_an_objection_to_a_reviewed_answer_can_be_overruled(site, browser):
    review = review_saying(site.model, "When does it open?", "dusk")
    site.file.decide(review)
    site.file.add([Mark(review.question, "wrong", "dusk")])
    browser.get(site.review)
    assert browser.texts(".said") == ["dusk", "nine"]
    browser.press("k")
    browser.find(".empty")
    assert (site.file.reviews(), site.file.waiting()) == ([review], [])


def test_the_views_of_reviews_pasted_questions_and_too_few_to_learn_from(site, browser):
    kept = review_saying(site.model, "Kept?", "dusk")
    gone = replace(kept, question="Gone?", excerpts=(replace(kept.excerpts[0], text="It closes at noon."),))
    site.file.add([Mark("Rare?", "declined"), Mark("Common?", "declined", count=3)])
    for review in (kept, gone, *(Review(question=text, outcome="uncovered") for text in ("Rare?", "Common?"))):
        site.file.decide(review)
    browser.get(f"{site.review}/learn")
    assert browser.texts("#starters button") == ["Learn"]
    browser.find("#starters button").click()
    browser.find("#run .card")
    browser.get(f"{site.review}/reviewed")
    assert browser.texts(".rows a, .rows .count")[4:] == ["Gone?", "Lapsed", "Kept?", "Answered"]
    browser.get(f"{site.review}/missing")
    assert browser.texts(".rows a, .rows .count") == ["Common?", "3 times", "Rare?", "1 time"]
    browser.get(f"{site.review}/add")
    browser.find("#lines").send_keys("Café, or tea?\n\nKept?", Keys.TAB, Keys.ENTER)
    browser.until(lambda: browser.texts(".tabs .count") == ["1"])
    assert [waiting.question for waiting in site.file.waiting()] == ["Café, or tea?"]
    browser.get(f"{site.review}/learn")
    assert browser.find("#run .problem").text.startswith("Learning needs 20 reviewed questions")


def test_lists_in_each_format_join_the_queue_once_and_a_drafts_answer_is_only_a_suggestion(site):
    def load(name, content):
        return httpx.post(f"{site.review}/list", params={"name": name}, content=content)

    book, packed = openpyxl.Workbook(), io.BytesIO()
    for row in (["Ticket", "Question"], [1, "In a sheet?"], [2, None]):
        book.active.append(row)
    book.save(packed)
    draft = {"question": "Drafted?", "answers": ["dusk"], "passage_id": "shop.md#1", "generated": True}
    files = {"a.txt": "Twice?\ntwice\n", "b.csv": 'id,question\n1,"A, b?"\n', "../c.xlsx": packed.getvalue()}
    for name, content in [*files.items(), ("d.jsonl", json.dumps(draft))] * 2:
        load(name, content).raise_for_status()
    assert [mark for waiting in site.file.waiting() for mark in waiting.marks] == [
        Mark("Twice?", "listed", count=2),
        Mark("A, b?", "listed"),
        Mark("In a sheet?", "listed"),
        Mark("Drafted?", "listed", "dusk", passage_id="shop.md#1"),
    ]
    assert site.file.reviews() == [] and "Accept these" in httpx.get(f"{site.review}/?q=Drafted").text
    assert load("e.csv", "id,subject\n1,Hi\n").json()["detail"].startswith("e.csv")


def test_a_decision_on_what_has_changed_is_refused_and_undo_brings_back_an_earlier_review(site):
    def post(route, **body):
        return httpx.post(f"{site.review}/{route}", json={"question": "A canoe?", **body})

    assert post("accept", answer="11 euros").status_code == 409
    assert post("select", passage_id="shop.md#0", seen="other", start=0, end=2).status_code == 409
    assert post("accept", answer="12 euros").is_success
    assert post("keep", answer="11 euros").status_code == 409
    site.file.add([Mark("A canoe?", "wrong", "12 euros")])
    before = site.file.waiting(), site.file.counted_reviews()
    assert post("dismiss").is_success and post("undo").is_success
    assert (site.file.waiting(), site.file.counted_reviews()) == before


def test_the_button_learns_for_real_and_its_process_ends_with_the_server(tiny_preset, backbone, tmp_path):
    own = {"span_reader": backbone("numbers"), "reranker": None, "max_answer_length": 2, "top_k": 1, "pool_size": 2}
    model, names = (
        EMDR2ForOpenQA.from_preset("small", **own),
        [a + b for a in "bcdfg" for b in ("al", "em", "ir", "ux")],
    )
    model.index_passages([{"id": name, "text": f"The fee for {name} is {n + 100}."} for n, name in enumerate(names)])
    model.save_pretrained(tmp_path / "qa")
    file = FeedbackFile.beside(None, tmp_path / "feedback.db")
    for number, name in enumerate(names):
        file.decide(review_saying(model, f"What is the fee for {name}?", str(number + 100)))
    (tmp_path / "log.txt").write_text("Who is the mayor?\n")
    flags = ("--feedback", file.path, "--questions", tmp_path / "log.txt", "--min-confidence", 1)
    with (
        serving(tmp_path / "qa", *flags, command="review", EMDR2_API_KEY="secret", OMP_NUM_THREADS=1) as (url, child),
        httpx.Client(base_url=url, auth=("owner", "secret")) as client,
    ):
        server = psutil.Process(child.process.pid)
        assert {c.laddr.ip for c in server.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
        assert httpx.get(url).status_code == 401
        assert "Who is the mayor?" in client.get("/").text and "would decline" in client.get("/").text
        assert [client.post("/learn").status_code for _ in range(2)] == [200, 409]
        (learning,) = server.children()
        eventually(lambda: learning.status() == psutil.STATUS_ZOMBIE, seconds=240)
        eventually(lambda: "Under way" not in client.get("/learn").text)
        page = client.get("/learn").text
        assert "<table>" in page and "has replaced" in page and "Bring back the previous model" in page
        assert "question/s" not in page  # a progress bar is no warning
        client.post("/bring-back").raise_for_status()
        (learning,) = server.children()
        assert learning.cmdline()[-3:] == ["learn", str(tmp_path / "qa"), "--undo"]
        os.kill(server.pid, signal.SIGTERM)
        child.wait(143)
        assert not learning.is_running()
