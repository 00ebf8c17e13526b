"""What a folder gives, what it leaves out, and the account of both."""

import json
import os
import shutil
import subprocess

import pytest

from emdr2_hf import InputError, load_passages, load_questions
from tiny import PASSAGES, QUESTIONS, write_files, write_rows


def ids(folder, **options):
    return list(load_passages(folder, **options)["id"])


def test_a_link_is_followed_only_to_what_is_read_anyway(tmp_path):
    files = {"a.md": "Open.", ".env": "KEY=1", ".ssh/key.txt": "Key.", "notes.md": "Mine.", ".gitignore": "notes.md"}
    folder = write_files(tmp_path / "docs", files)
    write_files(tmp_path, {"outside.md": "Outside.", "share/b.md": "Shared.", "rows.jsonl": '{"text": "A row."}'})
    targets = ["a.md", ".env", ".ssh/key.txt", "notes.md", "../outside.md", "1.md"]
    for number, target in enumerate(targets):
        (folder / f"{number}.md").symlink_to(target)
    (folder / "share").symlink_to("../share"), (folder / "rows.jsonl").symlink_to("../rows.jsonl")
    (tmp_path / "alias").symlink_to("docs")
    for way_in in (folder, tmp_path / "alias"):
        with pytest.warns(UserWarning, match="6 entries linked to a file that is outside the folder or left out"):
            assert ids(way_in) == ["0.md", "a.md"]


def test_installed_packages_and_saved_models_stay_out(tmp_path):
    marks = ["env/pyvenv.cfg", "conda/conda-meta/history", "target/CACHEDIR.TAG", "qa/question_tokenizer/vocab"]
    tools = ["web/node_modules/x", "venv", "lib/site-packages", "a.egg-info", "env", "conda", "target", "qa"]
    pages = [f"{name}/README.md" for name in (*tools, "environment")]
    with pytest.warns(UserWarning, match="7 entries of installed packages or caches"):
        assert ids(write_files(tmp_path, dict.fromkeys([*marks, *pages], "Text."))) == ["environment/README.md"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("root", [".", "docs", "docs/api"])
def test_the_files_that_are_read_are_those_that_git_does_not_ignore(tmp_path, root):
    rules = {
        ".gitignore": "\ufeff# Private\r\n*.secret.md\r\n/top.md\r\nbuild/\r\ndocs/hr/*\r\n!docs/hr/open.md\r\n!\r\n",
        "docs/.gitignore": "!ok.secret.md\n**/old/*.md\n/a.md\ndraft-?.md \n\\#x.md\n!build/kept.md\n",
    }
    folders = ["", "docs/", "docs/hr/", "docs/api/", "docs/api/old/", "docs/build/"]
    names = ["a", "top", "open", "kept", "x.secret", "ok.secret", "draft-1", "draft-10", "#x"]
    write_files(tmp_path, rules | {f"{folder}{name}.md": "Text." for folder in folders for name in names})
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore", "*.md"]
    listed = subprocess.run(command, cwd=tmp_path / root, check=True, capture_output=True, text=True).stdout
    assert sorted(ids(tmp_path / root)) == sorted(listed.splitlines())


def test_a_folder_that_is_named_is_read_though_its_repository_ignores_it(tmp_path):
    write_files(tmp_path, {".git/HEAD": "", ".gitignore": "data/\n*.txt", "data/in/a.txt": "Text."})
    assert ids(tmp_path / "data/in") == ["a.txt"]
    write_files(tmp_path, {".gitignore": "*.txt"})
    with pytest.raises(InputError, match=r"(?s)No passages found.*the pattern '!\*' in exclude"):
        load_passages(tmp_path / "data")
    assert ids(tmp_path / "data", exclude=["!*"]) == ["in/a.txt"]


@pytest.mark.parametrize("pattern", ["hr [old]", "hr*/", "./hr*", "docs/hr [old]/", "{docs}/hr [old]", "pay.*"])
def test_users_exclude_by_pattern_or_by_path(tmp_path, monkeypatch, pattern):
    folder = write_files(tmp_path / "docs", {"a.md": "Open.", "hr [old]/pay.md": "Private."})
    monkeypatch.chdir(folder if pattern == "hr [old]" else tmp_path)
    assert ids(folder, exclude=pattern.format(docs=folder)) == ["a.md"]


def test_settings_and_private_columns_do_not_become_passages(tmp_path):
    tickets = "id,title,body,category,email,salary\nt,Hello,It broke.,bugs,kim@example.com,9000\n"
    files = {
        "a.md": "---\ntags: [hr]\npassword: hunter2\n---\nOpen.",
        "config.json": json.dumps({"content": "./src/**", "password": "hunter2"}),
        "rows.jsonl": json.dumps({"id": "r", "text": "A row.", "shelf": 3, "API_KEY": "k", "raw": {"user": "kim"}}),
        "tickets.csv": tickets,
    }
    with pytest.warns(UserWarning, match=r"(?s)one JSON record.*config\.json.*5 columns that may be private"):
        passages = load_passages(write_files(tmp_path, files))
    assert list(passages["id"]) == ["r", "t", "a.md"]
    assert {*passages.column_names} == {"id", "title", "text", "shelf", "file", "category", "tags", "doc_outline"}
    assert "salary" in load_passages(tmp_path, columns={"text": "body"}).column_names
    assert "salary" in load_passages(tmp_path / "tickets.csv").column_names
    assert "password" not in load_passages(tmp_path, columns={"text": "body"}).column_names


def test_names_that_are_not_utf8_are_read_and_stay_apart(tmp_path, saved, emdr2):
    names = [os.fsdecode(name) for name in (b"caf\xe9.md", b"caf\xe8.md", b"\xe9t\xe9/a.md", b"\xe9.png", b"\xe9.pdf")]
    folder = write_files(tmp_path / os.fsdecode(b"d\xe9"), dict.fromkeys(names, "Text."))
    write_rows(folder / os.fsdecode(b"\xe9.jsonl"), PASSAGES[:1])
    assert ids(folder) == ["fox-home", r"caf\xe8.md", r"caf\xe9.md", r"\xe9t\xe9/a.md"]
    assert r"\xe9.png" in emdr2("index", "--model", saved, "--output-dir", saved, "--passages", folder).out
    (folder / names[0]).write_text("")
    assert "0 removed, 2 unreadable" in emdr2("index", "--update", "--model", saved).out


@pytest.mark.parametrize(
    "broken",
    [
        '{"text": "Half.", "extra": 1}\n{"te',
        '{"text": "Half.", "extra": 1}\n{"text": ""}',
        '{"text": "Half.", "extra": 1}\n{"id": "fox-home", "text": "Twice."}',
        '{"text": "Half.", "extra": 1}\n[[1]]',
        "\0\1\2\3" * 50,
    ],
)
def test_one_broken_table_does_not_stop_a_folder_of_tables(tmp_path, broken):
    write_rows(tmp_path / "a.jsonl", PASSAGES[:2]), write_rows(tmp_path / "c.jsonl", PASSAGES[2:])
    (tmp_path / "b.jsonl").write_text(broken)
    with pytest.warns(UserWarning, match=r"(?s)1 entry that cannot be read.*b\.jsonl"):
        passages = load_passages(tmp_path)
    assert list(passages["text"]) == [row["text"] for row in PASSAGES] and "extra" not in passages.column_names
    with pytest.raises(InputError, match=r"b\.jsonl"):
        load_passages(tmp_path, strict=True)


@pytest.mark.parametrize("batch_rows", [1, 5000])
@pytest.mark.parametrize(
    ("values", "held"),
    [
        ([[1], 2], [["1"], ["2"]]),
        ([True, 2], ["true", "2"]),
        ([["a"], [1]], [["a"], ["1"]]),
        ([2**70, 1], [str(2**70), "1"]),
        (["a", 1], ["a", "1"]),
        (["\ud800", 1], ["\\ud800", "1"]),
    ],
)
def test_a_column_whose_type_differs_between_tables_is_held_as_text(tmp_path, monkeypatch, batch_rows, values, held):
    monkeypatch.setattr("emdr2_hf.data.tables.arrow.BATCH_ROWS", batch_rows)
    for number, value in enumerate(values):
        write_rows(tmp_path / f"{number}.jsonl", [{"text": "A row.", "shelf": value}])
    assert list(load_passages(tmp_path, strict=True)["shelf"]) == held


def test_secrets_are_told_from_words_that_look_like_them(tmp_path):
    names = ["pwd", "github_token", "Authorization", "client_secret", "secretary", "tokens"]
    write_rows(tmp_path / "rows.jsonl", [{"text": "A row."} | dict.fromkeys(names, "x")])
    assert {*load_passages(tmp_path).column_names} & {*names} == {"secretary", "tokens"}


def test_a_folder_of_questions_is_read_whole_or_not_at_all(tmp_path):
    write_rows(tmp_path / "a.jsonl", QUESTIONS[:2])
    assert len(load_questions(write_files(tmp_path, {".gitignore": "*.jsonl"}))) == 2
    with pytest.raises(InputError, match=r"b\.jsonl"):
        load_questions(write_files(tmp_path, {"b.jsonl": "{"}))
