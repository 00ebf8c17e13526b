"""A model that stops early. Its span reader marks numbers, and the passages come with their ranking."""

import pytest

from emdr2_hf import Passage

AGE = "How old is the red fox?"


@pytest.fixture
def model(make_model):
    return make_model(span_reader="numbers", passages=None, lexical="bm25", stop_early=True, min_confidence=0.45)


@pytest.fixture
def read(model):
    """An entry for each window that the span reader gets."""
    windows = []
    model.span_reader.extractor.register_forward_hook(lambda _, __, out: windows.extend(out.start_logits))
    return windows


def ranked(*rows):
    """From each passage's text, its score and its relevance."""
    return [
        Passage(id=f"page {number}", title="", text=text, score=score, scores={"reranker": relevance})
        for number, (text, score, relevance) in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("first", "behind", "count", "expected"),
    [
        ("The red fox is 7.", 4.0, 1, "7"),  # a sure span needs no rival
        ("The red fox is old.", 4.0, 2, "8"),  # a passage without one does
        ("The red fox is old.", 6.0, 1, None),  # but not one that is far behind
    ],
)
def test_a_further_passage_is_read_only_if_it_could_win(model, read, first, behind, count, expected):
    passages = ranked((first, 9.0, 5.0), ("The fox is 8.", 9 - behind, 5.0), ("The owl is 9.", 0.0, -5.0))
    answer = model.answer(AGE, passages=passages, min_confidence=0)
    assert len(read) == count and len(answer.passages) == 3
    assert answer.phrase == expected if expected else "8" not in answer.phrase


def test_a_document_that_could_say_otherwise_is_read_however_sure_the_first_is(model, read):
    passages = ranked(("The red fox is 7.", 9.0, 5.0), ("The red fox is 8.", 3.0, 4.0), ("The owl is 9.", 2.0, 4.0))
    answer = model.answer(AGE, passages=passages)
    assert (answer.text, [other.text for other in answer.alternatives], len(read)) == ("7", ["8"], 2)


@pytest.mark.parametrize("trained", [False, True])
def test_an_off_topic_question_gets_no_reader_and_is_declined(model, read, trained):
    if trained:
        del model.config.choice["close_calls"]
    model.reader.seq2seq.lm_head.register_forward_hook(lambda *_: read.append(None))
    passages = ranked(("The hen is 7.", 0.0, -11.0))
    assert model.answer(AGE, passages=passages).text is None
    forced = model.answer(AGE, passages=passages, min_confidence=0)
    assert (forced.text, forced.confidence, read) == ("The hen is 7.", 0.0, [])


def test_a_re_ranker_of_another_scale_declines_nothing_by_itself(model):
    assert model.answer(AGE, passages=ranked(("The red fox is 7.", 0.0, -11.0)), min_confidence=0).phrase == "7"


def test_without_the_setting_every_passage_is_read(model, read):
    model.config.stop_early = False
    model.answer(AGE, passages=ranked(("The hen is 7.", 9.0, -11.0), ("The owl is 9.", 0.0, -11.0)))
    assert len(read) == 2


def test_a_batch_gives_the_answers_of_single_questions(model):
    groups = [
        ranked(("The red fox is 7.", 9.0, 5.0), ("The fox is 8.", 5.0, 5.0)),
        ranked(("The hen is 7.", 0.0, -11.0)),
        ranked(("The red fox is old.", 9.0, 5.0), ("The fox is 8.", 8.0, 5.0)),
    ]
    for together, passages in zip(model.answer([AGE] * 3, passages=groups), groups, strict=True):
        alone = model.answer(AGE, passages=passages)
        assert (together.text, together.confidence) == (alone.text, pytest.approx(alone.confidence, abs=1e-4))
