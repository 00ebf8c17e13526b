import gzip
import sys
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet

from emdr2_hf import InputError
from processes import Child

CAPPED = """
import psutil, resource, sys
from emdr2_hf import InputError, load_questions
room = psutil.Process().memory_info().vms + 2 * 10**9
resource.setrlimit(resource.RLIMIT_AS, (room, room))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
try:
    load_questions(sys.argv[1])
except InputError as error:
    print(error)
"""


def zipped(path, megabytes):
    path.write_bytes(gzip.compress(b"question\tanswer\n") + gzip.compress(b"a" * 10**6) * megabytes)


def workbook(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as book, book.open("xl/sharedStrings.xml", "w") as entry:
        entry.writelines([b" " * 10**6] * 300)


def repeated_text(path):
    long = pa.DictionaryArray.from_arrays([0] * 5000, ["a" * 10**6])
    parquet.write_table(
        pa.table({"question": ["Who?"] * 5000, "answer": ["a"] * 5000, "more": long}),
        path,
        store_schema=False,
        dictionary_pagesize_limit=10**7,
    )


@pytest.mark.skipif(sys.platform != "linux", reason="caps the memory")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: zipped(path, 20_000), "unpacks to over 256 MB"),
        (workbook, "unpacks to over 256 MB"),
        (repeated_text, "unpacks to over 256 MB"),
        (lambda path: zipped(path, 150), "line 2: the row is longer than the limit"),
        (
            lambda path: path.write_bytes(gzip.compress(b'{"question": "') + gzip.compress(b"a" * 10**6) * 150),
            "the row is longer",
        ),
        (lambda path: path.write_text("[" * 10**6), "nested deeper than the limit"),
        (lambda path: path.write_text('{"question": "Who?", "a": ' + "[" * 40 + "]" * 40 + "}"), "nested deeper"),
        (lambda path: path.write_text(f"question\tanswer\n{'a' * 10_001}\tb"), "line 2: the question has 10,001"),
    ],
)
def test_input_past_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path, write, message):
    write(tmp_path / "file")
    assert message in Child(CAPPED, tmp_path / "file").wait()


@pytest.mark.parametrize(("question", "k"), [("a" * 10_001, 1), ("Who?", 10_001)], ids=["question", "k"])
def test_calls_have_the_limits_too(model, question, k):
    with pytest.raises(InputError, match="above the limit of 10,000"):
        model.answer(question, k)
