"""What the reader is given, and what an answer says about its sources."""

import json
import math

import pytest
import torch

from emdr2_hf import InputError, Passage
from emdr2_hf.readers.citing import find_offsets
from plain import Plain
from tiny import ASKED, GOLD, PLACES

ARTICLE = [{"id": place, "title": "fox" if n < 5 else "owl", "text": f"the {place}"} for n, place in enumerate(PLACES)]


def read(model, identifier):
    batch = model.prepare("Where?", where={"id": identifier})
    return model.reader.tokenizer.decode(batch["input_ids"][0, 0]).partition("context: ")[2]


@pytest.mark.parametrize(
    ("hit", "expected"),
    [("wood", "wood barn river"), ("river", "barn river garden"), ("hill", "river garden hill"), ("yard", "yard")],
)
def test_neighbours_come_from_the_hits_article(make_model, hit, expected):
    assert read(make_model(passages=ARTICLE, neighbor_padding=True), hit).replace("the ", "") == f"{expected}</s>"


def test_neighbours_only_fill_the_room_that_the_hit_leaves(make_model):
    length = make_model(passages=ARTICLE).prepare("Where?", where={"id": "river"})["input_ids"].shape[-1]
    model = make_model(passages=ARTICLE, neighbor_padding=True)
    for room, expected in ((1, "barn the river"), (3, "the barn the river the")):
        model.config.reader_max_length = length + room
        assert read(model, "river") == f"{expected}</s>"


def test_passages_are_judged_without_their_neighbours_unless_asked(make_model):
    def losses(**settings):
        model = make_model(**settings)
        output = model(**model.prepare(ASKED[:2], GOLD[:2]))
        return pytest.approx(output.reader_loss.item()), pytest.approx(output.retriever_loss.item())

    bare, paper = losses(), losses(neighbor_padding=True)
    shared = losses(neighbor_padding=True, neighbors_in_likelihoods=True)
    assert bare[0].expected != paper[0] and paper[0].expected == shared[0]
    assert bare[1].expected == paper[1] and paper[1].expected != shared[1]


def test_closed_book_is_the_plain_model_on_the_question(make_model, backbone):
    model, plain = make_model(passages=None, top_k=0), Plain(backbone("minilm"), backbone("flan"))
    inputs = plain.tokenizer(f"question: {ASKED[0]}", return_tensors="pt")
    expected = plain.seq2seq(**inputs, labels=plain.labels(GOLD[0])).loss
    torch.testing.assert_close(model(**model.prepare(ASKED[0], GOLD[0])).loss, expected)


@pytest.mark.parametrize("fast_path", [True, False])
def test_reliance_is_the_stock_models_share_of_cross_attention(make_model, backbone, fast_path):
    model, plain = make_model(fast_path=fast_path, max_answer_length=4), Plain(backbone("minilm"), backbone("flan"))
    answer = model.answer(ASKED[0])
    passages = [{"title": p.title, "text": p.text} for p in answer.passages]
    ids, _ = plain.greedy(ASKED[0], passages, 4)
    evidence = plain.evidence(ASKED[0], passages, plain.log_prior(ASKED[0], passages))
    layers = plain.seq2seq(
        **evidence, decoder_input_ids=torch.tensor([ids[:-1]]), output_attentions=True
    ).cross_attentions
    shares = torch.stack(layers).mean((0, 1, 2, 3)).split([plain.input_ids(ASKED[0], p).shape[1] for p in passages])
    assert [p.reliance for p in answer.passages] == pytest.approx([share.sum().item() for share in shares], abs=1e-4)


@pytest.mark.parametrize(
    ("answer", "text", "expected"),
    [
        ("art", "Art at a party: ART.", ["Art", "ART"]),
        ("1, 5 km", "It is 1,5\nkm", ["1,5\nkm"]),
        ("C++ (old)", "in C++ (old).", ["C++ (old)"]),
        ("北京", "他住在北京市", ["北京"]),
        ("", "anything", []),
    ],
)
def test_offsets_mark_whole_words(answer, text, expected):
    assert [text[start:end] for start, end in find_offsets(answer, text)] == expected


def test_min_score_declines_and_results_are_json(model):
    answer = model.answer(ASKED[0])
    assert model.answer(ASKED[0], min_score=answer.score - 0.01).text == answer.text
    declined = json.loads(json.dumps(model.answer(ASKED[0], min_score=answer.score + 0.01).to_dict()))
    keys = "answer kind phrase score confidence relevance truncated evidence links alternatives unsupported"
    assert list(declined) == [*keys.split(), "reviewed", "passages"]
    assert (declined["answer"], len(declined["passages"])) == (None, 3)
    assert model.answer(ASKED[0], passages=declined["passages"]).score == pytest.approx(answer.score, abs=1e-4)
    with pytest.raises(InputError, match="log-probability"):
        model.answer(ASKED[0], min_score=math.e)


@pytest.mark.parametrize("method", ["answer", "prepare"])
@pytest.mark.parametrize("extra", [{}, {"score": 0.5}, {"_neighbors": ("It was so. " * 300, "")}])
def test_a_given_passage_that_is_cut_is_reported(model, method, extra):
    passages = [Passage(id="", title="", text=text, **extra) for text in ("It is so. " * 300, "It is short.")]
    with pytest.warns(UserWarning, match="1 given passage fills the reader's 512"):
        getattr(model, method)(ASKED[:2], passages=passages)


def test_cut_passages_are_counted_over_all_batches(model):
    with pytest.warns(UserWarning, match="2 given passages fill"):
        model.answer(ASKED[:2], passages=[["It is so. " * 300], ["It was so. " * 300]], batch_size=1)


def test_a_question_or_an_answer_that_is_cut_is_reported(model):
    with pytest.warns(UserWarning, match="1 question fills the retriever's 128 tokens"):
        model.retrieve("fox " * 200)
    with pytest.warns(UserWarning, match="1 answer exceeds max_answer_length"):
        model.prepare(ASKED[0], "fox " * 20)


def test_passages_may_come_from_a_generator(model):
    assert [p.text for p in model.answer(ASKED[0], passages=iter(["fox", "owl"])).passages] == ["fox", "owl"]
