import pytest
import torch
import transformers

from processes import run_python
from tiny import ASKED, GOLD, PASSAGES

WITHOUT_US = """
import sys, torch
sys.modules["emdr2_hf"] = None
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer
for case in torch.load(sys.argv[1]):
    questions, passages, reader = case["folders"]
    found = SentenceTransformer(questions, device="cpu").encode_query(case["questions"], convert_to_tensor=True)
    torch.testing.assert_close(found, case["question_vectors"], rtol=1e-4, atol=1e-4)
    found = SentenceTransformer(passages, device="cpu").encode_document(case["passages"], convert_to_tensor=True)
    torch.testing.assert_close(found, case["passage_vectors"], rtol=1e-4, atol=1e-4)
    inputs = AutoTokenizer.from_pretrained(reader)(case["prompt"], text_target=case["answer"], return_tensors="pt")
    logits = AutoModelForSeq2SeqLM.from_pretrained(reader)(**inputs).logits
    torch.testing.assert_close(logits, case["logits"], rtol=1e-4, atol=1e-4)
    print("equal")
"""


@torch.no_grad()
def test_exports_give_the_same_outputs_without_this_package(make_model, emdr2, tmp_path):
    adapted = {"retriever_lora_rank": 2, "reader_lora_rank": 2, "question_prefix": "query: ", "passage_prefix": "so "}
    cases = []
    for name, model in {"adapted": make_model(**adapted), "paper": make_model("bert", "t5", None)}.items():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
        model.save_pretrained(tmp_path / name, with_index=False)
        emdr2("export", tmp_path / name, "--output-dir", out := tmp_path / f"{name}-out")
        shared, first = name == "adapted", PASSAGES[0]
        parts = [*(["retriever"] * 2 if shared else ["question_encoder", "passage_encoder"]), "reader"]
        cases.append(
            {
                "folders": [str(out / part) for part in parts],
                "questions": ASKED,
                "question_vectors": model.retriever.embed_questions(ASKED),
                "passages": [f"{p['title']}. {p['text']}" if shared else [p["title"], p["text"]] for p in PASSAGES],
                "passage_vectors": model.retriever.embed_passages(PASSAGES),
                "prompt": f"question: {ASKED[0]} title: {first['title']} context: {first['text']}",
                "answer": GOLD[0],
                "logits": model(**model.prepare(ASKED[0], GOLD[0], passages=[first])).logits,
            }
        )
    torch.save(cases, tmp_path / "cases.pt")
    assert run_python(WITHOUT_US, tmp_path / "cases.pt").split() == ["equal"] * 2
    assert "is not empty" in emdr2("export", tmp_path / name, "--output-dir", out, status=2).err


def test_a_retriever_exports_alone(model, emdr2, tmp_path):
    model.retriever.save_pretrained(tmp_path / "part")
    emdr2("export", tmp_path / "part", "--output-dir", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["retriever"]


@pytest.mark.parametrize("loaded", [True, False])
def test_the_pipeline_gives_the_models_answers(model, saved, loaded):
    pipeline = transformers.pipeline("open-qa", model=model if loaded else str(saved), device="cpu", top_k=2)
    assert pipeline(ASKED[0]) == pipeline({"question": ASKED[0]}) == model.answer(ASKED[0], 2).to_dict()
    assert pipeline(question=ASKED[:3], top_k=4) == [answer.to_dict() for answer in model.answer(ASKED[:3], 4)]
