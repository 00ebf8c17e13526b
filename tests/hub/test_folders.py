"""A folder is always one whole model, and only its own files are touched."""

import copy
import os
import shutil
import signal

import numpy as np
import pytest
import torch
import transformers

import tiny
from emdr2_hf import EMDR2ForOpenQA, InputError, PassageIndex
from emdr2_hf.modeling import loading
from processes import COMMAND, Child
from tiny import PASSAGES


def changed(model):
    """Another model in every file: its settings, its weights and its passages."""
    other = copy.deepcopy(model)
    other.config.top_k = 2
    for weight in other.parameters():
        weight.data.mul_(2)
    other.index_passages(PASSAGES[:7])
    return other


def traits(model):
    return model.config.top_k, float(model.reader.seq2seq.lm_head.weight.detach().sum()), len(model.index)


def names(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_other_files_stay_and_those_of_the_last_save_go(make_model, tmp_path):
    theirs = {"model_best.safetensors", "model.best.safetensors", "my_tokenizer/vocab.txt", "index/notes.txt"}
    for name in theirs:
        (tmp_path / "qa" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "qa" / name).write_text("mine")
    first, last = make_model("bert", passages=None), make_model()
    first.index_passages(PASSAGES, factory="hnsw")
    first.save_pretrained(tmp_path / "qa", max_shard_size="20KB")
    first.save_pretrained(tmp_path / "qa", max_shard_size="20KB", variant="v-1")
    assert EMDR2ForOpenQA.from_pretrained(tmp_path / "qa", variant="v-1").answer("Why?") == first.answer("Why?")
    for name in ("qa", "fresh"):
        last.save_pretrained(tmp_path / name)
    assert names(tmp_path / "qa") == names(tmp_path / "fresh") | theirs
    assert not (tmp_path / "qa/passage_tokenizer").exists()


def test_a_save_does_not_reach_through_a_link(model, saved, tmp_path):
    (saved / "index").symlink_to((saved / "index").rename(tmp_path / "shared"))
    changed(model).save_pretrained(saved)
    assert (len(PassageIndex.from_pretrained(tmp_path / "shared")), len(PassageIndex.from_pretrained(saved))) == (12, 7)


@pytest.mark.parametrize("detach", [False, True])
def test_passages_that_were_dropped_do_not_come_back(model, saved, detach):
    if detach:
        model.index = None
    with pytest.warns(UserWarning, match="saved without an index"):
        model.save_pretrained(saved, with_index=None if detach else False)
    assert EMDR2ForOpenQA.from_pretrained(saved).index is None
    assert not (saved / "index").exists()


def test_an_index_that_was_only_not_loaded_stays_and_is_not_copied(saved):
    before = (saved / "index/embeddings.npy").stat().st_ino
    EMDR2ForOpenQA.from_pretrained(saved, index=False, top_k=5).save_pretrained(saved)
    assert len(EMDR2ForOpenQA.from_pretrained(saved).retrieve("Why?")) == 5
    assert (saved / "index/embeddings.npy").stat().st_ino == before


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.add_passages(["The new one."]),
        lambda m: m.reader.seq2seq.lm_head.weight.data.mul_(2),
        lambda m: setattr(m.generation_config, "num_beams", 2),
    ],
)
def test_a_save_over_another_copys_changes_is_refused(saved, change):
    first, second = (EMDR2ForOpenQA.from_pretrained(saved) for _ in range(2))
    second.save_pretrained(saved)  # this changes nothing
    change(first)
    first.save_pretrained(saved)
    first.save_pretrained(saved)
    with pytest.raises(InputError, match=r"has changed .* overwrite=True"):
        second.save_pretrained(saved)
    assert traits(EMDR2ForOpenQA.from_pretrained(saved)) == traits(first)
    second.save_pretrained(saved, overwrite=True)
    assert traits(EMDR2ForOpenQA.from_pretrained(saved)) == traits(second)


@pytest.mark.parametrize(
    "write", [lambda m, path: m.refresh_index(path=path), lambda m, path: m.index.save_pretrained(path)]
)
def test_a_models_own_change_to_its_folders_index_is_no_conflict(saved, write):
    model = EMDR2ForOpenQA.from_pretrained(saved)
    model.remove_passages("fox-meal")
    write(model, saved / "index")
    model.remove_passages("fox-home")
    model.save_pretrained(saved)
    assert len(EMDR2ForOpenQA.from_pretrained(saved).index) == 10


def test_an_index_built_into_the_folder_outlasts_the_next_save_without_one(model, tmp_path):
    model.index_passages(PASSAGES[:4], path=tmp_path / "index")
    model.save_pretrained(tmp_path, with_index=False)
    assert len(EMDR2ForOpenQA.from_pretrained(tmp_path).index) == 4


def test_a_build_into_a_models_folder_is_guarded_as_a_save_is(saved):
    first, second = (EMDR2ForOpenQA.from_pretrained(saved) for _ in range(2))
    first.add_passages(["The new one."])
    first.save_pretrained(saved)
    with pytest.raises(InputError, match="has changed"):
        second.refresh_index(path=saved / "index")
    shutil.copytree(saved, saved.with_name("copy")).rename(saved / ".pending")  # as a kill leaves it
    first.index_passages(PASSAGES[:2], path=saved / "index")
    assert len(EMDR2ForOpenQA.from_pretrained(saved).index) == 2
    next(first.retriever.parameters()).data.mul_(2)
    with pytest.warns(UserWarning, match="will not open until"):
        first.refresh_index(path=saved / "index")


@pytest.mark.parametrize("config", ['{"retriever": "mine"}', "// not JSON"])
def test_another_programs_config_beside_an_index_is_no_model(model, tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    assert len(model.index_passages(PASSAGES[:4], path=tmp_path / "index")) == 4


def test_a_part_does_not_replace_the_whole_model(model, saved):
    with pytest.raises(InputError, match="holds a whole model"):
        model.retriever.save_pretrained(saved)
    assert traits(EMDR2ForOpenQA.from_pretrained(saved)) == traits(model)


def test_saves_of_several_processes_never_overlap(tmp_path):
    code = """
import pathlib, sys
from emdr2_hf.storage.folders import SavedFolder
folder = pathlib.Path(sys.argv[1])
for _ in range(150):
    with SavedFolder(folder).commit() as draft:
        (draft.path / "count").write_text(str(int((folder / "count").read_text()) + 1))
"""
    (tmp_path / "count").write_text("0")
    for child in [Child(code, tmp_path) for _ in range(4)]:
        child.wait()
    assert (tmp_path / "count").read_text() == "600"


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o027, 0o640)])
def test_every_file_has_the_mode_that_the_umask_gives(model, train, tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        model.save_pretrained(tmp_path / "saved")
        train("--max-steps 1")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*") if path.is_file()} == {mode}


@pytest.mark.parametrize("loader", [EMDR2ForOpenQA, transformers.AutoModel])
def test_a_save_in_the_middle_of_a_load_gives_no_mixture(model, saved, monkeypatch, loader):
    other, load, saves = changed(model), loading.load_text_encoder, []

    def interrupted(folder):
        if not saves:
            saves.append(other.save_pretrained(saved))
        return load(folder)

    monkeypatch.setattr(loading, "load_text_encoder", interrupted)
    loaded = loader.from_pretrained(saved, prior_weight=0.5)
    assert (traits(loaded), loaded.config.prior_weight) == (traits(other), 0.5)


def test_loads_beside_another_processes_saves_are_whole(model, saved, tmp_path):
    other = changed(model)
    for name, version in (("a", model), ("b", other)):
        version.save_pretrained(tmp_path / name)
    code = """
import itertools, pathlib, sys
from emdr2_hf import EMDR2ForOpenQA
root = pathlib.Path(sys.argv[1])
models = [EMDR2ForOpenQA.from_pretrained(root / name) for name in "ab"]
for number in range(5000):
    models[number % 2].save_pretrained(root / "saved", overwrite=True)
    if (root / "stop").exists():
        break
"""
    child, found = Child(code, tmp_path), []
    try:
        while len(found) < 200 and (len(set(found)) < 2 or len(found) - found.index(traits(other)) < 13):
            found.append(traits(EMDR2ForOpenQA.from_pretrained(saved)))
    finally:
        (tmp_path / "stop").touch()
        child.wait()
    assert set(found) == {traits(model), traits(other)}


@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_indexing_in_place_leaves_the_old_model_until_the_new_one_is_whole(model, saved, emdr2, tmp_path, fault):
    action = {
        "kill": "os.kill(os.getpid(), signal.SIGKILL)",
        "full disk": "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)) or save(*arguments, **options)",
    }
    code = f"""
import os, resource, signal
from emdr2_hf import EMDR2ForOpenQA
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
save = EMDR2ForOpenQA.save_pretrained
EMDR2ForOpenQA.save_pretrained = lambda *arguments, **options: {action[fault]}
{COMMAND}"""
    fewer = tiny.write_rows(tmp_path / "fewer.jsonl", PASSAGES[:5])
    command = ["index", "--model", saved, "--passages", fewer, "--output-dir", saved, "--pooling", "cls"]
    Child(code, *command).wait(-signal.SIGKILL if fault == "kill" else 1)
    assert EMDR2ForOpenQA.from_pretrained(saved).answer("Why?") == model.answer("Why?")
    emdr2(*command)
    new = EMDR2ForOpenQA.from_pretrained(saved)
    vectors = new.index.dataset.with_format("torch")["embeddings"][:]
    torch.testing.assert_close(vectors, new.retriever.embed_passages(PASSAGES[:5]))
    assert not list(saved.glob(".*"))


def test_passages_that_someone_has_taken_out_do_not_come_back_with_a_stale_save(saved):
    stale = EMDR2ForOpenQA.from_pretrained(saved)
    with pytest.warns(UserWarning, match="saved without an index"):
        EMDR2ForOpenQA.from_pretrained(saved).save_pretrained(saved, with_index=False)
    with pytest.raises(InputError, match="has changed"):
        stale.save_pretrained(saved)
    assert EMDR2ForOpenQA.from_pretrained(saved).index is None


def test_an_index_that_lies_beside_the_models_own_is_not_mistaken_for_it(model, saved):
    model.index_passages(PASSAGES[:5]).save_pretrained(saved)
    opened = EMDR2ForOpenQA.from_pretrained(saved, index=saved)
    model.index_passages(PASSAGES[:3]).save_pretrained(saved)
    opened.save_pretrained(saved)
    assert len(EMDR2ForOpenQA.from_pretrained(saved).index) == 5


def test_a_model_can_go_back_to_an_index_that_it_built_in_its_folder(model, saved):
    first = model.index_passages(PASSAGES[:5], path=saved / "index")
    model.add_passages(["One more."])
    model.save_pretrained(saved)
    model.attach_index(first)
    model.save_pretrained(saved)
    assert len(EMDR2ForOpenQA.from_pretrained(saved).index) == 5


def test_a_config_that_autoconfig_read_before_another_save_is_read_again(model, saved):
    config = transformers.AutoConfig.from_pretrained(saved)
    config.max_answer_length = 7
    assert transformers.AutoModel.from_pretrained(saved, config=config).config.max_answer_length == 7
    model.config.top_k = 5
    model.save_pretrained(saved)
    assert transformers.AutoModel.from_pretrained(saved, config=config).config.top_k == 5


def test_settings_from_numpy_are_saved(model, tmp_path):
    model.config.update({"prior_weight": np.float32(0.5), "top_k": np.int64(2)})
    model.config.initial_weights = {"bm25": np.float32(2)}
    model.save_pretrained(tmp_path)
    config = EMDR2ForOpenQA.from_pretrained(tmp_path).config
    assert (config.prior_weight, config.top_k, config.initial_weights) == (0.5, 2, {"bm25": 2})
