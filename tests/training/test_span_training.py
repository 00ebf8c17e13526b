"""The span reader's loss against a plain implementation, and its place in a run."""

import signal

import pytest
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

from emdr2_hf import EMDR2ForOpenQA, EMDR2Trainer, EMDR2TrainingArguments, Example, export_model
from processes import Child
from runs import assert_same_run, at_step, logged, weights
from tiny import ASKED, GOLD, QUESTIONS, UNANSWERABLE, write_rows

TWICE, ONCE, NEVER = "The fox lives in the wood and eats in the wood", "The owl is in the wood", "The hen eats corn"


class Plain:
    """Stock transformers, one passage at a time, with loops over the spans."""

    def __init__(self, folder):
        self.model = AutoModelForQuestionAnswering.from_pretrained(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def odds(self, text, answers):
        """Against no answer: those of all the first tokens, of all the last tokens, and of the right spans."""
        inputs = self.tokenizer(ASKED[0], text, return_tensors="pt", return_offsets_mapping=True)
        offsets, output = inputs.pop("offset_mapping")[0], self.model(**inputs)
        starts, ends = ((logits[0] - logits[0, 0]).exp() for logits in (output.start_logits, output.end_logits))
        tokens = [n for n, part in enumerate(inputs.sequence_ids()) if part == 1 and offsets[n, 0] < offsets[n, 1]]
        right = [starts[a] * ends[b] for a in tokens for b in tokens if text[offsets[a, 0] : offsets[b, 1]] in answers]
        return starts[tokens].sum(), ends[tokens].sum(), sum(right, torch.zeros(()))

    def loss_and_likelihoods(self, texts, answers):
        starts, ends, right = map(torch.stack, zip(*(self.odds(text, answers) for text in texts), strict=True))
        no_answer = 1 / ((1 + starts) * (1 + ends))
        together = right.sum() / ((1 + starts.sum()) * (1 + ends.sum()))
        return -together.log() - no_answer[right == 0].log().mean(), (right * no_answer).detach()


def gradients(module):
    return {name: weight.grad for name, weight in module.named_parameters()}


@pytest.mark.parametrize(("name", "low_memory"), [("span", False), ("span-roberta", True)])
def test_the_losses_and_gradients_are_a_plain_implementations(make_model, backbone, name, low_memory):
    model, plain = make_model(span_reader=name, low_memory=low_memory), Plain(backbone(name))
    texts, answers = [NEVER, TWICE, ONCE], ["in the wood", "wood"]
    output = model(**model.prepare([{"question": ASKED[0], "answers": answers}], passages=texts))
    loss, likelihoods = plain.loss_and_likelihoods(texts, answers)
    torch.testing.assert_close(output.span_reader_loss, loss)
    torch.testing.assert_close(output.retriever_loss, -(likelihoods * output.retrieval_log_probs.exp()).sum().log())
    torch.testing.assert_close(output.loss, output.reader_loss + output.retriever_loss + loss)

    output.loss.backward()  # all of it, so any gradient through Equation 6 would show
    loss.backward()
    torch.testing.assert_close(gradients(model.span_reader.extractor), gradients(plain.model), atol=1e-4, rtol=1e-3)


def test_a_questions_loss_does_not_depend_on_its_batch(make_model):
    model, groups = make_model(span_reader="span"), [[TWICE + " It is so." * 120, NEVER], [NEVER], [ONCE, NEVER, TWICE]]
    together = model(**model.prepare(ASKED[:3], ["wood"] * 3, passages=groups)).span_reader_loss
    each = [model(**model.prepare(q, "wood", passages=g)).span_reader_loss for q, g in zip(ASKED, groups, strict=False)]
    assert each[1] == 0 < min(each[0], each[2])
    torch.testing.assert_close(together, sum(each) / 3)


@pytest.mark.parametrize(("answer", "objective"), [("under the hill", "emdr2"), ("No", "distillation")])
def test_an_answer_that_no_passage_spells_trains_only_the_reader_that_writes(make_model, answer, objective):
    model = make_model(span_reader="span", objective=objective)
    model(**model.prepare(ASKED[0], answer, passages=[TWICE, "No fox lives there"])).loss.backward()
    norms = {
        name: sum(float(weight.grad.abs().sum()) for weight in part.parameters() if weight.grad is not None)
        for name, part in model.named_children()
    }
    assert norms["reader"] > 1
    assert norms["retriever"] + norms["span_reader"] == pytest.approx(0, abs=1e-3)


def test_it_learns_the_answers_and_to_find_none_for_unanswerable_questions(make_model, tmp_path):
    model = make_model(span_reader="span", lexical="bm25", top_k=2)
    frozen = ["reader", "question_tower", "passage_tower"]
    options = {"batch_size": 12, "span_reader_learning_rate": 1e-2, "dropout": False}
    args = EMDR2TrainingArguments(tmp_path, max_steps=60, holdout=0, freeze=frozen, **options)
    EMDR2Trainer(model, args, QUESTIONS + UNANSWERABLE).train()

    def examples(questions):
        return list(map(Example, questions, model.retrieve(questions)))

    assert [reading.text for reading in model.span_reader.answer(examples(ASKED))] == GOLD
    unanswerable = model.span_reader.span_scores(examples([row["question"] for row in UNANSWERABLE]))
    assert max(margin for own in unanswerable for scores in own for margin in scores.best(1).values()) < -3


@pytest.fixture
def flags(backbone, tmp_path):
    file = write_rows(tmp_path / "questions.jsonl", QUESTIONS + UNANSWERABLE)
    return f"--span-reader {backbone('span')} --train-questions {file} --holdout 0 --lexical bm25"


def test_a_run_resumes_and_saves_memory_without_changing(train, train_command, flags, tmp_path):
    train(flags)
    train(f"{flags} --low-memory --no-dropout --micro-batch-size 1", "lean")
    train(f"{flags} --no-dropout", "plain")
    assert min(logged(tmp_path / "run", "train/span_reader_loss").values()) > 0
    assert_same_run(tmp_path / "plain", tmp_path / "lean")
    stop = at_step(2, "os.kill(os.getpid(), signal.SIGTERM)")
    Child(stop, *train_command(tmp_path / "broken", flags)).wait(128 + signal.SIGTERM)
    assert "Resuming after step 2" in "".join(train(flags, "broken"))
    assert_same_run(tmp_path / "run", tmp_path / "broken", exact=True)


def test_lora_trains_only_its_adapters_and_is_folded_into_an_export(train, flags, backbone, tmp_path):
    train(f"{flags} --reader-lora-rank 2")
    start = Plain(backbone("span")).model.state_dict()
    saved = {name.removeprefix("span_reader.extractor."): value for name, value in weights(tmp_path / "run").items()}
    kept = {name.replace(".base_layer", ""): value for name, value in saved.items()}
    torch.testing.assert_close({name: kept[name] for name in start}, start, rtol=0, atol=0)

    reader = EMDR2ForOpenQA.from_pretrained(tmp_path / "run").span_reader
    export_model(tmp_path / "run", tmp_path / "plain", part="span_reader")
    inputs = reader.tokenizer(ASKED[0], TWICE, return_tensors="pt")
    exported, untrained = (Plain(folder).model for folder in (tmp_path / "plain/span_reader", backbone("span")))
    torch.testing.assert_close(exported(**inputs).start_logits, reader(**inputs).start_logits)
    assert not torch.allclose(exported(**inputs).start_logits, untrained(**inputs).start_logits, atol=1e-3)


def test_only_its_top_layers_can_train(train, flags, backbone, tmp_path):
    train(f"{flags} --span-reader-layers 1")
    start, saved = Plain(backbone("span")).model.state_dict(), weights(tmp_path / "run")
    changed = {name for name in start if not torch.equal(start[name], saved[f"span_reader.extractor.{name}"])}
    top = {name for name in start if ".layer.1." in name or name.startswith("qa_outputs")}
    assert {name for name in top if name.endswith("weight")} <= changed <= top


def test_frozen_it_still_teaches_the_retriever(make_model, backbone, tmp_path):
    model = make_model(span_reader="span", lexical="bm25")
    args = EMDR2TrainingArguments(tmp_path, max_steps=1, holdout=0, freeze=["reader", "span_reader"])
    with pytest.warns(UserWarning, match="skipped 3 questions marked as unanswerable"):
        EMDR2Trainer(model, args, QUESTIONS + UNANSWERABLE).train()
    assert logged(tmp_path, "train/reader_loss")[1] == 0 < logged(tmp_path, "train/grad_norm")[1]
    assert not logged(tmp_path, "train/span_reader_loss")
    torch.testing.assert_close(model.span_reader.extractor.state_dict(), Plain(backbone("span")).model.state_dict())
