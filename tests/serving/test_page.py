import contextlib
import os
import shutil
import socket
import time

import psutil
import pytest
from gradio_client import Client
from gradio_client.exceptions import AppError
from selectolax.lexbor import LexborHTMLParser
from selenium import webdriver
from selenium.webdriver.support.ui import WebDriverWait

from emdr2_hf import Answer, Passage
from emdr2_hf.serving.page import answer_html
from processes import COMMAND, Child, free_port
from tiny import ASKED, PASSAGES

MARKUP = '<img src=x onerror="document.title=1"> <b>fox</b> & **owl**'


@pytest.fixture(scope="module")
def served(make_model, tmp_path_factory):
    model = make_model(passages=[{"id": MARKUP, "title": MARKUP, "text": MARKUP}, *PASSAGES[:2]])
    model.save_pretrained(folder := tmp_path_factory.mktemp("served"))
    port = free_port()
    child = Child(COMMAND, "serve", folder, "--port", port)
    for _ in range(600):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            break
        assert child.process.is_alive(), child.wait()
        time.sleep(0.2)
    yield model, f"http://127.0.0.1:{port}", child.process.pid
    child.process.kill()


def test_the_api_answers_on_loopback_alone_and_explains_bad_input(served):
    model, url, pid = served
    assert {c.laddr.ip for c in psutil.Process(pid).net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    client = Client(url, verbose=False, analytics_enabled=False)
    assert client.config["analytics_enabled"] is False
    assert client.predict(ASKED[0], 2, api_name="/answer") == model.answer(ASKED[0], 2).to_dict()
    for arguments, message in (((" ", 2), "non-empty"), ((ASKED[0], 5000), "at most 100")):
        with pytest.raises(AppError, match=message):
            client.predict(*arguments, api_name="/answer")


def test_the_answer_is_highlighted_within_escaped_text():
    source = Passage(id="1", title="", text=MARKUP, answer_offsets=((42, 45),))
    page = LexborHTMLParser(answer_html(Answer(text="<i>fox", score=-1, passages=[source])))
    assert (page.css_first("p").text(), page.css_first("mark").text()) == (MARKUP, "fox")
    assert not page.css("img, i")


@pytest.mark.skipif(not (shutil.which("chromium") and shutil.which("chromedriver")), reason="needs Chromium")
def test_the_page_in_a_browser(served):
    model, url, _ = served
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
        find("#question input, #question textarea")[0].send_keys(ASKED[0] + "\n")
        expected = model.answer(ASKED[0])
        assert [element.text for element in find(".source p")] == [passage.text for passage in expected.passages]
        assert find(".said")[0].text == expected.text
        assert len(find(".source progress")) == 6
        assert not browser.find_elements("css selector", "#result img")
