"""Masked salient spans: a sentence with its entities hidden is the question, and they are the answer."""

from typing import Any

import numpy as np

from emdr2_hf.training.tasks.reading import Example, QuestionAnswering


class MaskedSpans(QuestionAnswering):
    """Examples have a passage's `row`, one `sentence` of it, and its `spans`, which do not overlap."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        reader, retriever = self.model.reader.tokenizer, self.model.retriever.question_tokenizer
        vocabulary = reader.get_vocab()
        self._sentinels = [token for n in range(100) if (token := f"<extra_id_{n}>") in vocabulary]
        self._reader_mask, self._retriever_mask = (tokenizer.mask_token or "_" for tokenizer in (reader, retriever))

    def example(self, record: dict[str, Any], random: np.random.Generator) -> Example:
        sentence = record["sentence"]
        spans = choose_spans(sentence, record["spans"], self.args.mask_share, random)[: len(self._sentinels) or None]
        hidden = [sentence[start:end] for start, end in spans]
        if self._sentinels:
            marks = self._sentinels[: len(spans)]
            answer = " ".join(f"{mark} {text}" for mark, text in zip(marks, hidden, strict=True))
        else:
            marks, answer = [self._reader_mask] * len(spans), "; ".join(hidden)
        return Example(
            question=_masked(sentence, spans, marks),
            query=_masked(sentence, spans, [self._retriever_mask] * len(spans)),
            answer=answer,
            excluded=record["row"],
        )


def choose_spans(sentence: str, spans: list[list[int]], share: float, random: np.random.Generator) -> list[list[int]]:
    """Random spans, at least one, until they hold `share` of the words of all the spans."""
    shuffled = [spans[n] for n in random.permutation(len(spans))]
    words = np.cumsum([len(sentence[start:end].split()) for start, end in shuffled])
    return sorted(shuffled[: 1 + int((words < share * words[-1]).sum())])


def _masked(sentence: str, spans: list[list[int]], marks: list[str]) -> str:
    for (start, end), mark in reversed(list(zip(spans, marks, strict=True))):
        sentence = sentence[:start] + mark + sentence[end:]
    return sentence
