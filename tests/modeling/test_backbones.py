import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from emdr2_hf import EMDR2FiDReader, EMDR2ForOpenQA, EMDR2Retriever, InputError
from emdr2_hf.backbones.loading import position_limit
from tiny import ASKED, PASSAGES


@pytest.mark.parametrize("name", ["bert", "distilbert", "mpnet", "xlm-roberta"])
@pytest.mark.parametrize("pooling", ["cls", "mean"])
def test_vectors_are_the_encoders_own_after_every_constructor(backbone, tmp_path, name, pooling):
    stock = transformers.AutoModel.from_pretrained(backbone(name))
    whole = EMDR2ForOpenQA.from_backbones(backbone(name), backbone("t5"), pooling=pooling)
    tokenizer = whole.retriever.passage_tokenizer
    states = [stock(**tokenizer(p["title"], p["text"], return_tensors="pt")).last_hidden_state[0] for p in PASSAGES]
    expected = torch.stack([s[0] if pooling == "cls" else s.mean(0) for s in states]).detach()
    whole.save_pretrained(tmp_path)
    for retriever in (
        whole.retriever,
        EMDR2Retriever.from_backbones(backbone(name), pooling=pooling),
        EMDR2Retriever.from_pretrained(tmp_path),
        EMDR2ForOpenQA.from_pretrained(tmp_path).retriever,
    ):
        torch.testing.assert_close(retriever.embed_passages(PASSAGES), expected, rtol=1e-4, atol=1e-4)


def test_dprs_two_encoders_give_their_own_vectors(backbone):
    retriever = EMDR2Retriever.from_backbones([backbone("dpr-question"), backbone("dpr-context")])
    tokenizer, passage = retriever.passage_tokenizer, PASSAGES[0]
    question_encoder = transformers.DPRQuestionEncoder.from_pretrained(backbone("dpr-question"))
    context_encoder = transformers.DPRContextEncoder.from_pretrained(backbone("dpr-context"))
    expected = question_encoder(**tokenizer(ASKED[0], return_tensors="pt")).pooler_output
    torch.testing.assert_close(retriever.embed_questions(ASKED[0]), expected)
    expected = context_encoder(**tokenizer(passage["title"], passage["text"], return_tensors="pt")).pooler_output
    torch.testing.assert_close(retriever.embed_passages([passage]), expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("minilm", (True, "mean", True, "{title}. {text}", 0.05, 128)), ("bert", (False, "cls", False, "pair", 4.0, 256))],
)
def test_defaults_follow_the_encoder(backbone, name, expected):
    retriever = EMDR2Retriever.from_backbones(backbone(name))
    keys = ("shared_towers", "pooling", "normalize", "passage_format", "retriever_temperature", "retriever_max_length")
    assert tuple(getattr(retriever.config, key) for key in keys) == expected
    assert (retriever.question_tower is retriever.passage_tower) == expected[0]


def test_prompts_are_read_from_the_models_files(backbone, tmp_path):
    shutil.copytree(backbone("minilm"), tmp_path, dirs_exist_ok=True)
    prompts = {"prompts": {"query": "question: ", "document": "context: "}}
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    prompted, bare = EMDR2Retriever.from_backbones(tmp_path), EMDR2Retriever.from_backbones(backbone("minilm"))
    assert torch.equal(prompted.embed_questions("fox"), bare.embed_questions("question: fox"))
    assert torch.equal(prompted.embed_passages(["fox"]), bare.embed_passages(["context: fox"]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"topk": 3}, "Did you mean 'top_k'"),
        ({"objective": "emdr3"}, "emdr2_token"),
        ({"pooling": "min"}, "Known: cls, lasttoken, max, mean"),
        ({"retriever_temperature": 0}, "above 0"),
        ({"retriever_max_length": 9000}, "reads 512 tokens"),
        ({"reader_template": "{question} {body}"}, "must hold"),
        ({"low_memory": "no"}, "must be True or False"),
        ({"reader": "bert"}, "must be a seq2seq model"),
    ],
)
def test_bad_settings_name_their_cause(make_model, settings, message):
    with pytest.raises(InputError, match=message):
        make_model(**settings)


def test_an_unused_auto_map_does_not_stop_a_model_from_reloading(backbone, tmp_path):
    folders = [shutil.copytree(backbone(name), tmp_path / name) for name in ("bert", "t5")]
    maps = {"config.json": {"AutoModel": "own.Model"}, "tokenizer_config.json": {"AutoTokenizer": ["own.Words", None]}}
    for path in (folder / name for folder in folders for name in maps):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": maps[path.name]}))
    model = EMDR2ForOpenQA.from_backbones(*folders)
    model.save_pretrained(tmp_path / "new")
    model.retriever.config.question_encoder.auto_map = maps["config.json"]  # as format 1 saved it
    model.save_pretrained(tmp_path / "old")
    for name in ("new", "old"):
        assert EMDR2ForOpenQA.from_pretrained(tmp_path / name).answer("Why?", 0) == model.answer("Why?", 0)


@pytest.mark.parametrize(
    ("pooling", "dense", "similarity"),
    [
        ("max", [], "dot"),
        ("lasttoken", [], "cosine"),
        ("mean", [(16, 12), (12, 6, False, None)], "cosine"),
        ("cls", [(16, 8)], "dot"),
    ],
)
def test_sentence_transformers_modules_load_save_and_export(backbone, emdr2, tmp_path, pooling, dense, similarity):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

    modules = [
        Transformer(backbone("bert"), max_seq_length=20),
        Pooling(16, pooling),
        *(Dense(*shape) for shape in dense),
    ]
    theirs = SentenceTransformer(modules=modules, similarity_fn_name=similarity, device="cpu")
    theirs.save(str(tmp_path / "theirs"), create_model_card=False)
    texts = [row["text"] for row in PASSAGES]  # some are longer than 20 tokens
    expected = theirs.encode(texts, convert_to_tensor=True, normalize_embeddings=similarity == "cosine")
    ours = EMDR2ForOpenQA.from_backbones(tmp_path / "theirs", backbone("t5"), retriever_lora_rank=2 * bool(dense))
    ours.index_passages(texts[:2])
    ours.save_pretrained(tmp_path / "ours")
    emdr2("export", tmp_path / "ours", "--part", "retriever", "--output-dir", tmp_path / "out")
    for found in (
        ours.retriever.embed_passages(texts),
        EMDR2ForOpenQA.from_pretrained(tmp_path / "ours").retriever.embed_passages(texts),
        SentenceTransformer(str(tmp_path / "out/retriever"), device="cpu").encode(texts, convert_to_tensor=True),
    ):
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("stated", [None, {}, {"similarity_fn_name": None}, {"similarity_fn_name": "dot"}])
def test_passages_score_as_in_sentence_transformers_whatever_similarity_is_stated(backbone, emdr2, tmp_path, stated):
    from sentence_transformers import SentenceTransformer

    folder, texts = shutil.copytree(backbone("minilm"), tmp_path / "theirs"), [row["text"] for row in PASSAGES]
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps(modules[:2]))  # without Normalize
    if stated is not None:
        (folder / "config_sentence_transformers.json").write_text(json.dumps(stated))
    ours = EMDR2Retriever.from_backbones(folder)
    scores = ours.embed_questions(ASKED) @ ours.embed_passages(texts).T
    ours.save_pretrained(tmp_path / "ours")
    emdr2("export", tmp_path / "ours", "--output-dir", tmp_path / "out")
    for path in (folder, tmp_path / "out/retriever"):
        theirs = SentenceTransformer(str(path), device="cpu")
        torch.testing.assert_close(scores, theirs.similarity(theirs.encode(ASKED), theirs.encode(texts)))
    by_dot = EMDR2Retriever.from_backbones(folder, normalize=False)
    by_dot.save_pretrained(tmp_path / "dot")
    assert torch.equal(
        EMDR2Retriever.from_pretrained(tmp_path / "dot").embed_passages(texts), by_dot.embed_passages(texts)
    )


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"max_position_embeddings": 300}),
        ("gpt2", {"n_positions": 300}),
        ("mpt", {"max_seq_len": 300}),
        ("gemma3", {"text_config": {"max_position_embeddings": 300}}),
        ("t5gemma", {"encoder": {"max_position_embeddings": 300}}),
        ("led", {"max_encoder_position_embeddings": 300}),
    ],
)
def test_a_context_length_is_found_wherever_a_config_keeps_it(model_type, settings):
    assert position_limit(transformers.AutoConfig.for_model(model_type, **settings)) == 300


def test_fp16_is_warned_of(make_model):
    with pytest.warns(UserWarning, match="overflows in float16"):
        make_model(passages=None, dtype="float16")


@pytest.mark.parametrize("prompts", [{}, {"query": "query: ", "document": "passage: "}])
def test_vectors_equal_sentence_transformers_own(backbone, tmp_path, prompts):
    """With E5's prefixes, too."""
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(backbone("minilm"), prompts=prompts, device="cpu")
    theirs.save(str(tmp_path))
    ours, texts = EMDR2Retriever.from_backbones(tmp_path), [row["text"] for row in PASSAGES]
    torch.testing.assert_close(ours.embed_questions(ASKED), theirs.encode_query(ASKED, convert_to_tensor=True))
    torch.testing.assert_close(ours.embed_passages(texts), theirs.encode_document(texts, convert_to_tensor=True))


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_fids_key_layout_loads_as_a_reader(backbone, tmp_path, file):
    shutil.copytree(backbone("t5"), tmp_path, dirs_exist_ok=True)
    wrapped = {
        re.sub(r"^encoder\.(block\.\d+\.)?", lambda m: f"encoder.{m[0]}{'module.' * bool(m[1])}", name): value.clone()
        for name, value in load_file(tmp_path / "model.safetensors").items()
    }
    assert "encoder.encoder.block.1.module.layer.0.SelfAttention.q.weight" in wrapped
    (tmp_path / "model.safetensors").unlink()
    (torch.save if file.endswith("bin") else save_file)(wrapped, tmp_path / file)
    found, expected = (EMDR2FiDReader.from_backbones(folder).state_dict() for folder in (tmp_path, backbone("t5")))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("reader", ["flan", "bart"])
def test_new_adapters_change_nothing(make_model, reader):
    adapted = make_model(reader=reader, retriever_lora_rank=2, reader_lora_rank=2)
    assert adapted.answer(ASKED[0]) == make_model(reader=reader).answer(ASKED[0])
