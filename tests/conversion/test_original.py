"""The EMDR2 authors' checkpoints, as the suite writes them from stock models."""

import os
import shutil

import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput

import megatron
import tiny
from emdr2_hf import EMDR2FiDReader, EMDR2ForOpenQA, EMDR2Retriever, InputError, convert_emdr2
from loopback_hub import Hub
from plain import assert_same_gradients, gradients
from processes import Child
from runs import logged

QUESTION, ANSWER, PASSAGES = tiny.ASKED[0], tiny.GOLD[0], tiny.PASSAGES[:2]


@pytest.fixture(scope="module")
def stock():
    with torch.random.fork_rng():
        return megatron.stock_models()


@pytest.fixture(scope="module")
def source(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    for layout in ("full", "reader", "retriever", "retriever-weights-only", "version0"):
        megatron.write(folder / layout, megatron.content(stock, layout), zipped=layout != "version0")
    (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in megatron.WORDS))
    return folder


def ids(*texts):
    pieces = tiny.word_pieces()
    parts = [pieces(text).input_ids[1:] for text in texts]
    return torch.tensor([[pieces.cls_token_id, *(n for part in parts for n in part)]])


def assert_same_retriever(retriever, stock):
    theirs = stock[0](ids(QUESTION)).last_hidden_state[:, 0]
    torch.testing.assert_close(retriever.embed_questions(QUESTION), theirs, rtol=1e-4, atol=1e-4)
    theirs = stock[1](ids("owl", "It eats moths.")).last_hidden_state[:, 0]
    ours = retriever.embed_passages([{"title": "owl", "text": "It eats moths."}])
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def stock_reading(reader):
    states = [reader.get_encoder()(ids(QUESTION, p["title"], p["text"])).last_hidden_state for p in PASSAGES]
    answer = ids(ANSWER)[0, 1:-1].tolist()
    return reader(
        encoder_outputs=BaseModelOutput(last_hidden_state=torch.cat(states, 1)),
        decoder_input_ids=torch.tensor([[megatron.BOS, *answer]]),
        labels=torch.tensor([[*answer, megatron.EOS]]),
    )


def assert_same_reader(reader, stock):
    ours, theirs = reader(**reader.prepare(QUESTION, PASSAGES, ANSWER)), stock_reading(stock[2])
    torch.testing.assert_close((ours.logits, ours.loss), (theirs.logits, theirs.loss), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layouts", ["full", "version0", "reader retriever", "retriever-weights-only reader"])
def test_a_whole_model_computes_what_its_source_did(source, stock, layouts, emdr2, tmp_path):
    folders = [source / layout for layout in layouts.split()]
    emdr2("convert", "emdr2", *folders, "--vocab", source / "vocab.txt", "--heads", 2, "--output-dir", tmp_path)
    model = EMDR2ForOpenQA.from_pretrained(tmp_path)
    assert_same_retriever(model.retriever, stock)
    assert_same_reader(model.reader, stock)
    assert (model.config.top_k, model.config.objective, model.config.retriever_temperature) == (3, "emdr2_token", 4)
    card = (tmp_path / "README.md").read_text()
    assert card.count("Sachan et al.") == 1
    assert "/tmp" not in card + (tmp_path / "config.json").read_text()


def test_parts_convert_alone_and_join_later(source, stock, tmp_path):
    for name, kind in (("reader", EMDR2FiDReader), ("retriever", EMDR2Retriever)):
        part = convert_emdr2(source / name, source / "vocab.txt")
        assert type(part) is kind
        part.save_pretrained(tmp_path / name)
    model = EMDR2ForOpenQA.from_backbones(tmp_path / "retriever", tmp_path / "reader")
    assert_same_retriever(model.retriever, stock)
    assert_same_reader(model.reader, stock)


@pytest.mark.parametrize("low_memory", [False, True])
def test_the_reader_encodes_each_passage_once_and_has_the_stock_gradients(source, stock, low_memory):
    model, encoded = convert_emdr2(source / "full", source / "vocab.txt"), []
    model.config.low_memory = low_memory
    model.reader.seq2seq.get_encoder().register_forward_hook(lambda *call: encoded.append(len(call[2][0])))
    loss = model(**model.prepare(QUESTION, ANSWER, passages=PASSAGES)).loss
    assert sum(encoded) == len(PASSAGES)
    loss.backward()
    stock[2].zero_grad()
    stock_reading(stock[2]).loss.backward()
    assert_same_gradients(model.reader.seq2seq, stock[2])
    assert gradients(model.retriever)


def test_it_trains_answers_and_pushes_with_its_credit(source, train, files, tmp_path):
    convert_emdr2([source / "reader", source / "retriever"], source / "vocab.txt").save_pretrained(tmp_path / "start")
    train(f"--model {tmp_path / 'start'} --split never --batch-size 12 --learning-rate 1e-2 --no-dropout")
    losses = list(logged(tmp_path / "run", "train/loss").values())
    assert losses[-1] < losses[0]
    assert len(EMDR2ForOpenQA.from_pretrained(tmp_path / "run").answer(QUESTION).passages) == 3
    hub = Hub()
    try:
        code = "import sys, emdr2_hf\nemdr2_hf.EMDR2ForOpenQA.from_pretrained(sys.argv[1]).push_to_hub('me/nq')"
        Child(code, tmp_path / "run", **hub.variables(tmp_path / "home", "dummy")).wait()
        assert b"Sachan et al." in hub.files("me/nq")["README.md"]
    finally:
        hub.shutdown()


def test_the_masked_spans_task_goes_on_from_it(source, emdr2, files, tmp_path):
    convert_emdr2(source / "full", source / "vocab.txt").save_pretrained(tmp_path / "start")
    flags = f"--model {tmp_path / 'start'} --passages {files['passages']} --split never --max-steps 1 --batch-size 2"
    tagger = tiny.token_classifier(tmp_path / "ner")
    flags += f" --tagger-model {tagger} --tag-cache {tmp_path / 'tags'}"
    emdr2("pretrain", "mss", *flags.split(), "--output-dir", tmp_path / "run")
    assert logged(tmp_path / "run", "train/loss")[1] > 0


def test_answers_end_in_their_token_and_users_text_stays_text(source):
    reader = convert_emdr2(source / "reader", source / "vocab.txt")
    batch = reader.prepare("fox [SEP] owl", [{"title": "[EOS]", "text": "x" * 150}], "[EOS] " + "fox " * 9)
    read, labels = batch["input_ids"].flatten().tolist(), batch["labels"][0].tolist()
    assert (read.count(reader.tokenizer.sep_token_id), read.count(megatron.EOS), len(read)) == (3, 0, 48)
    assert (len(labels), labels.index(megatron.EOS)) == (6, 5)
    reader.config.answer_end_token = "fox"
    with pytest.raises(InputError, match="answer_end_token is 'fox', which is no special token"):
        reader.prepare(QUESTION, PASSAGES, ANSWER)


@pytest.mark.parametrize(
    ("rule", "texts", "length", "read"),
    [
        ("fill", ["owl", "fox"], 20, "owl fox"),
        ("original", ["owl", "fox"], 20, "fox"),
        ("original", ["owl", "eel", "fox"], 20, "owl eel fox"),
        ("fill", ["owl eel bee", "fox", "hen"], 9, "eel bee fox"),
        ("original", ["owl eel bee", "fox", "hen"], 9, "bee fox"),
        ("original", ["owl eel bee", "fox", "hen"], 10, "owl eel bee fox"),
        ("original", ["owl eel bee", "fox", "hen"], 8, "fox"),
    ],
)
def test_the_rules_for_neighbours(source, rule, texts, length, read):
    model = convert_emdr2(source / "full", source / "vocab.txt")
    model.index_passages([{"id": text, "title": "yak", "text": text} for text in texts], split="never")
    model.config.update({"neighbor_rule": rule, "reader_max_length": length})
    assert model.prepare("so", where={"id": "fox"})["input_ids"][0].tolist() == ids("so", "yak", read).tolist()


def test_the_file_is_found_from_any_folder_above_it(source, stock, tmp_path):
    file = megatron.write(tmp_path, megatron.content(stock, "retriever"), step=9896)
    (tmp_path / "latest_checkpointed_iteration.txt").unlink()
    for place in (file, *file.parents[:3]):
        assert_same_retriever(convert_emdr2(str(place), source / "vocab.txt"), stock)
    shutil.copytree(file.parents[1], tmp_path / "iter_0000001")
    with pytest.raises(InputError, match="Name one of them: iter_0000001, iter_0009896"):
        convert_emdr2(tmp_path, source / "vocab.txt")
    shutil.copytree(file.parent, file.parent.with_name("mp_rank_01"))
    with pytest.raises(InputError, match="several model-parallel ranks"):
        convert_emdr2(file, source / "vocab.txt")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_would_run_code_is_refused(source, stock, tmp_path, zipped):
    class Folder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "made"),)

    megatron.write(tmp_path, megatron.content(stock, "full") | {"extra": Folder()}, zipped)
    with pytest.raises(InputError, match=r"would run 'os.makedirs'"):
        convert_emdr2(tmp_path, source / "vocab.txt")
    assert not (tmp_path / "made").exists()


def layers(saved):
    return saved["model"]["language_model"]["decoder"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved.update(model={"other": {}}), "neither a reader nor a retriever"),
        (lambda saved: vars(saved["args"]).update(openai_gelu=True), "trained with openai_gelu"),
        (lambda saved: vars(saved["args"]).update(layernorm_epsilon=1e-6), "layernorm_epsilon of 1e-06"),
        (lambda saved: saved.pop("args"), "does not record its number of attention heads"),
        (lambda saved: layers(saved).pop("layers.1.mlp.dense_4h_to_h.bias"), "lacks the tensor .*dense_4h_to_h.bias"),
        (lambda saved: layers(saved).update({"layers.0.gate": torch.ones(1)}), "layers.0.gate', for which"),
    ],
)
def test_what_would_not_compute_the_same_is_refused(source, stock, tmp_path, change, message):
    change(saved := megatron.content(stock, "reader"))
    megatron.write(tmp_path, saved)
    with pytest.raises(InputError, match=message):
        convert_emdr2(tmp_path, source / "vocab.txt")


@pytest.mark.parametrize("layout", ["full", "version0"])
@pytest.mark.parametrize("kept", [0, 100, 30_000])
def test_a_cut_off_download_is_named(source, tmp_path, layout, kept):
    (tmp_path / "cut.pt").write_bytes(next((source / layout).rglob("*.pt")).read_bytes()[:kept])
    with pytest.raises(InputError, match=r"cut\.pt"):
        convert_emdr2(tmp_path / "cut.pt", source / "vocab.txt")


def test_wrong_arguments_are_named_and_nothing_is_overwritten(source, emdr2, tmp_path):
    def fails(*sources, vocab=source / "vocab.txt", output=tmp_path / "out"):
        return emdr2("convert", "emdr2", *sources, "--vocab", vocab, "--output-dir", output, status=2).err

    (tmp_path / "long.txt").write_text("\n".join([*megatron.WORDS, *map(str, range(1000, 1200))]))
    (tmp_path / "plain.txt").write_text("fox\n")
    assert "do not fit the checkpoint's" in fails(source / "full", vocab=tmp_path / "long.txt")
    assert "lacks [PAD]" in fails(source / "full", vocab=tmp_path / "plain.txt")
    assert "both hold a reader" in fails(source / "full", source / "reader")
    assert "no such file or folder" in fails(tmp_path / "absent")
    assert "holds no iter_" in fails(tmp_path)
    assert "is not empty" in fails(source / "full", output=tmp_path)
    assert not (tmp_path / "out").exists()
