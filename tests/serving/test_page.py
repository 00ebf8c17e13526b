"""The asking page, in a real browser."""

import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from selenium.webdriver import ActionChains, Keys

from browsers import HOSTILE
from emdr2_hf.data.feedback import Mark
from servers import eventually, review_saying, serving
from tiny import ASKED

CANOE = "What does a canoe cost?"


def test_each_question_keeps_its_own_result_while_others_are_in_flight(site, browser):
    site.file.decide(review_saying(site.model, "When does it close?", "dusk"))
    questions = ["A slow canoe?", "Will this fail?", "When does it close?", "How many fit in a punt?", "Why?"]
    browser.get(site.url)
    assert "3 documents" in browser.find(".introduction").text and str(site.root) not in browser.page_source
    assert sorted(browser.texts(".names li")) == ["guide/", "hostile.txt", "shop.md"]
    browser.ask(questions[0])
    browser.until(lambda: len(browser.texts(".sections .nearest")) == 3)  # while the reader is held up
    for question in questions[1:]:
        browser.ask(question)
    browser.until(lambda: browser.texts(".said") == ["dusk"])  # a reviewed answer needs no turn, and overtakes
    assert browser.texts(".sureness") == ["Reviewed by the owner of these documents."]
    site.gate.set()
    browser.until(lambda: not browser.texts(".searching"))
    assert browser.texts(".question") == questions
    assert browser.texts(".said, .problem") == [
        "12 euros",
        "The service that writes the answers is not responding. Try again later.",
        "dusk",
        "six",
        "Not found in the documents.",
    ]
    assert len(browser.texts(".nearest")) == 3 and not browser.texts(".scores table")
    assert browser.texts(".result:nth-child(4) .context :is(th, td)") == ["Boat", "Seats", "Punt", "six"]
    assert browser.current_url == f"{site.url}/?q=Why%3F"
    assert any(question in browser.find("#announcement").get_attribute("textContent") for question in questions)

    browser.execute_script("document.querySelectorAll('details').forEach(part => part.open = true)")
    for scheme in ("light", "dark"):
        browser.look(390, 800, scheme)
        assert not browser.scrolls_sideways() and browser.faint_texts() == []
    assert browser.find("#question").size["width"] > 260 and browser.find("#question").accessible_name


def test_a_shared_address_its_citation_and_its_links_work_under_a_prefix_without_scripts(site, browser):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            reply = httpx.get(site.url + self.path.removeprefix("/qa"))
            paths.append(self.path)
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(reply.content)

    paths = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": True})
        try:
            browser.get(f"http://127.0.0.1:{proxy.server_port}/qa/")
            browser.ask(CANOE)
            assert browser.find(".said").text == browser.find(".context mark").text == "12 euros"
            assert browser.find(".context").text.startswith("We love")
            browser.find(".citation").click()
            assert browser.find("#here mark").text.startswith("A canoe costs")
            assert browser.texts(".bar .title") == ["Boats"]
            browser.find("#here a").click()
            browser.find("#here ol")
            assert browser.find("#here h2").text == "Opening hours"
        finally:
            browser.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": False})
            proxy.shutdown()
    assert "/qa/static/page.css" in paths and all(path.startswith("/qa/") for path in paths)


def test_marks_and_words_selected_by_keyboard_tap_and_drag_are_stored(site, browser):
    def sent():
        browser.until(lambda: not browser.texts(".correction"))
        browser.find(".passages summary").click()
        return site.file.waiting()[0].marks[-1].words

    browser.get(site.url)
    browser.ask(CANOE)
    browser.find("[value=wrong]").send_keys(Keys.ENTER)
    passage = browser.find(".passages[open] [data-passage*=boats]")
    assert site.file.waiting()[0].marks == [Mark(CANOE, "wrong", "12 euros")]
    passage.send_keys(Keys.RIGHT * 6, Keys.SHIFT, Keys.RIGHT, Keys.NULL, Keys.ENTER)
    assert sent() == "canoe costs"  # after a character that JavaScript counts as two

    punt, six = passage.find_elements("css selector", "td span")[:2]
    for word in (punt, six):
        browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", word)
        box = browser.execute_script("return arguments[0].getBoundingClientRect()", word)
        for kind, points in (("touchStart", [{"x": box["x"] + 5, "y": box["y"] + 8}]), ("touchEnd", [])):
            browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        browser.until(lambda word=word: "".join(browser.texts("output")).endswith(word.text))
    browser.find(".correction button").click()
    assert sent() == "Punt | six"

    mark = passage.find_element("css selector", "mark")
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", mark)
    half = mark.size["width"] // 2
    drag = ActionChains(browser, duration=0).move_to_element_with_offset(mark, 1 - half, 0).click_and_hold()
    drag.move_by_offset(2 * half - 2, 0).release().perform()
    browser.until(lambda: browser.texts("output") == ["12 euros"])
    browser.find(".correction button").click()
    assert sent() == "12 euros" and site.file.waiting()[0].marks[-1].passage_id == "guide/boats.md"


def test_hostile_documents_questions_and_feedback_stay_text(site, browser):
    def is_inert():
        return not browser.find_elements("css selector", "main img, main script") and browser.title != "1"

    question = f"The motto {HOSTILE}?"
    browser.get(site.url)
    browser.ask(question)
    assert browser.find(".said").text == HOSTILE and browser.texts(".question") == [question] and is_inert()
    browser.refresh()
    assert browser.texts(".question") == [question] and is_inert()
    browser.find("[value=right]").click()
    browser.until(lambda: browser.texts(".thanks") == ["Thank you."])
    assert site.file.waiting()[0].marks == [Mark(question, "right", HOSTILE)]
    browser.find(".citation").click()
    assert HOSTILE in browser.find("#here").text and is_inert()

    site.file.add([Mark(question, "wrong", HOSTILE, HOSTILE, HOSTILE)])
    browser.get(site.review)
    assert browser.find("h1").text == question and HOSTILE in browser.find(".suggestion").text and is_inert()
    browser.press("w")
    assert HOSTILE in browser.find(".last").text and is_inert()
    browser.get(f"{site.review}/reviewed")
    assert browser.texts(".rows a") == [question] and is_inert()


def test_a_long_question_and_a_server_that_stops_each_get_a_plain_sentence(saved, browser):
    with serving(saved, EMDR2_API_KEY="secret") as (url, child):
        browser.get(url.replace("//", "//anyone:secret@"))
        browser.ask(ASKED[0])
        first = browser.find(".said").text
        browser.execute_script("document.querySelector('#question').value = 'why '.repeat(3000)")
        browser.ask("")
        browser.until(lambda: browser.texts(".problem"))
        assert len(browser.find("#question").get_attribute("value")) > 10_000  # to be shortened, and not typed again
        browser.find("#question").clear()
        os.kill(child.process.pid, signal.SIGSTOP)
        browser.ask(ASKED[1])
        child.process.kill()
        eventually(lambda: not child.process.is_alive())
    browser.until(lambda: not browser.texts(".searching"))
    assert browser.texts(".said, .problem") == [
        first,
        "This question is too long. Shorten it to at most 10,000 characters.",
        "The server cannot be reached. It may be down, or you may be offline.",
    ]
    assert browser.texts(".result:last-child :is(.question, button)") == [ASKED[1], "Try again"]
