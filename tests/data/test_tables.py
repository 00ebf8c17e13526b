import pyarrow as pa

from emdr2_hf import load_passages, load_questions
from emdr2_hf.data.tables.arrow import read_table, write_tables


def chunk_sizes(table, name):
    return [len(chunk) for chunk in table[name].chunks]


def test_a_large_source_has_one_chunk_for_each_batch(monkeypatch):
    """Each chunk costs memory, and time in every slice, even if it is empty."""
    monkeypatch.setattr("emdr2_hf.data.tables.arrow.BATCH_ROWS", 3)
    passages = [{"text": f"Passage {n}."} for n in range(9)] + [{"text": "The last.", "team": "hr"}]
    questions = [{"question": f"Question {n}?", "answer": "so"} for n in range(10)]
    assert chunk_sizes(load_passages(passages).data.table, "text") == [3, 3, 3, 1]
    assert chunk_sizes(load_questions(questions).data.table, "question") == [3, 3, 3, 1]


def test_a_table_is_written_without_its_empty_chunks(tmp_path):
    table = pa.table({"text": pa.chunked_array([[], ["a", "b"], [], [], ["c"]], pa.string())})
    write_tables(tmp_path / "rows", [table, table.slice(0, 0)], table.schema)
    assert read_table(tmp_path / "rows") == table
    assert chunk_sizes(read_table(tmp_path / "rows"), "text") == [2, 1]
