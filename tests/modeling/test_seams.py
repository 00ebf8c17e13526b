"""Each seam carries something other than what it was made for."""

import warnings

import pytest
import torch

import tiny
from emdr2_hf import EMDR2Config, EMDR2FiDReader, EMDR2Trainer, EMDR2TrainingArguments, load_questions
from emdr2_hf.modeling.readers.base import Likelihoods, Reading
from tiny import ASKED, GOLD, PASSAGES, QUESTIONS


class Matching:
    """A reader with no network: an answer is likely if the passage holds its last word."""

    def answer(self, examples, log_prior, **options):
        return Reading(
            [example.passages[0].text for example in examples], log_prior[:, 0].tolist(), [False] * len(examples)
        )

    def likelihoods(self, batch, log_prior, needs):
        labels = batch["labels"]
        last = labels.gather(1, (labels >= 0).sum(1, keepdim=True) - 2)
        holds = (batch["input_ids"] == last[..., None]).any(-1)
        return Likelihoods(alone=torch.where(holds, 0.0, -5.0)[..., None] * (labels >= 0)[:, None])


def test_a_reader_with_only_the_interface_answers_and_teaches(model, tmp_path, monkeypatch):
    monkeypatch.setattr(EMDR2FiDReader, "method", Matching())
    monkeypatch.setattr(model.reader.seq2seq, "encoder", None)
    monkeypatch.setattr("emdr2_hf.training.memory.activation_bytes", lambda *_: 0)
    monkeypatch.setattr("emdr2_hf.training.loop.load_weights", None)
    model.config.top_k = 12
    settings = {"max_steps": 25, "batch_size": 12, "learning_rate": 1e-2, "dropout": False, "freeze": "reader"}
    trainer = EMDR2Trainer(model, EMDR2TrainingArguments(tmp_path, **settings), QUESTIONS, test_dataset=QUESTIONS)
    before, after = (scores["recall@1"] for scores in trainer.train().scores["test"].values())
    assert before < 0.5 < 0.9 < after
    assert model.answer(ASKED[0]).text == PASSAGES[0]["text"]


@pytest.mark.parametrize("lexical", [None, "bm25"])
def test_search_and_training_share_one_sum(make_model, monkeypatch, lexical):
    model, sums = make_model(lexical=lexical), []

    def doubled(terms, weights):
        sums.append(list(weights))
        return 2 * sum(weights[name] * terms[name] for name in weights)

    before = [passage.score for passage in model.retrieve(ASKED[0])]
    for user in ("retrieval.search", "modeling.retriever"):
        monkeypatch.setattr(f"emdr2_hf.{user}.total_score", doubled)
    found = [passage.score for passage in model.retrieve(ASKED[0])]
    batch = {k: v for k, v in model.prepare(ASKED[0], GOLD[0]).items() if k.startswith(("question_", "passage_"))}
    assert model.retriever(**batch).scores[0].tolist() == pytest.approx(found, rel=1e-4)
    assert found == pytest.approx([2 * score for score in before])
    assert sums == [["dense", "bm25"][: 1 + bool(lexical)]] * 3


@pytest.mark.parametrize(
    "call",
    [
        lambda m, _: m.index_passages(["so " * 600], split="never"),
        lambda m, _: m.answer("Why?", passages=["so " * 600]),
        lambda m, _: m.retrieve("so " * 200),
        lambda m, _: m.prepare("Why?", "so " * 50),
        lambda m, _: m.half().run_on("cpu"),
        lambda m, _: EMDR2Config(topk=3),
        lambda m, _: load_questions([QUESTIONS[0], {"question": "Why?", "is_impossible": True}]),
        lambda m, path: (next(m.parameters()).data.mul_(2), m.save_pretrained(path)),
        lambda m, path: EMDR2Trainer(m, EMDR2TrainingArguments(path, max_steps=1), tiny.QUESTIONS[:1] * 2).train(),
    ],
)
def test_a_warning_points_at_the_callers_line(model, tmp_path, call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        call(model, tmp_path)
    places = {(warning.filename, warning.lineno) for warning in caught if warning.category is UserWarning}
    assert places == {(__file__, call.__code__.co_firstlineno)}
