"""What of a passage an extractive reader may answer with."""

import pytest

from emdr2_hf.readers.views import view_of

PRICES = "| Boat | Weekday price |\n|---|---|\n| Canoe | 4.50 |\n| Kayak | 30 |"


def answerable(question, text, title=""):
    view = view_of(question, title, text)
    pieces = [text[piece.start + piece.shift : piece.end + piece.shift] for piece in view.pieces]
    assert pieces == [view.text[piece.start : piece.end] for piece in view.pieces]
    return list(filter(str.strip, pieces)), view.looked_up and text[slice(*view.looked_up)]


def test_rows_are_written_out_under_their_header():
    assert view_of("Why?", "Hire", PRICES).text.startswith("Hire. Boat: Canoe. Weekday price: 4.50. \nBoat: Kayak.")


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is the weekday price of a canoe?", (["4.50"], "4.50")),
        ("Which boat has the weekday price 30?", (["Kayak"], "Kayak")),
        ("What is the weekend price of a canoe?", (["4.50"], None)),
        ("What does it cost for 2.5 hours?", (["Canoe", "4.50", "Kayak", "30"], None)),
    ],
)
def test_a_look_up_is_certain_only_with_the_whole_header(question, expected):
    assert answerable(question, PRICES) == expected


@pytest.mark.parametrize(
    ("question", "is_read"),
    [("Who approved in 2023?", False), ("Who approves in 2024?", True), ("Who approves over 2000 euros?", True)],
)
def test_a_page_of_one_year_is_not_read_for_another(question, is_read):
    assert bool(answerable(question, "Kim approves.", "Rules (2024)")[0]) == is_read
