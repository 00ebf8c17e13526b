"""RAG against transformers' own classes, and FiD against a stock T5."""

import json
import shutil
from pathlib import Path

import datasets
import faiss
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.rag.retrieval_rag import CustomHFIndex

import tiny
from emdr2_hf import EMDR2FiDReader, EMDR2ForOpenQA, InputError, convert_fid, convert_rag
from loopback_hub import Hub
from plain import Plain, assert_same_gradients
from processes import Child

# RAG's generator gets the question back from the uncased tokenizer, so these are as that one writes them.
ASKED, GOLD = ["where does the fox live", "what does the owl eat"], ["in the wood", "moths"]
KINDS = {"token": transformers.RagTokenForGeneration, "sequence": transformers.RagSequenceForGeneration}


def stock_rag(backbone, kind, generator, folder):
    """It is saved to `folder`, and searches the tiny passages with its own retriever."""
    question = transformers.DPRQuestionEncoder.from_pretrained(backbone("dpr-question"))
    context = transformers.DPRContextEncoder.from_pretrained(backbone("dpr-context"))
    writer = transformers.AutoModelForSeq2SeqLM.from_pretrained(backbone(generator))
    tokenizers = [tiny.word_pieces(), transformers.AutoTokenizer.from_pretrained(backbone(generator))]
    config = transformers.RagConfig.from_question_encoder_generator_configs(
        question.config, writer.config, n_docs=3, retrieval_vector_size=16, max_combined_length=200
    )
    with torch.no_grad():
        vectors = [context(**tokenizers[0](p["title"], p["text"], return_tensors="pt"))[0][0] for p in tiny.PASSAGES]
    rows = datasets.Dataset.from_list(tiny.PASSAGES).add_column("embeddings", torch.stack(vectors).tolist())
    rows.add_faiss_index("embeddings", metric_type=faiss.METRIC_INNER_PRODUCT)
    rag = KINDS[kind](config, question, writer).eval()
    rag.save_pretrained(folder)
    transformers.RagTokenizer(*tokenizers).save_pretrained(folder)
    rag.set_retriever(transformers.RagRetriever(config, *tokenizers, index=CustomHFIndex(16, rows)))
    return rag, tokenizers


@pytest.mark.parametrize(("kind", "generator"), [("token", "bart"), ("sequence", "bart"), ("token", "t5")])
def test_rag_has_the_passages_losses_and_gradients_of_transformers(backbone, emdr2, tmp_path, kind, generator):
    rag, tokenizers = stock_rag(backbone, kind, generator, tmp_path / "rag")
    flags = ["--passage-encoder", backbone("dpr-context"), "--output-dir", tmp_path / "out"]
    emdr2("convert", "rag", tmp_path / "rag", *flags)
    model = EMDR2ForOpenQA.from_pretrained(tmp_path / "out")
    model.index_passages(tiny.PASSAGES)
    asked = tokenizers[0](ASKED, padding=True, return_tensors="pt", return_token_type_ids=False)
    targets = tokenizers[1](text_target=GOLD, padding=True, return_tensors="pt")
    start = rag.generator.config.decoder_start_token_id
    labels = torch.nn.functional.pad(targets.input_ids, (1, 0), value=start)  # RAG shifts them itself
    theirs, batch = rag(**asked, labels=labels, output_retrieved=True), model.prepare(ASKED, GOLD)
    found = [[hit.id for hit in hits] for hits in model.retrieve(ASKED)]
    assert found == [[tiny.PASSAGES[row]["id"] for row in rows] for rows in theirs.retrieved_doc_ids]
    width = batch["input_ids"].shape[2]
    assert batch["input_ids"].flatten(0, 1).tolist() == theirs.context_input_ids[:, :width].tolist()
    ours, loss = model(**batch), theirs.loss.sum() / (targets.attention_mask.sum() if kind == "token" else 2)
    torch.testing.assert_close(ours.retrieval_log_probs, theirs.doc_scores.log_softmax(1), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours.loss, loss, rtol=1e-4, atol=1e-4)
    (ours.loss + loss).backward()
    assert_same_gradients(model.reader.seq2seq, rag.generator)
    assert "Lewis et al." in (tmp_path / "out/README.md").read_text()
    if kind == "token":
        ends = {"eos_token_id": tokenizers[1].eos_token_id, "pad_token_id": tokenizers[1].pad_token_id}
        written = rag.generate(**asked, decoder_start_token_id=start, max_length=7, forced_eos_token_id=None, **ends)
        assert model.generate(**model.prepare(ASKED), max_new_tokens=6).tolist() == written.tolist()


def test_rag_asks_for_what_its_config_does_not_say(backbone, tmp_path):
    stock_rag(backbone, "token", "bart", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": None}))
    with pytest.raises(InputError, match="does not say which RAG"):
        convert_rag(tmp_path, backbone("dpr-context"))
    assert convert_rag(tmp_path, backbone("dpr-context"), kind="sequence").config.objective == "rag_sequence"
    with pytest.raises(InputError, match="is a bart model, not a RAG one"):
        convert_rag(backbone("bart"), backbone("dpr-context"))


@pytest.fixture
def fid(backbone, tmp_path):
    """As FiD saves it: wrapped modules, in a pickle, without a tokenizer."""
    (folder := tmp_path / "fid").mkdir()
    config = json.loads(Path(backbone("t5"), "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["FiDT5"]}))
    weights = {
        f"encoder.{name.replace('.layer.', '.module.layer.')}" if name.startswith("encoder.") else name: tensor
        for name, tensor in load_file(f"{backbone('t5')}/model.safetensors").items()
    }
    torch.save(weights, folder / "pytorch_model.bin")
    return folder


def assert_reads_as_fid(reader, backbone):
    plain, passages = Plain(backbone("minilm"), backbone("t5"), prior_weight=0), tiny.PASSAGES[:3]
    theirs = plain.token_log_probs(GOLD[0], **plain.evidence(ASKED[0], passages, torch.zeros(3)))
    ours = reader(**reader.prepare(ASKED[0], passages, GOLD[0]), passage_log_probs=torch.tensor([[0.0, -3, -9]]))
    torch.testing.assert_close(ours.loss, -theirs.mean())
    assert reader.config.reader_max_length == 250


def test_fid_gets_t5s_tokenizer_by_itself(backbone, fid, tmp_path):
    hub = Hub()
    try:
        folder = shutil.copytree(backbone("t5"), tmp_path / "t5")
        hub.commit("google-t5/t5-small", {file.name: file.read_bytes() for file in folder.iterdir()})
        code = "import sys\nfrom emdr2_hf.cli.main import main\nsys.exit(main(sys.argv[1:]))"
        flags = ["convert", "fid", fid, "--output-dir", tmp_path / "out"]
        Child(code, *flags, **hub.variables(tmp_path / "home", "dummy")).wait()
    finally:
        hub.shutdown()
    assert_reads_as_fid(EMDR2FiDReader.from_pretrained(tmp_path / "out"), backbone)
    assert "Izacard and Grave" in (tmp_path / "out/README.md").read_text()


def test_fid_as_a_plain_t5_or_with_a_named_tokenizer(backbone, fid):
    assert_reads_as_fid(convert_fid(backbone("t5")), backbone)
    assert_reads_as_fid(convert_fid(fid, tokenizer=backbone("t5")), backbone)
    with pytest.raises(InputError, match="too few for 261 tokens"):
        convert_fid(fid, tokenizer=backbone("bart"))
    with pytest.raises(InputError, match="is a bart model, and a FiD reader is a T5"):
        convert_fid(backbone("bart"))
