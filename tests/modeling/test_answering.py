import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
import torch

from emdr2_hf import InputError
from plain import Plain
from tiny import ASKED, PASSAGES


def ids(passages):
    return [passage.id for passage in passages]


def test_retrieval_ranks_as_a_plain_loop(model, backbone):
    expected = Plain(backbone("minilm"), backbone("flan")).scores(ASKED[0], PASSAGES).detach().topk(5)
    hits = model.retrieve(ASKED[0], top_k=5)
    assert ids(hits) == [PASSAGES[row]["id"] for row in expected.indices]
    assert [hit.score for hit in hits] == pytest.approx(expected.values.tolist(), abs=1e-5)


@pytest.mark.parametrize("reader", ["t5", "flan", "bart"])
@pytest.mark.parametrize("ends_early", [False, True])
def test_answers_and_scores_equal_plain_greedy_decoding(make_model, backbone, reader, ends_early):
    model, plain = make_model(reader=reader), Plain(backbone("minilm"), backbone(reader))
    if ends_early:  # random weights seldom choose the end token, so give its role to one that they do choose
        end = int(model.generate(**model.prepare(ASKED[0], top_k=3))[0, 3])
        model.generation_config.eos_token_id = plain.tokenizer.eos_token_id = end
    for question, answer in zip(ASKED[:3], model.answer(ASKED[:3], top_k=[3, 1, 5]), strict=True):
        tokens, score = plain.greedy(question, [asdict(p) for p in answer.passages], 12)
        assert answer.text == model.reader.tokenizer.decode(tokens, skip_special_tokens=True).strip()
        assert answer.score == pytest.approx(score, abs=1e-3)


@pytest.mark.parametrize("settings", [{}, {"fast_path": False}, {"reader": "bart"}])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "top_k": 5}])
def test_generated_tokens_equal_stock_generate(make_model, backbone, settings, options):
    model = make_model(prior_weight=0.0, **settings)
    plain = Plain(backbone("minilm"), backbone(settings.get("reader", "flan")), prior_weight=0.0)
    evidence = plain.evidence(ASKED[0], PASSAGES[:4], torch.zeros(4))
    torch.manual_seed(0)
    expected = plain.seq2seq.generate(**evidence, max_new_tokens=12, forced_eos_token_id=None, **options)
    torch.manual_seed(0)
    assert model.generate(**model.prepare(ASKED[0], passages=PASSAGES[:4]), **options).tolist() == expected.tolist()


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}])
def test_answers_do_not_depend_on_batch_mates(model, options):
    together = model.answer(ASKED[:4], top_k=[1, 5, 2, 9], **options)
    alone = [model.answer(question, top_k=k, **options) for question, k in zip(ASKED, [1, 5, 2, 9], strict=False)]
    assert [len(answer.passages) for answer in together] == [1, 5, 2, 9]
    assert [answer.text for answer in together] == [answer.text for answer in alone]
    assert [answer.score for answer in together] == pytest.approx([answer.score for answer in alone], abs=1e-3)


def test_threads_with_different_k_give_the_serial_results(model):
    with ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(model.answer, ASKED[:8], range(1, 9)))
    assert threaded == list(map(model.answer, ASKED[:8], range(1, 9)))


def test_answering_ignores_and_keeps_training_mode(model):
    expected = model.answer(ASKED[0])
    assert model.train().answer(ASKED[0]) == expected
    assert all(module.training for module in model.modules())


def test_own_passages_need_no_index_and_get_a_uniform_prior(make_model):
    texts = [passage["text"] for passage in PASSAGES[:3]]
    with_prior, without = (make_model(passages=None, prior_weight=w).answer(ASKED[0], passages=texts) for w in (1, 0))
    assert (with_prior.text, with_prior.score) == (without.text, pytest.approx(without.score, abs=1e-4))
    assert [p["text"] for p in json.loads(json.dumps(with_prior.to_dict()))["passages"]] == texts


@pytest.mark.parametrize(("mass", "read"), [(0.4, "b"), (0.7, "ab"), (0.9, "abd"), (1.0, "abcd")])
def test_passage_mass_reads_the_fewest_passages_that_hold_it(model, mass, read):
    shares = {"a": 0.3, "b": 0.5, "c": 0.05, "d": 0.15}
    passages = [{"id": key, "text": f"The {key}.", "score": 0.05 * math.log(p)} for key, p in shares.items()]
    answer = model.answer(ASKED[0], passages=passages, passage_mass=mass)
    assert ids(answer.passages) == list(read)
    assert answer == model.answer(ASKED[0], passages=[p for p in passages if p["id"] in read])


@pytest.mark.parametrize("reader", ["flan", "bart"])
@pytest.mark.parametrize(
    "template", ["question: {question} title: {title} context: {text}", "{text} {question}", "{question}{text}"]
)
def test_reader_inputs_are_the_tokenised_template(make_model, reader, template):
    part = make_model(reader=reader, passages=None, reader_template=template, reader_max_length=64).reader
    passages = [*(row | {"text": row["text"][:9]} for row in PASSAGES[:3]), {"title": "", "text": " {so}  é\n"}]
    passages += [{"title": "", "text": "It is so. " * 40}] * template.endswith("{text}")
    texts = [template.format(question=ASKED[0], **passage) for passage in passages]
    expected = part.tokenizer(texts, truncation=True, max_length=64, padding=True, return_tensors="pt")
    assert torch.equal(part.prepare(ASKED[0], passages)["input_ids"][0], expected.input_ids)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.answer(" "), "non-empty string"),
        (lambda m: m.answer([ASKED[0], None]), "question 2"),
        (lambda m: m.answer(ASKED[0], top_k=-1), "top_k"),
        (lambda m: m.answer(ASKED[:2], top_k=[1]), "2 questions but 1"),
        (lambda m: m.answer(ASKED[0], passages="One text."), "as a list"),
        (lambda m: m.answer(ASKED[0], passages=[]), "at least one passage"),
        (lambda m: m.answer(ASKED[0], passages=[{"text": "a", "score": 1}, "b"]), "for all"),
        (lambda m: m.answer(ASKED[0], passage_mass=1.5), "at most 1"),
        (lambda m: m.answer(ASKED[0], num_beams=2, num_return_sequences=2), "one answer per question"),
        (lambda m: m.answer("so " * 600), "no room for a passage"),
        (lambda m: m.prepare(ASKED[:2], ["corn"]), "2 questions but 1 answer\\."),
        (lambda m: m(**m.prepare(ASKED[0])), "needs labels"),
        (lambda m: setattr(m, "index", None) or m.answer(ASKED[0]), "index_passages"),
    ],
)
def test_bad_calls_name_their_cause(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)
