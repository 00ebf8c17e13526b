"""The saved report in a real browser."""

import pytest
from selenium.webdriver import ActionChains, Keys

from browsers import Browser
from emdr2_hf import evaluate_model

MARKUP = '<img src=x onerror="document.title=1"> {{ 7 * 7 }} </style> ' + "w" * 120


@pytest.fixture
def browser():
    with Browser() as opened:
        yield opened


def shown(browser):
    script = (
        "return [...document.querySelectorAll('article')].filter(a => a.offsetHeight).map(a => a.firstElementChild)"
    )
    return browser.execute_script(script + ".map(heading => heading.textContent)")


def test_the_filter_works_by_keyboard_on_a_dark_phone(browser, make_model, tmp_path):
    model = make_model(max_answer_length=2, top_k=12)
    right = {"question": "Who is so?", "answer": model.answer("Who is so?").text}
    wrong = [{"question": f"Is it {number}?", "answer": "nectar"} for number in range(7)]
    unanswerable = {"question": MARKUP, "unanswerable": True}
    evaluate_model(model, [right, *wrong, unanswerable], baselines=["bm25"], save_report=tmp_path / "report.html")
    misread = [row["question"] for row in wrong]

    phone = {"width": 390, "height": 800, "deviceScaleFactor": 1, "mobile": True}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
    browser.get((tmp_path / "report.html").as_uri())
    assert shown(browser) == ["Who is so?", *misread, MARKUP]
    assert browser.execute_script("return document.documentElement.scrollWidth") == 390
    assert browser.execute_script("return getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 28)"

    ActionChains(browser).send_keys(Keys.TAB, Keys.ENTER, Keys.TAB, Keys.TAB).perform()
    for choice, questions in {
        "Right 1": ["Who is so?"],
        "Wrong 8": [*misread, MARKUP],
        "Declined 0": [],
        "Retrieved but misread 7": misread,
        "Should have declined 1": [MARKUP],
    }.items():
        ActionChains(browser).send_keys(Keys.ARROW_RIGHT).perform()
        assert browser.switch_to.active_element.accessible_name == choice
        assert shown(browser) == questions
    last = browser.find_elements("css selector", "article")[-1]
    assert last.get_property("scrollWidth") == last.get_property("clientWidth")


def test_the_first_line_tells_right_declines_from_the_others(make_model, tmp_path):
    rows = [{"question": "Who?", "answer": "nectar"}, {"question": "Why?", "unanswerable": True}]
    evaluate_model(make_model(max_answer_length=2, min_relevance=99), rows, save_report=tmp_path / "report.html")
    assert "2 declined. Declining was right for 1." in " ".join((tmp_path / "report.html").read_text().split())
