"""An index remembers its sources, and a sync loses nothing that it was not meant to."""

import json
import shutil
import warnings

import pytest

from emdr2_hf import EMDR2ForOpenQA, InputError, load_passages
from emdr2_hf.data.tables.arrow import read_table, write_tables
from tiny import write_files, write_rows

FILES = {
    "README.md": "The fox lives in the wood.",
    "a.md": "The owl lives in the barn.",
    "b.md": "The yak eats grass.",
    "hr/leave.md": "Leave is 240 hours.",
    "hr/pay.md": "Pay comes monthly.",
    "rows.csv": "id,text\nr1,The hen eats corn.\nr2,The eel eats worms.\n",
}
WIKI = {"README.md": "The bee makes honey.", "c.md": "The cow gives milk."}


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "docs", FILES)


def texts(model):
    return dict(zip(model.index.dataset["id"], model.index.dataset["text"], strict=True))


def reloaded(model, folder):
    model.save_pretrained(folder)
    return EMDR2ForOpenQA.from_pretrained(folder)


def as_downloaded(model, folder):
    model.save_pretrained(folder)
    (folder / "index/sources.json").unlink()
    return EMDR2ForOpenQA.from_pretrained(folder)


def as_released(model, folder):
    """Indexes of format 2 do not note their sources."""
    model.save_pretrained(folder)
    file = folder / "index/passages.arrow"
    table = read_table(file)
    table = table.replace_schema_metadata({"splitting": table.schema.metadata[b"splitting"]})
    file.unlink(), (folder / "index/sources.json").unlink()
    write_tables(file, [table], table.schema)
    return EMDR2ForOpenQA.from_pretrained(folder)


def relink(path, target):
    path.rename(path.parent.parent / "elsewhere")
    path.symlink_to(target)


HARM = {
    "a renamed header": ("rows.csv", lambda path: path.write_text(FILES["rows.csv"].replace("text", "words"))),
    "no header": ("rows.csv", lambda path: path.write_text(FILES["rows.csv"].partition("\n")[2])),
    "only a header": ("rows.csv", lambda path: path.write_text("id,text\n")),
    "a torn row": ("rows.csv", lambda path: path.write_text('id,text\nr1,New.\nr2,"The')),
    "an empty table": ("rows.csv", lambda path: path.write_text("")),
    "an empty document": ("a.md", lambda path: path.write_text("")),
    "an unmounted table": ("rows.csv", lambda path: relink(path, "nowhere")),
    "an unmounted subfolder": ("hr", lambda path: relink(path, "nowhere")),
    "a linked subfolder": ("hr", lambda path: relink(path, "../elsewhere")),
}


@pytest.mark.parametrize("harm", HARM)
def test_what_has_come_to_harm_keeps_its_passages(make_model, folder, harm):
    model, (name, damage) = make_model(passages=folder), HARM[harm]
    before = texts(model)
    damage(folder / name)
    (folder / "b.md").write_text("The yak eats hay.")
    with pytest.raises(InputError, match=name):
        model.sync_passages(folder, strict=True)
    assert texts(model) == before
    with pytest.warns(UserWarning, match=name):
        changes = model.sync_passages(folder, allow_removal=True)
    assert (changes.changed, list(changes.unreadable)) == (["b.md"], [name])
    assert list(texts(model).items()) == list((before | {"b.md": "The yak eats hay."}).items())


@pytest.mark.parametrize("harm", [harm for harm, (name, _) in HARM.items() if name == "rows.csv"])
def test_a_table_that_is_the_whole_source_is_not_replaced_by_its_ruin(make_model, folder, harm):
    model = make_model(passages=folder / "rows.csv")
    before = model.index
    HARM[harm][1](folder / "rows.csv")
    for source in (folder / "rows.csv", None):
        with pytest.raises(InputError, match=r"rows\.csv"):
            model.sync_passages(source)
    assert model.index is before


def test_a_broken_table_keeps_rows_that_name_files_of_their_own(make_model, folder):
    table = write_rows(folder / "more.jsonl", [{"id": "m", "text": "The elk.", "file": "elk.pdf"}])
    model = make_model(passages=folder)
    table.write_text("{")
    assert model.sync_passages(folder).removed == []
    assert model.retrieve("The elk?", where={"file": "elk.pdf"})[0].id == "m"


def test_columns_exclusions_and_splitting_are_remembered(make_model, folder, tmp_path):
    write_files(folder, {"rows.csv": "id,prose\nr1,The hen.\n", "a.md": "# A\n## One\nSo.\n## Two\nAnd so."})
    model = make_model(passages=None)
    model.index_passages(folder, columns={"text": "prose"}, exclude=["hr/"], split="never")
    model = reloaded(model, tmp_path / "qa")
    write_files(folder, {"rows.csv": "id,prose\nr1,The cock.\n"})
    changes = model.sync_passages()
    assert (changes.added, changes.changed, changes.removed) == ([], ["r1"], [])
    changes = model.sync_passages(folder, exclude=["b.md"])
    assert (changes.added, changes.removed) == ([], ["b.md"])
    assert model.sync_passages(exclude=["!hr/"]).added == ["hr/leave.md", "hr/pay.md"]


@pytest.mark.parametrize("opened", [reloaded, as_downloaded, as_released])
@pytest.mark.parametrize(
    ("part", "changed", "removed"),
    [("a.md", ["a.md"], []), ("hr", ["hr/leave.md"], ["hr/pay.md"]), ("rows.csv", ["r1"], ["r2"])],
)
def test_naming_a_part_of_a_folder_changes_only_that(make_model, folder, tmp_path, opened, part, changed, removed):
    model = opened(make_model(passages=folder), tmp_path / "qa")
    write_files(folder, dict.fromkeys(("a.md", "b.md", "hr/leave.md"), "New.") | {"rows.csv": "id,text\nr1,New.\n"})
    (folder / "hr/pay.md").unlink()
    changes = model.sync_passages(folder / part)
    assert (changes.added, changes.changed, changes.removed) == ([], changed, removed)
    model.sync_passages(folder, allow_removal=True)
    assert model.index.store.corpus.table.equals(make_model(passages=folder).index.store.corpus.table)


def test_each_source_is_followed_apart_and_all_together(make_model, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wiki = write_files(tmp_path / "wiki", WIKI)
    one, two = (write_rows(tmp_path / f"{name}.jsonl", [{"text": name}]) for name in ("One", "Two"))
    model = make_model(passages="docs")
    assert model.sync_passages("wiki").added == ["wiki/README.md", "c.md"]
    assert model.add_passages(one) + model.sync_passages(two).added == ["0", "1"]
    model.add_passages([{"id": "typed", "text": "By hand."}])
    model, before = reloaded(model, tmp_path / "qa"), texts(model)
    monkeypatch.chdir(wiki)
    assert model.sync_passages().embedded == 0
    assert list(texts(model).items()) == list(before.items())

    write_files(wiki, {"README.md": "The bee stings."}), (folder / "a.md").unlink()
    write_rows(one, [{"text": "One"}, {"text": "One more"}])
    changes = model.sync_passages(".")
    assert (changes.changed, changes.removed) == (["wiki/README.md"], [])
    changes = model.sync_passages()
    assert (changes.added, changes.changed, changes.removed) == (["2"], [], ["a.md"])
    assert {"By hand.", "Two", FILES["README.md"]} <= set(texts(model).values())


def test_a_missing_source_stays_until_it_is_found_or_given_up(make_model, folder, tmp_path):
    model = make_model(passages=None)
    model.index_passages(folder, exclude=["b.md"])
    model.add_passages(write_files(tmp_path / "wiki", {"c.md": WIKI["c.md"]}))
    before, moved = texts(model), folder.rename(tmp_path / "moved")
    with pytest.warns(UserWarning, match="stay as they were"):
        assert list(model.sync_passages(allow_removal=True).unreadable) == [str(folder)]
    with pytest.raises(InputError, match="name its new place"):
        model.sync_passages(strict=True)
    assert texts(model) == before
    assert model.sync_passages(write_files(moved, {"a.md": "New."})).changed == ["a.md"]
    assert model.sync_passages(strict=True).embedded == 0 and len(model.index) == len(before)
    shutil.rmtree(tmp_path / "wiki")
    with pytest.raises(InputError, match="--allow-removal"):
        model.sync_passages(tmp_path / "wiki")
    assert model.sync_passages(tmp_path / "wiki", allow_removal=True).removed == ["c.md"]
    assert not model.sync_passages().unreadable


def test_a_stranger_with_the_same_names_does_not_pass_for_a_missing_source(make_model, tmp_path):
    model = make_model(passages=write_files(tmp_path / "wiki", WIKI))
    shutil.rmtree(tmp_path / "wiki")
    changes = model.sync_passages(write_files(tmp_path / "other", {name: f"Not {name}." for name in WIKI}))
    assert (changes.added, changes.changed, changes.removed) == (["other/README.md", "other/c.md"], [], [])


def test_a_folder_around_a_source_does_not_read_it_twice(make_model, folder):
    model = make_model(passages=None)
    model.index_passages(folder / "hr", exclude=["pay.md"])
    changes = model.sync_passages(write_files(folder, {"hr/leave.md": "New."}))
    assert changes.changed == ["leave.md"]
    assert sorted(texts(model)) == ["README.md", "a.md", "b.md", "leave.md", "r1", "r2"]


def test_a_file_that_the_folder_ignores_stays_if_it_was_added_by_name(make_model, folder):
    model = make_model(passages=write_files(folder, {".gitignore": "b.md"}))
    with pytest.raises(InputError, match=r"excluded by \.gitignore"):
        model.sync_passages(folder / "b.md")
    model.add_passages(folder / "b.md")
    changes = model.sync_passages(write_files(folder, {"b.md": "New."}))
    assert (changes.changed, changes.removed) == (["b.md"], [])


def test_a_second_table_does_not_take_the_first_ones_ids(make_model, folder, tmp_path):
    model = make_model(passages=folder / "rows.csv")
    with pytest.raises(InputError, match=r"'r1' in .*other\.jsonl belongs to a passage from elsewhere"):
        model.sync_passages(write_rows(tmp_path / "other.jsonl", [{"id": "r1", "text": "Another."}]))


def test_rows_in_memory_replace_the_rows_and_leave_the_files(make_model, folder):
    model = make_model(passages=["One.", "Two.", "Three."])
    model.sync_passages(folder)
    changes = model.sync_passages(["One.", "Four."])
    assert (changes.added, changes.changed, changes.removed) == ([], ["1"], ["2"])
    with pytest.warns(UserWarning, match="does not know where some of its passages came from"):
        model.sync_passages()


def test_rows_that_were_loaded_first_are_recognised_in_their_folder(make_model, folder):
    model = make_model(passages=load_passages(folder))
    with pytest.raises(InputError, match="Name the source once"):
        model.sync_passages()
    (folder / "a.md").unlink()
    assert model.sync_passages(folder).removed == ["a.md"]
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert model.sync_passages().embedded == 0


def test_exclusions_that_were_not_published_must_be_given_again(make_model, folder, tmp_path):
    model = make_model(passages=None)
    model.index_passages(folder, exclude=["pay.md"])
    model = as_downloaded(model, tmp_path / "qa")
    with pytest.raises(InputError, match="Give them again"):
        model.sync_passages(folder)
    assert model.sync_passages(folder, exclude=["pay.md"]).added == []


def test_a_large_removal_is_listed_and_refused_but_a_move_is_none(make_model, folder, tmp_path, emdr2):
    make_model(passages=folder).save_pretrained(qa := tmp_path / "qa")
    shutil.copytree(folder.rename(tmp_path / "all"), folder / "2026")
    assert "5 added, 2 changed, 5 removed" in emdr2("index", "--update", "--model", qa).out
    shutil.rmtree(folder)
    write_files(folder, {"NOT_MOUNTED.txt": "Call IT."})
    said = emdr2("index", "--update", "--model", qa, status=2).err
    assert "remove 7 of the 7 documents" in said and "  2026/hr/pay.md\n" in said and "--allow-removal" in said
    assert len(EMDR2ForOpenQA.from_pretrained(qa).index) == 7
    assert "7 removed" in emdr2("index", "--update", "--model", qa, "--allow-removal").out


def test_the_commands_remember_their_flags_and_keep_paths_in_one_file(saved, folder, tmp_path, emdr2, train):
    write_files(folder, {"rows.csv": "id,prose\nr1,The hen.\n", "logo.png": "x", "art/a plot.png": "x"})
    write_files(folder, {"b.md": (folder / "b.md").read_text() + " ![](art/a%20plot.png)"})
    flags = ["--passages", folder, "--passage-columns", "text=prose", "--exclude", folder / "hr"]
    printed = emdr2("index", "--model", saved, "--output-dir", tmp_path / "qa", *flags)
    assert printed.out.splitlines()[:-1] == [
        f"Read 3 documents and 1 table of passages in {folder}. Left out:",
        "  1 entry in a format that has no reader: logo.png",
        "  1 entry excluded by your patterns: hr",
    ]
    train(" ".join(map(str, flags)), passages=False)
    write_files(folder, {"rows.csv": "id,prose\nr1,The cock.\n"})
    for qa in (tmp_path / "qa", tmp_path / "run"):
        assert "0 added, 1 changed, 0 removed" in emdr2("index", "--update", "--model", qa).out
        assert [path.name for path in qa.glob("index/*") if bytes(folder) in path.read_bytes()] == ["sources.json"]
        assert json.loads((qa / "index/sources.json").read_text())["origins"][0]["place"] == str(folder)


def test_an_earlier_index_of_two_folders_keeps_both(make_model, folder, tmp_path):
    model, wiki = make_model(passages=folder), write_files(tmp_path / "wiki", {"c.md": WIKI["c.md"]})
    model.add_passages(wiki)
    model = as_released(model, tmp_path / "qa")
    (folder / "b.md").unlink()
    assert model.sync_passages(write_files(folder, {"hr/new.md": "New."}) / "hr/new.md").added == ["hr/new.md"]
    assert model.sync_passages(folder).removed == ["b.md"]
    assert model.sync_passages(write_files(wiki, {"c.md": "New."})).changed == ["c.md"]


def test_an_earlier_index_finds_a_folder_that_was_unmounted_when_first_named(make_model, folder, tmp_path):
    model = as_released(make_model(passages=folder), tmp_path / "qa")
    before, away = texts(model), folder.rename(tmp_path / "away")
    assert model.sync_passages(write_files(folder, {"NOT_MOUNTED.txt": "Call IT."})).removed == []
    shutil.rmtree(folder), away.rename(folder)
    assert model.sync_passages(folder).removed == ["NOT_MOUNTED.txt"]
    assert texts(model) == before


@pytest.mark.parametrize("source", [".", "rows.csv"])
def test_an_earlier_table_is_not_added_again_as_a_document(make_model, tmp_path, source):
    folder = write_files(tmp_path / "docs", {"rows.csv": FILES["rows.csv"].replace("text", "prose")})
    model, columns = make_model(passages=None), {"text": "prose"}
    model.index_passages(folder / source, columns=columns)
    model = as_released(model, tmp_path / "qa")
    with pytest.raises(InputError, match="has no text column"):
        model.sync_passages(folder / source)
    assert model.sync_passages(folder / source, columns=columns).embedded == 0


@pytest.mark.parametrize("opened", [as_downloaded, as_released])
def test_a_folder_is_recognised_by_one_file_and_a_lone_file_as_itself(make_model, tmp_path, opened):
    wiki = write_files(tmp_path / "wiki", WIKI)
    model = opened(make_model(passages=wiki), tmp_path / "qa")
    (wiki / "c.md").unlink()
    changes = model.sync_passages(write_files(wiki, {"d.md": "New."}))
    assert (changes.added, changes.removed) == (["d.md"], ["c.md"])

    model = opened(make_model(passages=wiki / "d.md"), tmp_path / "lone")
    model.sync_passages(wiki / "d.md")
    write_files(wiki, {"d.md": "Newer."})
    model.sync_passages()
    assert texts(model) == {"d.md": "Newer."}


def test_a_part_of_a_folder_that_has_moved_is_not_added_again(make_model, folder, tmp_path):
    model = make_model(passages=folder)
    changes = model.sync_passages(write_files(folder.rename(tmp_path / "moved"), {"b.md": "New."}) / "b.md")
    assert (changes.added, changes.changed) == ([], ["b.md"])


@pytest.mark.parametrize("name", ["before.jsonl", "then.jsonl"])
def test_a_new_table_in_a_folder_does_not_displace_rows_with_its_ids(make_model, folder, name):
    model = make_model(passages=folder)
    before, table = texts(model), write_rows(folder / name, [{"id": "r1", "text": "Another."}])
    with pytest.raises(InputError, match="the id 'r1' belongs to a passage of another file"):
        model.sync_passages(table)
    assert name in model.sync_passages().unreadable
    assert texts(model) == before


def test_tables_that_share_a_document_are_synced_apart(make_model, folder):
    for name in "xy":
        write_rows(folder / f"{name}.jsonl", [{"id": name, "text": name, "doc_id": "both"}])
    model = make_model(passages=folder)
    before = texts(model)
    model.sync_passages(folder / "x.jsonl")
    assert texts(model) == before


def test_a_file_that_is_added_from_an_indexed_folder_is_a_part_of_it(make_model, folder):
    model = make_model(passages=folder)
    write_files(folder, {"hr/new.md": "New.", "more.csv": "id,text\nm,More.\n"})
    assert model.add_passages(folder / "hr/new.md") + model.add_passages(folder / "more.csv") == ["hr/new.md", "m"]
    assert model.sync_passages(folder / "hr").added == []
    changes = model.sync_passages(write_files(folder, {"more.csv": ""}))
    assert (changes.removed, list(changes.unreadable)) == ([], ["more.csv"])


def test_what_is_wholly_deleted_or_ignored_goes_once_that_is_confirmed(make_model, folder, tmp_path):
    model, wiki = make_model(passages=folder), write_files(tmp_path / "wiki", {"c.md": WIKI["c.md"]})
    model.add_passages(wiki)
    write_files(wiki, {".gitignore": "*"})
    (folder / "hr/leave.md").unlink(), (folder / "hr/pay.md").unlink()
    for source, removed in ((wiki, ["c.md"]), (folder / "hr", ["hr/leave.md", "hr/pay.md"])):
        with pytest.raises(InputError, match="--allow-removal"):
            model.sync_passages(source)
        assert model.sync_passages(source, allow_removal=True).removed == removed
    with pytest.raises(InputError, match="No passages found"):
        model.sync_passages(write_files(folder, {"a.md": ""}) / "a.md", allow_removal=True)


def test_a_sync_joins_columns_of_different_types(make_model, folder, tmp_path):
    table = write_rows(folder / "x.jsonl", [{"id": "x", "text": "X.", "year": 2020, "embeddings": [0.5]}])
    model = make_model(passages=write_files(folder, {"a.md": "---\nyear: 2020\n---\nA."}))
    assert model.sync_passages(table).changed == []
    model.sync_passages(write_rows(tmp_path / "y.jsonl", [{"id": "y", "text": "Y.", "year": [2020, 2021]}]))
    assert sorted(hit.id for hit in model.retrieve("When?", where={"year": 2020})) == ["a.md", "x", "y"]
