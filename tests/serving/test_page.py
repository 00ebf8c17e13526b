import os
import shutil

import psutil
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from selectolax.lexbor import LexborHTMLParser
from selenium import webdriver
from selenium.webdriver.support.ui import WebDriverWait

from emdr2_hf import Answer, Passage, Quote
from emdr2_hf.serving.markup import answer_html
from servers import serving
from tiny import ASKED, PASSAGES

MARKUP = '<img src=x onerror="document.title=1"> <b>fox</b> & **owl**'


@pytest.fixture(scope="module")
def served(make_model, tmp_path_factory):
    model = make_model(passages=[{"id": MARKUP, "title": MARKUP, "text": MARKUP}, *PASSAGES[:2]])
    model.save_pretrained(folder := tmp_path_factory.mktemp("served"))
    with serving(folder) as (url, child):
        yield model, url, child.process.pid, folder


def test_the_api_answers_on_loopback_alone_and_explains_bad_input(served):
    model, url, pid, _ = served
    assert {c.laddr.ip for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    client = Client(url, verbose=False, analytics_enabled=False)
    assert client.config["analytics_enabled"] is False
    assert client.predict(ASKED[0], 2, api_name="/answer") == model.answer(ASKED[0], 2).to_dict()
    for arguments, message in (((" ", 2), "non-empty"), ((ASKED[0], 5000), "at most 100"), (("Why?", [101]), "top_k")):
        with pytest.raises(AppError, match=message):
            client.predict(*arguments, api_name="/answer")


def test_the_answer_and_its_evidence_come_first_within_escaped_text():
    source = Passage(id="1", title="", text=MARKUP, answer_offsets=((42, 45),))
    quote = Quote(text=MARKUP[39:], passage_id="1", start=39, end=len(MARKUP), location=MARKUP)
    answer = Answer(text="<i>fox", score=-1, passages=[source], confidence=0.87, evidence=[quote])
    page = LexborHTMLParser(answer_html(answer))
    assert [node.text() for node in page.css("p")] == [quote.text, MARKUP]
    assert [node.text() for node in page.css("mark")] == ["fox", quote.text]
    assert page.css_first(".note").text().startswith("Very likely right (87%)")
    assert not page.css("img, i")


@pytest.mark.skipif(not (shutil.which("chromium") and shutil.which("chromedriver")), reason="needs Chromium")
def test_the_page_in_a_browser(served):
    model, url, _, folder = served
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = "--headless --disable-gpu --disable-quic --disable-background-networking --disable-component-update"
    for flag in (
        *quiet.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        *["--no-sandbox"] * (os.getuid() == 0),
    ):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:

        def find(selector):
            return WebDriverWait(browser, 60).until(lambda _: browser.find_elements("css selector", selector))

        browser.get(url)
        question = next(question for question in ASKED if model.answer(question).evidence)
        find("#question input, #question textarea")[0].send_keys(question + "\n")
        expected = model.answer(question)
        assert [element.text for element in find(".source p")] == [passage.text for passage in expected.passages]
        assert find(".said")[0].text == expected.text
        assert len(find(".source progress")) == 6
        assert not browser.find_elements("css selector", "#result img")
        assert [element.text for element in find(".evidence p")] == [quote.text for quote in expected.evidence]
        with serving(folder, "--min-relevance", 99, EMDR2_API_KEY="secret") as (guarded, _):
            browser.get(guarded.replace("//", "//anyone:secret@") + "/openapi.json")  # as if typed into the dialog
            browser.get(guarded)
            find("#question input, #question textarea")[0].send_keys(ASKED[0] + "\n")
            assert find(".declined")[0].text == "Not found in the documents."
            assert len(find(".source")) == 3 and not browser.find_elements("css selector", ".evidence")
