import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from emdr2_hf import EMDR2ForOpenQA, IndexMismatchError, InputError, PassageIndex
from emdr2_hf.index import build
from processes import Child
from synthetic import clustered, index_of
from tiny import ASKED, PASSAGES

KILLED = """
import os, signal, sys
from pathlib import Path
from synthetic import clustered, index_of
kill = lambda rows: rows[0] >= 1024 and os.kill(os.getpid(), signal.SIGKILL)
index_of(clustered(2000), kill, path=Path(sys.argv[1]))
"""


def test_a_killed_build_keeps_the_old_index_and_resumes_for_the_same_encoder_only(tmp_path):
    first, second, vectors = tmp_path / "first", tmp_path / "second", clustered(2000)
    index_of(clustered(10), path=first)
    Child(KILLED, first).wait(-signal.SIGKILL)
    assert len(PassageIndex.from_pretrained(first)) == 10
    with (first / ".unfinished/embeddings.npy").open("ab") as file:
        file.write(b"half a row")
    shutil.copytree(first, second)
    for folder, fingerprint, start in ((first, "one", 1024), (second, "another", 0)):
        embedded = []
        index_of(vectors, embedded.extend, fingerprint, path=folder)
        assert embedded == list(range(start, 2000))
        assert np.array_equal(np.load(folder / "embeddings.npy"), vectors)
        assert not (folder / ".unfinished").exists()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")
def test_a_saved_index_is_memory_mapped_and_fp16_halves_it(tmp_path):
    index = index_of(clustered(1000), path=tmp_path, dtype="float16")
    assert (tmp_path / "embeddings.npy").stat().st_size == 128 + len(index) * 16 * 2
    mapped = Path("/proc/self/maps").read_text()
    assert str(tmp_path / "embeddings.npy") in mapped
    assert str(tmp_path / "passages.arrow") in mapped


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factory": "Nonsense"}, "faiss cannot make"),
        ({"factory": "hnsw", "search_parameters": "nprobe=3"}, "refused"),
        ({"search_parameters": "nprobe=3"}, "give a factory"),
        ({"dtype": "int8"}, "float16"),
    ],
)
def test_bad_options_are_refused_before_any_embedding(options, message):
    with pytest.raises(InputError, match=message):
        index_of(clustered(10), pytest.fail, **options)


def test_a_long_build_states_its_needs_and_one_that_cannot_fit_is_refused(tmp_path, caplog):
    index_of(clustered(20_000), path=tmp_path)
    assert "20,000 passages needs about 1.3 MB of RAM and" in caplog.text
    terabytes = np.broadcast_to(np.float32(0), (10, 2**38))
    with pytest.raises(InputError, match="of RAM is available"):
        index_of(terabytes, pytest.fail)
    with pytest.raises(InputError, match="is free in"):
        build.check_resources(10, 0, 2**60, tmp_path)


def test_two_builds_cannot_embed_into_one_folder(tmp_path):
    def meanwhile(rows):
        with pytest.raises(InputError, match="Another process is building an index"):
            index_of(clustered(10), path=tmp_path)

    assert len(index_of(clustered(20), meanwhile, path=tmp_path)) == 20


def test_a_vector_that_overflows_names_its_passage():
    with pytest.raises(InputError, match="passage '1' is not finite in float16"):
        index_of(np.array([[1.0], [1e6]], "float32"), dtype="float16")


def test_other_files_are_not_overwritten(tmp_path):
    (tmp_path / "embeddings.npy").write_text("mine")
    with pytest.raises(InputError, match="not an index"):
        index_of(clustered(10), path=tmp_path)
    assert (tmp_path / "embeddings.npy").read_text() == "mine"


def test_hits_keep_their_metadata(model):
    model.index_passages([{"text": "The fox.", "team": "red", "year": 2001}])
    assert model.retrieve(ASKED[0])[0].metadata == {"team": "red", "year": 2001, "doc_id": "0"}


def test_passages_that_the_retriever_cuts_are_reported(model):
    with pytest.warns(UserWarning, match="1 passage exceeds the retriever's 128 tokens"):
        model.index_passages(["so " * 200, "The fox."], split="never")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"retriever": "bert"}, "weights"), ({"pooling": "cls"}, "pooling"), ({"passage_prefix": "a "}, "passage_prefix")],
)
def test_an_index_of_another_encoder_is_refused_unless_accepted(model, make_model, settings, cause):
    other = make_model(passages=None, **settings)
    with pytest.raises(IndexMismatchError, match=f"{cause}.*Rebuild.*accept_mismatch=True"):
        other.attach_index(model.index)
    assert other.index is None
    other.attach_index(model, accept_mismatch=True)
    assert len(other.retrieve(ASKED[0])) == 3


def test_an_index_of_another_corpus_is_refused(model, make_model, saved, tmp_path):
    model.attach_index(saved, passages=PASSAGES)
    with pytest.raises(IndexMismatchError, match="another order"):
        model.attach_index(saved, passages=PASSAGES[::-1])
    make_model(passages=PASSAGES[::-1]).index.save_pretrained(tmp_path / "reversed")
    shutil.copy(tmp_path / "reversed/passages.arrow", saved / "index")
    with pytest.raises(IndexMismatchError, match=r"passages\.arrow"):
        EMDR2ForOpenQA.from_pretrained(saved)


def test_an_index_serves_any_model_with_the_same_passage_tower(model, make_model, tmp_path):
    model.index.save_pretrained(tmp_path / "index")
    make_model(reader="t5", passages=None, shared_towers=False).save_pretrained(tmp_path / "other")
    other = EMDR2ForOpenQA.from_pretrained(tmp_path / "other", index=tmp_path / "index")
    assert other.retrieve(ASKED) == model.retrieve(ASKED)
