import warnings

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from emdr2_hf import InputError
from emdr2_hf.data.splitting import split_documents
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
