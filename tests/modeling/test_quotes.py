"""The sentences that support an answer."""

import pytest

from emdr2_hf import EndpointReader
from endpoints import Scripted, chat
from tiny import ASKED

PASSAGES = [
    {"id": "form", "text": "Tick Yes on the form. Parking costs 30 euros."},
    {"id": "leave", "text": "🌴 Leave is planned yearly. Staff get 30 days of leave. Unused days may be carried over."},
    {"id": "steps", "text": "To reset a badge:\n1. Open the security portal\n2. Choose lost badge\n3. Wait\n\nBye."},
    {"id": "table", "text": "| Plan | Seats |\n|---|---|\n| Basic | 5 |\n| Team | 50 |"},
]


@pytest.mark.parametrize(
    ("question", "reply", "expected"),
    [
        ("How many days of leave do staff get?", "30", ["Staff get 30 days of leave."]),
        ("What does parking cost?", "30", ["Parking costs 30 euros."]),
        ("Can I carry unused days over?", "Yes", ["Unused days may be carried over."]),
        ("What about my remaining holiday?", "You carry over what is unused", ["Unused days may be carried over."]),
        ("How many seats has the Team plan?", "50", ["| Team | 50 |"]),
        ("When?", "yearly. Staff get", ["🌴 Leave is planned yearly. Staff get 30 days of leave."]),
        (
            "How?",
            "Open the security portal, and choose the lost one.",
            ["1. Open the security portal", "2. Choose lost badge"],
        ),
        ("What does parking cost?", "", []),
    ],
)
def test_evidence(model, question, reply, expected):
    with Scripted(lambda _: chat(reply)) as server:
        answer = model.answer(question, passages=PASSAGES, reader=EndpointReader(server.url, "m"))
    texts = {row["id"]: row["text"] for row in PASSAGES}
    assert [quote.text for quote in answer.evidence] == expected
    assert [texts[quote.passage_id][quote.start : quote.end] for quote in answer.evidence] == expected
    assert reply != "Yes" or not any(passage.answer_offsets for passage in answer.passages)


def test_of_equal_sentences_the_one_that_the_reader_relied_on_is_quoted_with_its_location(model):
    only_fox = {"sequence_bias": {(model.reader.tokenizer.convert_tokens_to_ids("▁fox"),): 99.0}}
    for scores in ((9, 0), (0, 9)):
        given = [{"text": "The fox.", "file": name, "score": s} for name, s in zip("ab", scores, strict=True)]
        answer = model.answer(ASKED[0], passages=given, max_new_tokens=1, **only_fox)
        assert [quote.location for quote in answer.evidence] == ["ab"[scores.index(9)]]


def test_a_closed_book_answer_has_none(model):
    assert model.answer(ASKED[0], top_k=0).evidence == []
