"""Three implementations of a training loss and of an answer, for one question and its retrieved passages.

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

    def loss(self, question: str, passages: Sequence[Passage], answer: str) -> Tensor:
        inputs, labels = self.read(question, passages), self.labels(answer)
        reader_loss = self.seq2seq(**self.fuse(inputs), labels=labels, use_cache=False).loss
        with torch.no_grad():
            repeated = labels.repeat(len(passages), 1)
            logits = self.seq2seq(**inputs, labels=repeated, use_cache=False).logits
            likelihoods = logits.log_softmax(-1).gather(2, repeated[..., None]).sum((1, 2))
        return reader_loss - (likelihoods + self.logits(question, passages).log_softmax(0)).logsumexp(0)

    @torch.no_grad()
    def answer(self, question: str, passages: Sequence[Passage]) -> str:
        fused = self.fuse(self.read(question, passages))
        return self.text(self.seq2seq.generate(**fused, max_new_tokens=MAX_ANSWER_LENGTH))

    def logits(self, question: str, passages: Sequence[Passage]) -> Tensor:
        return self.embed([f"{p.title}. {p.text}" for p in passages]) @ self.embed([question])[0] / TEMPERATURE

    def embed(self, texts: list[str]) -> Tensor:
        inputs = self.tower_tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
        states = self.tower(**inputs.to(self.tower.device)).last_hidden_state
        return functional.normalize((states * inputs.attention_mask[..., None]).sum(1))

    def read(self, question: str, passages: Sequence[Passage]) -> dict[str, Tensor]:
        texts = [f"question: {question} title: {p.title} context: {p.text}" for p in passages]
        inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=512, return_tensors="pt")
        return dict(inputs.to(self.seq2seq.device))

    def fuse(self, inputs: dict[str, Tensor]) -> dict[str, object]:
        states = self.seq2seq.encoder(**inputs).last_hidden_state.flatten(0, 1)[None]
        mask = inputs["attention_mask"].flatten()[None]
        return {"encoder_outputs": BaseModelOutput(last_hidden_state=states), "attention_mask": mask}

    def labels(self, answer: str) -> Tensor:
        tokens = self.tokenizer(text_target=answer, truncation=True, max_length=MAX_ANSWER_LENGTH, return_tensors="pt")
        return tokens.input_ids.to(self.seq2seq.device)

    def text(self, ids: Tensor) -> str:
        return self.tokenizer.decode(ids[0], skip_special_tokens=True).strip()


class Rag(nn.Module):
    """transformers' RAG-Token around the same encoder and seq2seq model. It is another method, with other answers."""

    def __init__(self, plain: Plain) -> None:
        super().__init__()
        self.plain = plain
        self.rag = RagTokenForGeneration(question_encoder=plain.tower, generator=plain.seq2seq)

    def loss(self, question: str, passages: Sequence[Passage], answer: str) -> Tensor:
        labels = functional.pad(self.plain.labels(answer), (1, 0))  # RAG's labels begin with the start token
        scores = self.plain.logits(question, passages)[None]
        return self.rag(**self.contexts(question, passages), doc_scores=scores, labels=labels).loss.sum()

    @torch.no_grad()
    def answer(self, question: str, passages: Sequence[Passage]) -> str:
        scores = torch.tensor([[p.score / TEMPERATURE for p in passages]], device=self.rag.device)
        tokens = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": self.plain.tokenizer.eos_token_id}
        inputs = self.contexts(question, passages)
        return self.plain.text(
            self.rag.generate(**inputs, doc_scores=scores, max_length=MAX_ANSWER_LENGTH + 1, **tokens)
        )

    def contexts(self, question: str, passages: Sequence[Passage]) -> dict[str, object]:
        inputs = self.plain.read(question, passages)
        return {f"context_{name}": value for name, value in inputs.items()} | {"n_docs": len(passages)}


class Ours(nn.Module):
    def __init__(self, model: EMDR2ForOpenQA, low_memory: bool = False) -> None:
        super().__init__()
        self.model, self.low_memory = model, low_memory

    def loss(self, question: str, passages: Sequence[Passage], answer: str) -> Tensor:
        self.model.config.low_memory = self.low_memory
        return self.model(**self.model.prepare(question, answer, passages=passages)).loss

    def answer(self, question: str, passages: Sequence[Passage]) -> str:
        return self.model.answer(question, passages=passages).text
