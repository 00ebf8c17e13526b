import math
from collections import defaultdict

import pytest
import torch

from plain import Plain
from tiny import ASKED, PASSAGES

LIMIT = 4


@pytest.fixture
def parts(make_model, backbone):
    model = make_model(max_answer_length=LIMIT, top_k=4)
    plain, groups = Plain(backbone("minilm"), backbone("flan")), model.retrieve(ASKED[:3])
    return model, plain, [[{"title": p.title, "text": p.text} for p in group] for group in groups]


def test_marginal_decoding_is_a_weighted_vote(parts):
    model, plain, groups = parts
    for answer, question, passages in zip(model.answer(ASKED[:3], decoding="marginal"), ASKED, groups, strict=False):
        votes = defaultdict(float)
        for passage, prior in zip(passages, plain.log_prior(question, passages).tolist(), strict=True):
            ids, log_prob = plain.greedy(question, [passage], LIMIT)
            votes[tuple(ids)] += math.exp(log_prob + prior)
        best = max(votes, key=votes.get)
        assert answer.text == plain.tokenizer.decode(best, skip_special_tokens=True).strip()
        assert answer.score == pytest.approx(math.log(votes[best]), abs=1e-3)


@torch.no_grad()
def test_marginal_token_decoding_mixes_each_tokens_probabilities(parts):
    model, plain, groups = parts
    for answer, question, passages in zip(
        model.answer(ASKED[:3], decoding="marginal_token"), ASKED, groups, strict=False
    ):
        prior, ids, total = plain.log_prior(question, passages).exp(), [0], 0.0
        while len(ids) <= LIMIT and plain.tokenizer.eos_token_id not in ids:
            outputs = (
                plain.seq2seq(plain.input_ids(question, p), decoder_input_ids=torch.tensor([ids])) for p in passages
            )
            best = (prior @ torch.stack([output.logits[0, -1].softmax(0) for output in outputs])).max(0)
            ids.append(int(best.indices))
            total += math.log(best.values)
        assert answer.text == plain.tokenizer.decode(ids, skip_special_tokens=True).strip()
        assert answer.score == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("reader", ["flan", "bart"])
@pytest.mark.parametrize("decoding", ["marginal", "marginal_token"])
def test_with_copies_of_one_passage_beams_give_that_passages_answer(make_model, decoding, reader):
    model = make_model(reader=reader, passages=None)
    expected = model.answer(ASKED[:2], passages=PASSAGES[:1], num_beams=3)
    found = model.answer(ASKED[:2], passages=PASSAGES[:1] * 2, num_beams=3, decoding=decoding)
    assert [answer.text for answer in found] == [answer.text for answer in expected]
