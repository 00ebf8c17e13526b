"""Keeping an index in step with a folder."""

import json
import multiprocessing
import os
import random
import warnings

import numpy as np
import pytest

from emdr2_hf import EMDR2ForOpenQA, EMDR2Retriever, InputError, PassageIndex, document_readers, load_passages
from emdr2_hf.data import folders
from emdr2_hf.data.documents import markdown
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


@pytest.fixture
def parsed(monkeypatch):
    """The names of the Markdown files that are parsed."""
    names, read = [], markdown.read_markdown
    monkeypatch.setattr(markdown, "read_markdown", lambda path: names.append(path.name) or read(path))
    return names


def test_an_update_parses_only_what_changed_though_it_keeps_its_size_and_time(make_model, folder, parsed, tmp_path):
    write_files(folder, {"0.txt": "Hi.", "stock.jsonl": '{"text": "The hen eats corn.", "team": "farm"}'})
    make_model(passages=folder, **SETTINGS).save_pretrained(tmp_path / "qa")
    before = (page := folder / "hr/leave.md").stat()
    page.write_text("Leave is 420 hours.")
    os.utime(page, ns=(before.st_atime_ns, before.st_mtime_ns))
    model = EMDR2ForOpenQA.from_pretrained(tmp_path / "qa")
    parsed.clear()
    changes = model.sync_passages()
    assert (parsed, changes.changed, changes.embedded) == (["leave.md"], ["hr/leave.md"], 1)
    assert "Read 5 documents and 1 table" in changes.account
    assert_same_index(model, make_model(passages=folder, **SETTINGS))


@pytest.mark.parametrize("change", ["a removed passage", "another limit", "another way", "a plug-in"])
def test_an_unchanged_file_is_read_again_where_it_would_now_give_other_passages(
    make_model, folder, monkeypatch, change
):
    write_files(folder, {"eel.md": "The eel eats worms. " * 30})
    model, settings, options = make_model(passages=folder, **SETTINGS), dict(SETTINGS), {}
    if change == "a removed passage":
        model.remove_passages("fox.md#1")
    elif change == "another limit":
        model.config.reader_max_length = settings["reader_max_length"] = 100
    elif change == "another way":
        options = {"split": "never"}
    else:
        monkeypatch.setitem(document_readers._entries, ".md", lambda path: path.read_text().replace("eel", "owl"))
    assert model.sync_passages(**options).changed
    fresh = make_model(passages=None, **settings)
    fresh.index_passages(folder, **options)
    assert_same_index(model, fresh)


def test_a_damaged_file_that_is_mended_is_read_again(make_model, folder):
    model = make_model(passages=write_files(folder, {"a.ipynb": notebook("The ant.")}), **SETTINGS)
    for content, unreadable in (("{", ["a.ipynb"]), ("{", ["a.ipynb"]), (notebook("The bee."), [])):
        with warnings.catch_warnings(action="ignore"):
            assert list(model.sync_passages(write_files(folder, {"a.ipynb": content})).unreadable) == unreadable
    assert_same_index(model, make_model(passages=folder, **SETTINGS))


def test_a_file_that_was_another_while_it_was_read_is_read_again(make_model, folder, monkeypatch):
    page, read = folder / "hr/leave.md", markdown.read_markdown
    with monkeypatch.context() as patch:
        patch.setattr(markdown, "read_markdown", lambda path: page.write_text("Leave is gone.") and read(path))
        model = make_model(passages=write_files(folder, {"0.txt": "Hi."}), **SETTINGS)
    assert model.sync_passages(write_files(folder, FILES)).changed == ["hr/leave.md"]


def test_a_file_that_was_removed_and_added_in_another_version_is_read_again(make_model, folder):
    model = make_model(passages=write_files(folder, {"0.txt": "Hi."}), **SETTINGS)
    (page := folder / "owl.txt").unlink()
    model.sync_passages(page, allow_removal=True)
    page.write_text("The owl has left.")
    model.add_passages(page)
    assert model.sync_passages(write_files(folder, FILES)).changed == ["owl.txt"]


def notebook(text):
    return json.dumps({"cells": [{"cell_type": "markdown", "source": text}], "metadata": {}, "nbformat": 4})


def test_random_edits_leave_the_index_of_a_fresh_build(make_model, folder):
    texts = [*FILES.values(), "---\nteam: farm\n---\nSee [the owl](owl.txt).", "# Long\n" + "The eel eats. " * 90]
    model, choose = make_model(passages=folder, **SETTINGS), random.Random(0).choice
    for _ in range(12):
        path = folder / choose(["a.md", "hr/b.md", "hr.md", "zoo/c.txt", "fox.md"])
        if path.exists() and choose([True, False]):
            path.unlink()
        else:
            write_files(folder, {path.relative_to(folder).as_posix(): choose(texts)})
        model.sync_passages(allow_removal=True)
        assert_same_index(model, make_model(passages=folder, **SETTINGS))


def test_all_cores_read_what_one_does(folder, monkeypatch):
    write_files(folder, {"bad.ipynb": "{", "odd.md": "---\n: [\n---\nThe ant."})
    monkeypatch.chdir(folder.parent)
    found, children = [], set(multiprocessing.active_children())
    for least in (1000, 1):
        monkeypatch.setattr(folders, "_FILES_FOR_ALL_CORES", least)
        with pytest.warns(UserWarning, match="bad.ipynb") as caught:
            found.append((load_passages("handbook").to_list(), [str(warning.message) for warning in caught]))
    assert found[0] == found[1] and set(multiprocessing.active_children()) <= children


def test_an_update_writes_the_weights_again_only_if_they_have_changed(make_model, folder, tmp_path, emdr2):
    make_model(passages=folder, **SETTINGS).save_pretrained(saved := tmp_path / "qa")
    (link := tmp_path / "link").hardlink_to(weights := saved / "model.safetensors")
    write_files(folder, {"owl.txt": "The owl has left."})
    emdr2("index", "--update", "--model", saved)
    model = EMDR2ForOpenQA.from_pretrained(saved)
    assert weights.samefile(link) and "The owl has left." in model.index.dataset["text"]
    head = model.reader.seq2seq.lm_head.weight
    head.data[3, 1] += 1
    model.save_pretrained(saved)
    assert EMDR2ForOpenQA.from_pretrained(saved).reader.seq2seq.lm_head.weight.equal(head)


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
