"""The reader's token ids: its template filled in, neighbours added, and answers as labels."""

import bisect
import re

import numpy as np
from torch import Tensor

from emdr2_hf.errors import InputError
from emdr2_hf.outputs import NO_PASSAGE, Passage, neighbors
from emdr2_hf.processing.tokens import IGNORED_LABEL, Processor, TextEncoder, Tokens
from emdr2_hf.settings import ReaderSettings

Ids = np.ndarray
_QUESTION_TOKENS = 32  # left free in the reader's input when documents are split
_PROBE = {"question": "Who wrote “Œuvre”?", "title": "A Title", "text": "(It) was 1,5 café-naïve."}


class ReaderProcessor(Processor):
    name = "reader"

    def __init__(self, config: ReaderSettings) -> None:
        super().__init__()
        self.config = config

    @property
    def folders(self) -> list[str]:
        return ["reader_tokenizer"]

    @property
    def text(self) -> TextEncoder:
        return self.encoder("reader_tokenizer")

    @property
    def max_length(self) -> int:
        return self.config.reader_max_length

    @property
    def passage_limit(self) -> int:
        return self.max_length - min(_QUESTION_TOKENS, self.max_length // 4)

    def passage_lengths(self, titles: list[str], texts: list[str]) -> list[int]:
        return list(map(len, self._whole([("", *pair) for pair in zip(titles, texts, strict=True)])))

    def question_lengths(self, questions: list[str]) -> list[int]:
        """The tokens that each question takes with its template. They must be fewer than `reader_max_length`."""
        rows = [(question, "", "") for question in questions]
        pairs = zip(self._whole(rows), self._whole(rows, self.config.closed_book_template), strict=True)
        return [max(map(len, pair)) for pair in pairs]

    def no_room(self, length: int) -> str | None:
        """What is wrong with a question of that length, if anything."""
        if length < self.max_length:
            return None
        limit = f"reader_max_length is {self.max_length}"
        return f"takes {length:,} tokens with its template, which leaves no room for a passage ({limit})"

    def answer_ids(self, answers: list[str], limit: int | None = None) -> list[Ids]:
        if (end := self.config.answer_end_token) is not None:
            if end not in self.text.special:
                raise InputError(f"answer_end_token is {end!r}, which is no special token of the reader's tokenizer.")
            bare = self.text.recent.get(list(map(self.text.literal, answers)), self._bare)
            token = np.int32(self.text.tokenizer.convert_tokens_to_ids(end))
            return [np.append(ids[: limit and limit - 1], token) for ids in bare]
        options = {"truncation": limit is not None, "max_length": limit}
        keys = [("answer", self.text.literal(answer), limit) for answer in answers]
        rows: list[Tokens] = self.text.recent.get(
            keys, lambda new: self.text(text_target=[k[1] for k in new], **options)
        )
        return [row["input_ids"] for row in rows]

    def labels(self, answers: list[str]) -> Tensor:
        limit = self.config.max_answer_length
        pairs = zip(answers, self.answer_ids(answers), strict=True)
        padded = self.pad([[ids if len(ids) <= limit else self.answer_ids([text], limit)[0] for text, ids in pairs]])
        return padded["input_ids"][0].masked_fill(padded["attention_mask"][0] == 0, IGNORED_LABEL)

    def pad(self, rows: list[list[Ids]], prefix: str = "") -> dict[str, Tensor]:
        return self.text.pad([[{"input_ids": ids} for ids in row] for row in rows], prefix)

    def read(self, question: str, passages: list[Passage]) -> tuple[list[Ids], list[Passage]]:
        """The reader's input for each passage without its neighbours, and the passages that fill it alone."""
        limit, rows, full = self.max_length, [], []
        for passage, ids in zip(passages, self._filled(question, passages), strict=True):
            full += [passage] * (len(ids) >= limit)
            if passage is NO_PASSAGE:
                (ids,) = self._whole([(question, "", "")], self.config.closed_book_template)
                self._require_room(len(ids))
            rows.append(ids if len(ids) <= limit else self._shortened(question, passage))
        return rows, full

    def together(self, question: str, passages: list[Passage]) -> tuple[Ids, int] | None:
        """For a reader that takes them in one prompt: its ids, and how many of the passages it holds."""
        return None

    def instructions(self, texts: list[str]) -> list[Ids]:
        """Texts that are a task by themselves. One that is too long loses its beginning."""
        return [row["input_ids"][-self.max_length :] for row in self.text(list(map(self.text.literal, texts)))]

    def with_neighbors(self, question: str, passage: Passage, ids: Ids) -> Ids:
        """Fill the room that a passage leaves: with the end of the text before it, then with the text after it."""
        room, text = self.max_length - len(ids), self.text
        if not (room and any(neighbors(passage))):
            return ids
        parts = self.config.reader_template.replace("{text}", "\0").partition("\0")
        head, _, tail = (text.fill(part, question=question, title=passage.title) for part in parts)
        (probe,) = text.cache.get([("special",)], lambda _: text(["a"], return_special_tokens_mask=True))
        special, (head_ids, tail_ids) = probe["special_tokens_mask"], text.recent.get([head.rstrip(), tail], self._bare)
        start, end = special.argmin() + len(head_ids), len(ids) - special[::-1].argmin() - len(tail_ids)
        before, after = text.cache.get([near and f" {text.literal(near)}" for near in neighbors(passage)], self._bare)
        if self.config.neighbor_rule == "original" and len(before) > room:
            room -= 1
        before = before[max(0, len(before) - room) :]
        return np.concatenate([ids[:start], before, ids[start:end], after[: room - len(before)], ids[end:]])

    def _filled(self, question: str, passages: list[Passage]) -> list[Ids]:
        """The template filled in for each passage. One that is too long is cut here only where that is cheap."""
        template, limit, text = self.config.reader_template, self.max_length, self.text
        (halves,) = text.cache.get([("halves", template)], lambda _: [self._halves(template)])
        if halves is None:
            return self._whole([(question, passage.title, passage.text) for passage in passages])
        head, tail, before, after = halves
        (asked,) = self._bare([text.fill(head, question=question)])
        tails = [text.fill(tail, title=passage.title, text=passage.text) for passage in (NO_PASSAGE, *passages)]
        empty, *bodies = text.cache.get(tails, self._bare)
        fixed, rows = len(before) + len(asked) + len(after), []
        self._require_room(fixed + len(empty))
        for passage, body in zip(passages, bodies, strict=True):
            # Where the text comes last and the title fits, cutting the end cuts the text alone.
            if fixed + len(body) > limit and template.endswith("{text}"):
                (titled,) = text.cache.get([text.fill(tail, title=passage.title, text="")], self._bare)
                body = body[: limit - fixed] if fixed + len(titled) < limit else body
            rows.append(np.concatenate([before, asked, body, after]))
        return rows

    def _halves(self, template: str) -> tuple[str, str, Ids, Ids] | None:
        """The template's question half and passage half, and the special tokens that go before and after them.

        None if the halves cannot be tokenised apart: the question does not come first, or the tokens would differ.
        """
        halves = re.fullmatch(r"([^{}]*\{question\}[^\s{}]*)( .*)", template, re.DOTALL)
        if halves is None or "{question" in halves[2]:
            return None
        body = np.concatenate(self._bare([half.format(**_PROBE) for half in halves.groups()]))
        whole = self.text([template.format(**_PROBE)])[0]["input_ids"]
        for start in range(len(whole) - len(body) + 1):
            if np.array_equal(whole[start : start + len(body)], body):
                return halves[1], halves[2], whole[:start], whole[start + len(body) :]
        return None

    def _shortened(self, question: str, passage: Passage) -> Ids:
        """An input that is too long, cut in the passage's text and if need be its title, never elsewhere."""
        limit, title, text = self.max_length, passage.title, passage.text

        def ids(title: str, text: str) -> Ids:
            return self._whole([(question, title, text)])[0]

        self._require_room(len(ids("", "")))
        while len(ids(title, "")) >= limit:
            title = title[: len(title) // 2]
        # Cutting tokens would be quicker, but a token may span the end of the text and what follows it.
        kept = bisect.bisect_right(range(1, len(text) + 1), limit, key=lambda end: len(ids(title, text[:end])))
        return ids(title, text[:kept])

    def _require_room(self, length: int) -> None:
        if fault := self.no_room(length):
            raise InputError(f"A question {fault}.")

    def _whole(self, rows: list[tuple[str, str, str]], template: str | None = None) -> list[Ids]:
        """A template filled in with each question, title and text."""
        template = template or self.config.reader_template
        texts = [self.text.fill(template, question=question, title=title, text=text) for question, title, text in rows]
        return [row["input_ids"] for row in self.text(texts)]

    def _bare(self, texts: list[str]) -> list[Ids]:
        return [row["input_ids"] for row in self.text(texts, add_special_tokens=False)]
