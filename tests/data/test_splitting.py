import warnings

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emdr2_hf import InputError
from emdr2_hf.data.documents.parsing import parse
from emdr2_hf.data.splitting import OUTLINE, pack_outline, split_documents
from tiny import PASSAGES

PIECES = ["The fox runs. ", "Dr. Owl left! ", "word ", "北京是首都。", "x" * 45, "\n\n", "\n", "  ", "é😀", "\r\n"]


def split(texts, room):
    table = pa.table({"id": [f"d{n}" for n in range(len(texts))], "title": [""] * len(texts), "text": texts})
    return split_documents(table, lambda _, parts: [len(part) / room for part in parts]).to_pylist()


@given(
    texts=st.lists(
        st.lists(st.sampled_from(PIECES), max_size=40).map("".join).filter(str.strip), min_size=1, max_size=3
    ),
    room=st.integers(1, 80),
)
def test_no_text_is_lost_or_repeated_and_every_part_fits(texts, room):
    rows = split(texts, room)
    assert all(0 < len(row["text"]) <= room for row in rows)
    for number, text in enumerate(texts):
        parts = [row for row in rows if row.get("doc_id", row["id"]) == f"d{number}"]
        assert "".join("".join(part["text"] for part in parts).split()) == "".join(text.split())
        if len(text) <= room:
            assert [(part["id"], part["text"]) for part in parts] == [(f"d{number}", text)]
        else:
            assert [part["doc_position"] for part in parts] == list(range(len(parts)))
            assert all(text[part["doc_start"] : part["doc_end"]] == part["text"] for part in parts)


def test_cuts_fall_at_sentence_ends():
    sentences = [f"Dr. Fox counted {n}.5 mice in the U.S. today." for n in range(30)]
    parts = [row["text"] for row in split([" ".join(sentences)], 150)]
    assert len(parts) > 5
    assert all(part.startswith("Dr. Fox") and part.endswith("today.") for part in parts)


@pytest.mark.parametrize("filler", ["It is so. " * 3400, "so" * 5000], ids=["sentences", "no spaces"])
def test_a_fact_at_the_end_of_a_long_document_is_retrieved(make_model, filler):
    document = {"id": "long", "title": "Notes", "text": f"{filler} The zebra eats clover.", "team": "red"}
    with warnings.catch_warnings(action="error", category=UserWarning):  # nothing is cut off
        model = make_model(passages=[document, *PASSAGES], lexical="bm25")
    (hit,) = model.retrieve("zebra clover", 1)
    assert hit.text.endswith("The zebra eats clover.")
    assert (hit.title, hit.metadata["doc_id"], hit.metadata["team"]) == ("Notes", "long", "red")
    with pytest.raises(InputError, match="already holds 'long'"):
        model.add_passages([{"id": "long", "text": "Shorter now."}])
    model.remove_passages("long")
    assert model.index.dataset["id"][:] == [row["id"] for row in PASSAGES]


def split_markdown(markdown, room):
    title, text, sections = parse(markdown, "", "a.md")
    table = pa.table({"id": ["a.md"], "title": [title], "text": [text], OUTLINE: [pack_outline(text, sections)]})
    return text, split_documents(table, lambda _, parts: [len(part) / room for part in parts]).to_pylist()


def test_a_tables_parts_are_whole_rows_under_its_header():
    rows = [f"| B-{n} | {n * 7} |" for n in range(40)]
    _, parts = split_markdown("\n".join(["Bolts:", "", "| Part | Torque |", "|-|-|", *rows, "", "The end."]), 100)
    lines = [part["text"].removeprefix("Bolts:\n\n").removesuffix("The end.").strip().splitlines() for part in parts]
    assert len(parts) > 5 and all(own[0] == "| Part | Torque |" and own[1:] for own in lines if own)
    assert [row for own in lines for row in own[1:]] == rows


def test_a_list_of_steps_stays_whole_with_its_lead_in_if_it_fits_and_else_parts_between_items():
    steps = "\n".join(f"{n}. Turn the key. Wait." for n in range(1, 5))
    markdown = f"{'It is so. ' * 6}\n\nTo start:\n\n{steps}\n\n{'It is so. ' * 6}"
    assert split_markdown(markdown, 110)[1][1]["text"] == f"To start:\n\n{steps}"
    assert all(part["text"].endswith(("Wait.", "so.")) for part in split_markdown(markdown, 65)[1])


BLOCKS = [
    "# A\nb\n",
    "## C\nd\n",
    "\n---\n",
    "\n- one\n  - two. Three\n",
    "\n|h|\n|-|\n|x|\n|yy|\n\n",
    "\n```\nq\n r\n```\n",
]


@given(
    markdown=st.lists(st.sampled_from([*(f"\n\n{b}" for b in BLOCKS), *PIECES]), max_size=30).map("".join),
    room=st.integers(1, 80),
)
def test_a_documents_parts_fit_and_hold_all_but_its_headings_once(markdown, room):
    text, parts = split_markdown(f"Start.\n\n{markdown}", room)
    assert all(0 < len(part["text"]) <= room for part in parts)
    assert all(
        part["text"].removesuffix(text[part["doc_start"] : part["doc_end"]]) in ("", "| h |\n") for part in parts
    )
    kept = "".join(text[part["doc_start"] : part["doc_end"]] for part in parts)
    assert "".join(kept.split()) == "".join(text.replace("A", "").replace("C", "").split())
