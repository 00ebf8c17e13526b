"""Masked salient spans: a sentence with its entities hidden is the question, and they are the answer."""

from typing import Any

import numpy as np

from emdr2_hf.configuration import reranks
from emdr2_hf.data.limits import QUESTION_CHARACTERS
from emdr2_hf.processing.tokens import TextEncoder, WithSpecialTokens
from emdr2_hf.training.tasks.reading import Question, QuestionAnswering


class MaskedSpans(QuestionAnswering):
    """Examples have a passage's `row`, one `sentence` of it, and its `spans`, which do not overlap."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        reader, retriever = self.model.reader.processor.text.tokenizer, self.model.retriever.question_tokenizer
        vocabulary = reader.get_vocab()
        self._sentinels = [token for n in range(100) if (token := f"<extra_id_{n}>") in vocabulary]
        self._reader_mask, self._retriever_mask = (tokenizer.mask_token or "_" for tokenizer in (reader, retriever))

    def example(self, record: dict[str, Any], random: np.random.Generator) -> Question:
        sentence = record["sentence"]
        spans = choose_spans(sentence, record["spans"], self.args.mask_share, random)[: len(self._sentinels) or None]
        margin = len(sentence)
        while not self._fits(example := self._masked(sentence, spans, record["row"])) and margin:
            margin //= 2  # keep less of the sentence on each side of its first span
            first, last = max(0, spans[0][0] - margin), spans[0][1] + margin
            sentence, spans = (
                sentence[first:last],
                [[start - first, end - first] for start, end in spans if end <= last],
            )
        return example

    def _masked(self, sentence: str, spans: list[list[int]], row: int) -> Question:
        reader, retriever = self.model.reader.processor.text, self.model.retriever.processor.questions
        hidden = [reader.literal(sentence[start:end]) for start, end in spans]
        if self._sentinels:
            marks = self._sentinels[: len(spans)]
            answer = " ".join(f"{mark} {text}" for mark, text in zip(marks, hidden, strict=True))
        else:
            marks, answer = [self._reader_mask] * len(spans), "; ".join(hidden)
        return Question(
            question=_with_marks(reader, sentence, spans, marks),
            query=_with_marks(retriever, sentence, spans, [self._retriever_mask] * len(spans)),
            answer=WithSpecialTokens(answer[:QUESTION_CHARACTERS].strip()),
            excluded=row,
        )

    def _fits(self, example: Question) -> bool:
        reader, retriever = self.model.reader.processor, self.model.retriever.processor
        (length,) = reader.question_lengths([example.question])
        fault = reader.no_room(length) or (reranks(retriever.config) and retriever.no_room_in_pair(example.query))
        return max(len(example.question), len(example.query)) <= QUESTION_CHARACTERS and not fault


def choose_spans(sentence: str, spans: list[list[int]], share: float, random: np.random.Generator) -> list[list[int]]:
    """Random spans, at least one, until they hold `share` of the words of all the spans."""
    shuffled = [spans[n] for n in random.permutation(len(spans))]
    words = np.cumsum([len(sentence[start:end].split()) for start, end in shuffled])
    return sorted(shuffled[: 1 + int((words < share * words[-1]).sum())])


def _with_marks(encoder: TextEncoder, sentence: str, spans: list[list[int]], marks: list[str]) -> WithSpecialTokens:
    edges = [0, *(edge for span in spans for edge in span), len(sentence)]
    kept = (encoder.literal(sentence[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True))
    return WithSpecialTokens("".join(text + mark for text, mark in zip(kept, [*marks, ""], strict=True)).strip())
