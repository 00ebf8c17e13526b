"""Keeping an index in step with a folder."""

import json
import warnings

import numpy as np
import pytest

from emdr2_hf import EMDR2ForOpenQA, EMDR2Retriever, InputError, PassageIndex
from tiny import ASKED, PASSAGES, write_files, write_rows

SETTINGS = {"lexical": "bm25", "scorers": ["sentence_bm25"]}
FILES = {
    "fox.md": "---\ntags: red\n---\n# Fox\n## Home\nThe fox lives in the wood.\n## Meal\nThe fox eats mice.",
    "hr/leave.md": "Leave is 240 hours.",
    "owl.txt": "The owl lives in the barn.",
    "yak.html": "<p>The yak eats grass.",
}


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "handbook", FILES)


def assert_same_index(model, fresh):
    assert model.index.store.corpus.table.equals(fresh.index.store.corpus.table)
    np.testing.assert_allclose(
        *(each.index.store.vectors_of(range(len(each.index))) for each in (model, fresh)), atol=1e-5
    )
    for own, other in zip(model.retrieve(ASKED, 9), fresh.retrieve(ASKED, 9), strict=True):
        assert {p.id: p.score for p in own} == pytest.approx({p.id: p.score for p in other}, abs=1e-4)


@pytest.mark.parametrize("factory", [None, "hnsw"])
def test_only_what_changed_is_embedded_and_the_result_is_a_fresh_build(make_model, folder, monkeypatch, factory):
    model, embedded, embed = make_model(passages=None, **SETTINGS), [], EMDR2Retriever.embed_passages
    model.index_passages(folder, factory=factory)
    write_files(
        folder, {"fox.md": FILES["fox.md"].replace("mice", "corn"), "bee.md": "---\ntags: [a, b]\n---\nThe bee."}
    )
    (folder / "owl.txt").unlink()
    (folder / "hr/leave.md").rename(folder / "leave.md")
    with monkeypatch.context() as patch:
        patch.setattr(EMDR2Retriever, "embed_passages", lambda *a: embedded.extend(p.text for p in a[1]) or embed(*a))
        changes, again = model.sync_passages(folder), model.sync_passages(folder)
    assert (changes.added, changes.changed, changes.removed) == (
        ["bee.md", "leave.md"],
        ["fox.md"],
        ["hr/leave.md", "owl.txt"],
    )
    assert embedded == ["The bee.", "The fox eats corn."] and changes.embedded == 2
    assert str(again) == "Documents: 0 added, 0 changed, 0 removed, 0 unreadable. Passages embedded: 0."
    assert (model.index.store.vectors is None) == bool(factory)
    assert_same_index(model, make_model(passages=folder, **SETTINGS))


def test_the_index_equals_a_fresh_one_after_each_kind_of_change(make_model, folder):
    model = make_model(passages=None, **SETTINGS)
    assert model.sync_passages(folder).added == list(FILES)
    edits = [
        {"fox.md": FILES["fox.md"].replace("red", "blue")},
        {"a.md": "# Long\n" + "The eel eats worms. " * 90, "copy/owl.txt": FILES["owl.txt"]},
        {"a.md": "# Long\nThe hen.\n\n" + "The eel eats worms. " * 90},
    ]
    for files, changed in zip(edits, (["fox.md"], [], ["a.md"]), strict=True):
        assert model.sync_passages(write_files(folder, files)).changed == changed
        assert_same_index(model, make_model(passages=folder, **SETTINGS))
    next(model.retriever.passage_tower.parameters()).data *= 2
    assert model.sync_passages(folder).embedded == len(model.index)


def test_an_unreadable_file_and_rows_from_no_file_keep_their_passages(make_model, folder):
    model = make_model(passages=folder)
    model.add_passages([{"id": "typed", "text": "The hen eats corn."}])
    (folder / "hr/leave.md").write_bytes(bytes(range(9)) * 50)
    (folder / "owl.txt").unlink()
    with pytest.raises(InputError, match=r"leave\.md is not text"):
        model.sync_passages(folder, strict=True)
    assert "owl.txt" in model.index.dataset["id"]
    with pytest.warns(UserWarning, match=r"leave\.md is not text"):
        changes = model.sync_passages(folder)
    assert (changes.changed, changes.removed, list(changes.unreadable)) == ([], ["owl.txt"], ["hr/leave.md"])
    assert {"Leave is 240 hours.", "The hen eats corn."} <= set(model.index.dataset["text"])
    assert model.sync_passages(write_files(folder, {"hr/leave.md": "Leave is 300 hours."})).changed == ["hr/leave.md"]
    assert [text for text in model.index.dataset["text"] if "hours" in text] == ["Leave is 300 hours."]


def test_an_empty_or_missing_folder_wipes_nothing(make_model, folder, tmp_path):
    model = make_model(passages=folder)
    before = model.index
    (tmp_path / "empty").mkdir()
    for source in (tmp_path / "empty", tmp_path / "absent", write_files(tmp_path / "broken", {"a.pdf": "no"})):
        with pytest.raises(InputError, match=source.name):
            model.sync_passages(source)
    assert model.index is before


def test_a_table_is_synced_by_its_ids(make_model, tmp_path):
    model, rows = make_model(), [PASSAGES[0] | {"text": "New."}, *PASSAGES[2:]]
    changes = model.sync_passages(write_rows(tmp_path / "rows.jsonl", rows))
    assert (changes.added, changes.changed, changes.removed) == ([], ["fox-home"], ["fox-meal"])
    assert_same_index(model, make_model(passages=rows))


def test_a_file_that_comes_again_is_refused_or_reported(make_model, folder):
    model = make_model(passages=folder)
    with pytest.raises(InputError, match=r"already holds 'fox\.md'"):
        model.add_passages(folder / "fox.md")
    with pytest.raises(InputError, match=r"already holds 'hr/leave\.md'"):
        model.add_passages(folder / "hr/leave.md")
    with pytest.warns(UserWarning, match=r"'leave\.md' is added beside 'hr/leave\.md'.*sync_passages"):
        model.add_passages(write_files(folder.parent, {"leave.md": "Leave is 300 hours."}) / "leave.md")


def test_an_index_records_its_splitting_and_edits_follow_it_or_warn(make_model, folder, tmp_path):
    model = make_model(passages=None)
    model.index_passages(folder, split="never")
    model.save_pretrained(tmp_path / "qa")
    assert json.loads((tmp_path / "qa/index/index.json").read_text())["splitting"]["split"] == "never"
    model = EMDR2ForOpenQA.from_pretrained(tmp_path / "qa")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert model.sync_passages(folder).changed == []
        assert model.sync_passages(folder, split="auto").changed == ["fox.md"]
        model.add_passages(["A row."])
    with pytest.warns(UserWarning, match="mixes two ways of splitting"):
        model.add_passages(["Another."], split="never")


def test_the_command_updates_a_model_or_an_index_and_answers_say_where(make_model, folder, tmp_path, emdr2):
    model, qa, alone = make_model(passages=folder, top_k=9), tmp_path / "qa", tmp_path / "alone"
    model.save_pretrained(qa), model.index.save_pretrained(alone)
    write_files(folder, {"hr/leave.md": "# Rules\n## Leave\nIt is 300 hours."})
    update = ["index", "--update", "--passages", folder]
    assert "1 changed" in emdr2(*update, "--model", qa, "--index-only", "--output-dir", alone).out
    assert "It is 300 hours." in PassageIndex.from_pretrained(alone).dataset["text"]
    assert "0 added, 1 changed, 0 removed" in emdr2(*update, "--model", qa).out
    assert "0 changed" in emdr2(*update, "--output-dir", qa).out
    assert "takes no --factory" in emdr2(*update, "--model", qa, "--factory", "hnsw", status=2).err
    assert "needs the folder of a saved model" in emdr2(*update, status=2).err
    passages = json.loads(emdr2("ask", qa, "Leave?", "--json").out)["passages"]
    assert "hr/leave.md: Leave" in [passage["location"] for passage in passages]
    assert f"  {passages[0]['location']}\n" in emdr2("ask", qa, "Leave?", "--verbose").out


def test_a_damaged_table_keeps_its_rows_and_a_rows_number_displaces_nothing(make_model, folder):
    table = write_rows(folder / "rows.jsonl", [{"text": "One."}])
    model = make_model(passages=folder)
    table.write_text('{"te')
    with pytest.warns(UserWarning, match=r"rows\.jsonl, line 1"):
        assert model.sync_passages(folder).removed == []
    assert model.add_passages(["Typed."]) == ["1"]
    write_rows(table, [{"text": "One."}, {"text": "Two."}])
    assert model.sync_passages(folder).added == ["2"]
    assert [hit.text for hit in model.retrieve("Which?", where={"id": "1"})] == ["Typed."]


def test_the_same_words_under_other_headings_are_no_copy(make_model, tmp_path):
    page = "# Terms\n## Toasters\nSix months.\n## Kettles\nSix months."
    model = make_model(passages=write_files(tmp_path, {"a.md": page, "b.md": page}))
    assert sorted(hit.title for hit in model.retrieve("How long?", 4)) == ["Terms > Kettles", "Terms > Toasters"]
