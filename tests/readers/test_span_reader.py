"""The extractive reader, against stock transformers."""

import math

import pytest
import torch
from transformers import AutoModel, AutoModelForQuestionAnswering, AutoTokenizer

from emdr2_hf import EMDR2FiDReader, EMDR2ForOpenQA, EMDR2SpanReader, Example, InputError, Passage, export_model
from tiny import ASKED

TEXT = "The fox lives in the wood and eats mice in the wood"


def example(*texts, answer=None, scores=None, question=ASKED[0]):
    rows = zip(texts, scores or [None] * len(texts), strict=True)
    return Example(question, [Passage(id=str(n), title="", text=t, score=s) for n, (t, s) in enumerate(rows)], answer)


def stock(folder, text):
    """The start and end logits of no answer and then of the text's tokens, and those tokens' offsets."""
    inputs = AutoTokenizer.from_pretrained(folder)(ASKED[0], text, return_tensors="pt", return_offsets_mapping=True)
    offsets, kept = inputs.pop("offset_mapping")[0], [n for n, part in enumerate(inputs.sequence_ids()) if part == 1]
    kept = [n for n in kept if offsets[n, 0] < offsets[n, 1]]
    with torch.no_grad():
        output = AutoModelForQuestionAnswering.from_pretrained(folder)(**inputs)
    return output.start_logits[0, [0, *kept]], output.end_logits[0, [0, *kept]], offsets[kept].tolist()


@pytest.mark.parametrize("name", ["span", "span-roberta"])
def test_its_logits_are_stock_transformers_also_beside_longer_passages(backbone, name):
    starts, ends, offsets = stock(backbone(name), TEXT)
    reader = EMDR2SpanReader.from_backbones(backbone(name))
    (window,) = reader.span_scores([example(TEXT, TEXT + " It is so." * 3)])[0][0].windows
    assert window.offsets.tolist() == offsets
    assert window.start_logits == pytest.approx((starts[1:] - starts[0]).numpy(), abs=1e-4)
    assert window.end_logits == pytest.approx((ends[1:] - ends[0]).numpy(), abs=1e-4)
    assert reader(**reader.tokenizer(ASKED[0], TEXT, return_tensors="pt")).end_logits[0, 0].item() == ends[0].item()


def test_an_answers_likelihood_is_the_sum_over_the_spans_that_spell_it(backbone):
    starts, ends, offsets = stock(backbone("span"), TEXT)
    starts, ends = starts.softmax(0)[1:], ends.softmax(0)[1:]
    first, second = (n for n, (start, end) in enumerate(offsets) if TEXT[start:end] == "wood")
    expected = math.log(starts[first - 1] * ends[first] + starts[second - 1] * ends[second])
    reader = EMDR2SpanReader.from_backbones(backbone("span"))
    (found,) = reader.log_likelihoods([example(TEXT, "The owl eats moths", answer="The Wood")])
    assert found == pytest.approx([expected, -20], abs=1e-4)


def test_the_best_span_is_that_of_a_plain_search(backbone):
    starts, ends, offsets = stock(backbone("span"), TEXT)
    _, first, last = max((starts[a + 1] + ends[b + 1], a, b) for b in range(len(offsets)) for a in range(b + 1))
    (reading,) = EMDR2SpanReader.from_backbones(backbone("span")).answer([example(TEXT)])
    assert reading.text == TEXT[offsets[first][0] : offsets[last][1]]


@pytest.mark.parametrize(("scores", "expected"), [((2, 0), "7"), ((0, 2), "8")])
def test_of_equal_spans_the_likelier_passage_gives_the_answer(backbone, scores, expected):
    (reading,) = EMDR2SpanReader.from_backbones(backbone("numbers")).answer([example("So 7.", "So 8.", scores=scores)])
    assert reading.text == expected
    assert reading.score == pytest.approx(-math.log1p(math.exp(-2)), abs=0.02)


@pytest.mark.parametrize("before", [0, 370, 1500])
def test_a_long_passage_is_read_to_its_end_whatever_the_question_and_special_tokens(backbone, before):
    text = "[SEP] " + "so " * before + "it is -70 °C " + "so " * 500
    reader = EMDR2SpanReader.from_backbones(backbone("numbers"))
    assert reader.answer([example(text, question="so " * 600)])[0].text == "-70 °C"


def test_it_answers_as_reader_by_name_or_in_a_presets_place(model, backbone, tiny_preset):
    answer = model.answer(ASKED[0], passages=["The fox is 12 years old."], reader=backbone("numbers"))
    assert (answer.text, answer.kind, answer.evidence[0].holds_answer) == ("12", "phrase", True)
    preset = EMDR2ForOpenQA.from_preset("small", reader=backbone("numbers"), reranker=None)
    assert preset.answer("How old is the fox?", passages=["The fox is 12."], min_confidence=0).phrase == "12"


def test_it_is_saved_loaded_and_exported_with_the_model(make_model, backbone, tmp_path):
    model = make_model(span_reader="span")
    model.save_pretrained(tmp_path / "qa")
    assert AutoModel.from_pretrained(tmp_path / "qa").answer(ASKED[:3]) == model.answer(ASKED[:3])
    EMDR2FiDReader.from_pretrained(tmp_path / "qa")
    EMDR2SpanReader.from_pretrained(tmp_path / "qa").save_pretrained(tmp_path / "alone")
    alone = EMDR2SpanReader.from_backbones(tmp_path / "alone")
    assert alone.answer([example(TEXT)]) == model.span_reader.answer([example(TEXT)])
    export_model(tmp_path / "qa", tmp_path / "plain")
    assert torch.equal(stock(tmp_path / "plain/span_reader", TEXT)[0], stock(backbone("span"), TEXT)[0])


def test_a_model_of_the_wrong_kind_is_named(make_model):
    with pytest.raises(InputError, match="is no extractive model"):
        make_model(span_reader="bert")
    with pytest.raises(InputError, match="Give it as span_reader"):
        make_model(reader="span")
