"""An answer in its source's own characters, and what a free text adds to its sources."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emdr2_hf.readers.citing import source_spans, unsupported_facts, whole_value
from emdr2_hf.readers.questions import form_of


@pytest.mark.parametrize(
    ("text", "marked", "expected"),
    [
        ("Store it at −70 °C.", "70 °C", "−70 °C"),
        ("Store it at -70 °C.", "70", "-70 °C"),
        ("The leakage is <0.5 ml.", "5 ml", "<0.5 ml"),
        ("The leakage is < 0.5 ml.", "0.5 ml", "< 0.5 ml"),
        ("It is ±0.2 mm, or less.", "0.2 mm,", "±0.2 mm"),
        ("The branch is in Łódź.", "ód", "Łódź"),
        ("The fee is ¥4,500.", "500", "¥4,500"),
        ("The fee is 12 % a year.", "12", "12 %"),
        ("Use {customer_name}.", "customer", "{customer_name}"),
        ("It is in ~/.boats/profile.", "boats", "~/.boats/profile"),
        ("It is in .env, there.", "env", ".env"),
        ("See D:\\Backups\\Nightly.", "Backups", "D:\\Backups\\Nightly"),
        ("Ask the boss (Kim Lee).", "Kim Lee", "Kim Lee"),
        ("Ask Kim (the boss).", "Kim (the", "Kim (the"),
        ("Ask Kim—she knows.", "Kim", "Kim"),
        ("It is 1 200 euros.", "200 euros", "1 200 euros"),
        ("- 30 days", "- 30 days", "30 days"),
        ("押金是两千元。", "两千元", "两千元"),
    ],
)
def test_a_span_grows_to_its_whole_value(text, marked, expected):
    start, end = whole_value(text, (text.index(marked), text.index(marked) + len(marked)))
    assert text[start:end] == expected


@given(st.text("a1 .-(\"')%€\n", min_size=1, max_size=12), st.data())
def test_a_grown_span_keeps_every_letter_and_digit(text, data):
    first = data.draw(st.integers(0, len(text) - 1))
    last = data.draw(st.integers(first + 1, len(text)))
    start, end = whole_value(text, (first, last))
    assert 0 <= start <= end <= len(text)
    assert all(start <= place < end for place in range(first, last) if text[place].isalnum())


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("70 C", ["−70 °C"]),
        ("£120", []),
        ("£20", []),
        ("-120", []),
        ("5 mg", []),
        ("3.5", []),
        ("12 M2", ["12 m²"]),
        ("ód", []),
    ],
)
def test_a_written_answer_is_found_in_the_sources_characters(written, expected):
    text = "At −70 °C in Łódź, 12 m² cost 120 euros for 2.5 mg in rows 3, 5."
    assert [text[start:end] for start, end in source_spans(written, text)] == expected


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("The deposit is 1200 euros [1]. Ask Kim Lee.", []),
        ("1. Write to kim@example.org.\n2. Keep it at -70 °C.", []),
        ("It is £1,200, at 70 °C.", ["£1,200", "70"]),
        ("It is 200 euros, says Sam.", ["200", "Sam"]),
        ("Write to sam@example.org or see https://example.org/pay.", ["sam@example.org", "https://example.org/pay"]),
        ("Sam Hill approves all of it.", ["Sam", "Hill"]),
        ("According to passage 2, it is €1200 for 3 days, 5mg or 10%.", []),
        ("Paris", ["Paris"]),
        ("Usually nobody pays anything.", []),
    ],
)
def test_the_facts_that_no_passage_holds(written, expected):
    assert (
        unsupported_facts(
            written, ["Pay 1,200 euros to Kim Lee (kim@example.org).", "Keep 5 mg at −70 °C and 10 % for three days."]
        )
        == expected
    )


@pytest.mark.parametrize(
    ("form", "questions"),
    [
        ("fact", ["How long is leave?", "Can you tell me who approves?", "If I move, who do I tell?", "Какой залог?"]),
        ("fact", ["Who wrote the instructions for it?", "What is the process ID?", "Can you give me the number?"]),
        ("yes_no", ["Do I need to know how to swim?"]),
        ("yes_no", ["Can I park here?", "I'm new. Do I need a badge", "IS IT FREE", "When I travel, isn’t it paid?"]),
        (
            "steps",
            ["How do I reset it?", "how to pay", "I lost it. What should I do?", "What's the process for leave?"],
        ),
    ],
)
def test_the_form_that_a_question_needs(form, questions):
    assert [form_of(question) for question in questions] == [form] * len(questions)
