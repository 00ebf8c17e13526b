"""Decoder-only readers, beside stock transformers."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

from emdr2_hf import EMDR2FiDReader, EMDR2ForOpenQA, InputError, export_model
from loopback_hub import Hub
from processes import Child
from tiny import ASKED, GOLD, PASSAGES

PROMPT = "{passages}\nQ: {question}"
both = pytest.mark.parametrize("name", ["chat", "gpt2"])


class Stock:
    def __init__(self, folder):
        self.model, self.tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        self.end = "<|turn|>" if self.tokenizer.chat_template else "\n"

    def prompt(self, question, passages):
        text = "\n\n".join(f"[{n}] {p.title}\n{p.text}" for n, p in enumerate(passages, 1)) + f"\nQ: {question}"
        return self.tokenizer(
            f"user: {text}<|turn|>\nassistant: " if self.end != "\n" else f"{text}\nAnswer:"
        ).input_ids

    def log_prob(self, question, passages, answer):
        prompt = self.prompt(question, passages)
        reply = self.tokenizer(" " * (self.end == "\n") + answer + self.end).input_ids
        labels = torch.tensor([[-100] * len(prompt) + reply])
        return -self.model(torch.tensor([prompt + reply]), labels=labels).loss * len(reply), len(reply)


@both
@pytest.mark.parametrize("low_memory", [False, True])
def test_losses_and_gradients_are_stock_transformers_whatever_the_padding(make_model, backbone, name, low_memory):
    model = make_model(reader=name, reader_prompt=PROMPT, max_answer_length=20, low_memory=low_memory)
    stock, depths = Stock(backbone(name)), [3, 1, 2]
    output = model(**model.prepare(ASKED[:3], GOLD[:3], depths))
    examples = list(zip(ASKED, model.retrieve(ASKED[:3], depths), GOLD, strict=False))
    totals, lengths = zip(*(stock.log_prob(*example) for example in examples), strict=True)
    marginals = [
        (torch.stack([stock.log_prob(q, [hit], a)[0] for hit in hits]) + prior[: len(hits)]).logsumexp(0)
        for (q, hits, a), prior in zip(examples, output.retrieval_log_probs, strict=True)
    ]
    torch.testing.assert_close(output.retriever_loss, -sum(marginals) / 3)
    torch.testing.assert_close(output.reader_loss, expected := -sum(totals) / sum(lengths))
    output.loss.backward(), expected.backward()
    for own, other in zip(model.reader.parameters(), stock.model.parameters(), strict=True):
        torch.testing.assert_close(own.grad, other.grad, atol=1e-4, rtol=1e-3)


@both
@pytest.mark.parametrize("beams", [1, 2])
def test_a_batchs_answers_are_stock_transformers_for_each_alone(make_model, backbone, name, beams):
    model, stock = make_model(reader=name, reader_prompt=PROMPT, max_answer_length=6), Stock(backbone(name))
    for question, answer in zip(ASKED, model.answer(ASKED[:3], [3, 1, 2], num_beams=beams), strict=False):
        prompt, ends = stock.prompt(question, answer.passages), [0, *stock.tokenizer(stock.end).input_ids]
        ids = stock.model.generate(torch.tensor([prompt]), max_new_tokens=6, eos_token_id=ends, num_beams=beams)
        reply = ids[0, len(prompt) :]
        steps = stock.model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert answer.text == stock.tokenizer.decode(reply, skip_special_tokens=True).strip()
        assert answer.score == pytest.approx(steps.gather(1, reply[:, None]).sum().item(), abs=1e-3)
        assert answer.truncated == (reply[-1] not in ends)
    if beams == 1:
        ids = model.generate(**model.prepare(ASKED[0]))
        assert model.reader.tokenizer.decode(ids[0], skip_special_tokens=True).strip() == model.answer(ASKED[0]).text


@pytest.mark.parametrize("name", ["flan", "bart", "chat"])
def test_an_answer_says_whether_it_was_cut_off(make_model, name):
    model = make_model(reader=name)
    assert model.answer(ASKED[0], min_new_tokens=3, max_new_tokens=3).to_dict()["truncated"] is True
    assert not model.answer(ASKED[0], eos_token_id=list(range(1, len(model.reader.tokenizer)))).truncated


def test_a_prompt_keeps_to_the_context_and_users_text_stays_text(make_model):
    model = make_model(reader="gpt2", top_k=12)
    assert 1 < len(model.answer(ASKED[0]).passages) < 12
    with pytest.warns(UserWarning, match="fills the reader's 500 tokens"):
        batch = model.prepare("Why?", "so", passages=["<|end|> " * 500, "short"])
    text = model.reader.tokenizer.decode(batch["prompt_input_ids"][0, 0])
    assert batch["prompt_input_ids"].shape[2] == 500 and text.endswith("Why?\nAnswer:") and "<|end|>" not in text
    with pytest.raises(InputError, match="leaves no room for a passage"):
        model.answer("Why? " * 120)
    with pytest.raises(InputError, match="needs a seq2seq reader"):
        model.answer("Why?", decoding="marginal")
    with pytest.raises(InputError, match=r"must hold \{passages\} and \{question\}"):
        model.config.reader_prompt = "{question}"


def test_it_streams_the_answer_alone(make_model):
    model = make_model(reader="chat")
    streamer = TextIteratorStreamer(model.reader.tokenizer, skip_special_tokens=True)
    assert model.answer(ASKED[0], streamer=streamer).text == "".join(streamer).strip() != ""


@both
def test_it_trains_with_adapters_and_a_pool_and_saves_and_exports(train, backbone, tmp_path, name):
    train(f"--reader {backbone(name)} --reader-lora-rank 2 --pool-size 5 --max-steps 2 --learning-rate 1e-2")
    model, stock = (
        EMDR2ForOpenQA.from_pretrained(tmp_path / "run"),
        AutoModelForCausalLM.from_pretrained(backbone(name)),
    )
    export_model(model, tmp_path / "plain", part="reader")
    ids = torch.arange(2, 20)[None]
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "plain/reader")(ids).logits
    torch.testing.assert_close(exported, model.reader.seq2seq(ids).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(exported, stock(ids).logits, atol=1e-3)
    assert (
        EMDR2FiDReader.from_pretrained(tmp_path / "run").tokenizer.chat_template == model.reader.tokenizer.chat_template
    )


BY_NAME = """
import sys, pytest, safetensors.torch, torch, tiny
from emdr2_hf import *
retriever, folder = sys.argv[1:]
model = EMDR2ForOpenQA.from_backbones(retriever, "me/chat", reader_by_name=True, max_answer_length=4, top_k=2)
model.index_passages(tiny.PASSAGES)
EMDR2Trainer(model, EMDR2TrainingArguments(folder, max_steps=1, precision="fp32"), tiny.QUESTIONS).train()
saved = lambda: [name for name in safetensors.torch.load_file(f"{folder}/model.safetensors") if "reader" in name]
assert saved() == ["reader.seq2seq.absent"]
model.push_to_hub("me/qa", with_index=True)
assert EMDR2ForOpenQA.from_pretrained("me/qa").answer(tiny.ASKED[0]) == model.answer(tiny.ASKED[0])
assert EMDR2FiDReader.from_pretrained(folder, dtype="bfloat16").seq2seq.dtype == torch.bfloat16
next(model.reader.parameters()).data += 1
with pytest.warns(UserWarning, match="so they are saved with it"):
    model.save_pretrained(folder)
assert EMDR2ForOpenQA.from_pretrained(folder).answer(tiny.ASKED[0]) == model.answer(tiny.ASKED[0])
"""


def test_a_frozen_reader_is_saved_as_its_name_and_commit(make_model, backbone, tmp_path):
    hub = Hub()
    try:
        hub.commit("me/chat", {path.name: path.read_bytes() for path in Path(backbone("chat")).iterdir()})
        variables, pinned = hub.variables(tmp_path / "home", "dummy"), hub.heads["me/chat", "main"]
        Child(BY_NAME, backbone("minilm"), tmp_path / "run", **variables).wait()
        assert pinned.encode() in hub.files("me/qa")["config.json"]
    finally:
        hub.shutdown()
    with pytest.raises(InputError, match="needs a repository of the Hub"):
        make_model(reader="chat", reader_by_name=True)


def test_another_reader_can_answer(model, make_model, backbone):
    other = make_model(reader="chat", max_answer_length=128)
    expected = other.answer(ASKED[0], max_new_tokens=5)
    for given in (other, other.reader, backbone("chat")):
        assert model.answer(ASKED[0], reader=given, max_new_tokens=5) == expected
    with pytest.raises(InputError, match="A reader is an instance of a subclass of Reader"):
        model.answer(ASKED[0], reader=PASSAGES)
