"""Three implementations of a training loss and of an answer, for questions and K retrieved passages each.

All start from text, so tokenising counts, and all train the retriever on both questions and passages.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer, RagTokenForGeneration
from transformers.modeling_outputs import BaseModelOutput

from emdr2_hf import EMDR2ForOpenQA, Passage

MAX_ANSWER_LENGTH = 32
TEMPERATURE = 0.05
Groups = Sequence[Sequence[Passage]]


class Plain(nn.Module):
    """EMDR2 as one would first write it on stock transformers, for a sentence-transformers encoder.

    The passages are one batch, padded to the longest. The single-passage likelihoods take a second pass through
    encoder and decoder, without gradients. Answers come from stock `generate`.
    """

    def __init__(self, retriever: str, reader: str) -> None:
        super().__init__()
        self.tower = AutoModel.from_pretrained(retriever, add_pooling_layer=False)
        self.seq2seq = AutoModelForSeq2SeqLM.from_pretrained(reader)
        self.tower_tokenizer, self.tokenizer = map(AutoTokenizer.from_pretrained, (retriever, reader))

    def loss(self, questions: list[str], groups: Groups, answers: list[str]) -> Tensor:
        inputs, labels = self.read(questions, groups), self.labels(answers)
        labels = labels.masked_fill(labels == self.tokenizer.pad_token_id, -100)
        reader_loss = self.seq2seq(**self.fuse(inputs, len(questions)), labels=labels, use_cache=False).loss
        with torch.no_grad():
            repeated = labels.repeat_interleave(len(groups[0]), 0)
            start = self.seq2seq.config.decoder_start_token_id
            ids = functional.pad(repeated[:, :-1].clamp(min=0), (1, 0), value=start)
            logits = self.seq2seq(**inputs, decoder_input_ids=ids, use_cache=False).logits
            losses = functional.cross_entropy(logits.flatten(0, 1), repeated.flatten(), reduction="none")
            likelihoods = -losses.view(len(questions), len(groups[0]), -1).sum(2)
        return reader_loss - (likelihoods + self.logits(questions, groups).log_softmax(1)).logsumexp(1).mean()

    @torch.no_grad()
    def answer(self, questions: list[str], groups: Groups) -> list[str]:
        fused = self.fuse(self.read(questions, groups), len(questions))
        return self.texts(self.seq2seq.generate(**fused, max_new_tokens=MAX_ANSWER_LENGTH))

    def logits(self, questions: list[str], groups: Groups) -> Tensor:
        passages = self.embed([f"{p.title}. {p.text}" for group in groups for p in group])
        return (passages.unflatten(0, (len(groups), -1)) * self.embed(questions)[:, None]).sum(2) / TEMPERATURE

    def embed(self, texts: list[str]) -> Tensor:
        inputs = self.tower_tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        states = self.tower(**inputs.to(self.tower.device)).last_hidden_state
        return functional.normalize((states * inputs.attention_mask[..., None]).sum(1))

    def read(self, questions: list[str], groups: Groups) -> dict[str, Tensor]:
        pairs = zip(questions, groups, strict=True)
        texts = [f"question: {question} title: {p.title} context: {p.text}" for question, group in pairs for p in group]
        inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
        return dict(inputs.to(self.seq2seq.device))

    def fuse(self, inputs: dict[str, Tensor], questions: int) -> dict[str, object]:
        states = self.seq2seq.get_encoder()(**inputs).last_hidden_state
        outputs = BaseModelOutput(last_hidden_state=states.view(questions, -1, states.shape[2]))
        return {"encoder_outputs": outputs, "attention_mask": inputs["attention_mask"].view(questions, -1)}

    def labels(self, answers: list[str]) -> Tensor:
        options = {"padding": True, "truncation": True, "max_length": MAX_ANSWER_LENGTH, "return_tensors": "pt"}
        return self.tokenizer(text_target=answers, **options).input_ids.to(self.seq2seq.device)

    def texts(self, ids: Tensor) -> list[str]:
        return [text.strip() for text in self.tokenizer.batch_decode(ids, skip_special_tokens=True)]


class Rag(nn.Module):
    """transformers' RAG-Token around the same encoder and seq2seq model. It is another method, with other answers."""

    def __init__(self, plain: Plain) -> None:
        super().__init__()
        self.plain = plain
        self.rag = RagTokenForGeneration(question_encoder=plain.tower, generator=plain.seq2seq)

    def loss(self, questions: list[str], groups: Groups, answers: list[str]) -> Tensor:
        labels = functional.pad(self.plain.labels(answers), (1, 0))  # RAG's labels begin with the start token
        scores = self.plain.logits(questions, groups)
        return self.rag(**self.contexts(questions, groups), doc_scores=scores, labels=labels).loss.mean()

    @torch.no_grad()
    def answer(self, questions: list[str], groups: Groups) -> list[str]:
        scores = torch.tensor([[p.score / TEMPERATURE for p in group] for group in groups], device=self.rag.device)
        tokens = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": self.plain.tokenizer.eos_token_id}
        inputs = self.contexts(questions, groups)
        return self.plain.texts(
            self.rag.generate(**inputs, doc_scores=scores, max_length=MAX_ANSWER_LENGTH + 1, **tokens)
        )

    def contexts(self, questions: list[str], groups: Groups) -> dict[str, object]:
        inputs = self.plain.read(questions, groups)
        return {f"context_{name}": value for name, value in inputs.items()} | {"n_docs": len(groups[0])}


class Ours(nn.Module):
    """Contenders may share a model, so each sets its settings for its own turn."""

    def __init__(self, model: EMDR2ForOpenQA, **settings: float) -> None:
        super().__init__()
        self.model, self.settings = model, {"low_memory": False} | settings

    def loss(self, questions: list[str], groups: Groups, answers: list[str]) -> Tensor:
        self.model.config.update(self.settings)
        return self.model(**self.model.prepare(questions, answers, passages=groups)).loss

    def answer(self, questions: list[str], groups: Groups) -> list[str]:
        self.model.config.update(self.settings)
        return [answer.text for answer in self.model.answer(questions, passages=groups)]
