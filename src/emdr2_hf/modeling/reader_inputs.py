"""The reader's token ids: its template filled in, neighbours added, and answers as labels."""

import bisect
import re
from typing import Any

import numpy as np
from torch import Tensor

from emdr2_hf.errors import InputError
from emdr2_hf.modeling.processing import IGNORED_LABEL, TextEncoder, Tokens
from emdr2_hf.outputs import Passage

NO_PASSAGE = Passage(id="", title="", text="")  # what a closed-book question reads
_SHORTFALL = 8
_PROBE = {"question": "Who wrote “Œuvre”?", "title": "A Title", "text": "(It) was 1,5 café-naïve."}


def reader_tokens(
    encoder: TextEncoder, config: Any, questions: list[str], groups: list[list[Passage]], neighbors: bool = True
) -> list[list[Tokens]]:
    """The reader's input for each question and each of its passages."""

    def finish(question: str, passage: Passage, tokens: Tokens) -> Tokens:
        if passage is NO_PASSAGE:
            (tokens,) = _whole(encoder, [encoder.fill(config.closed_book_template, question=question)])
            _require_room(config, len(tokens["input_ids"]))
            return tokens
        if neighbors and any(passage._neighbors):
            return {"input_ids": _with_neighbors(encoder, config, question, passage, tokens["input_ids"])}
        return tokens

    rows = zip(questions, groups, _filled(encoder, config, questions, groups), strict=True)
    return [[finish(question, *pair) for pair in zip(group, row, strict=True)] for question, group, row in rows]


def question_lengths(encoder: TextEncoder, config: Any, questions: list[str]) -> list[int]:
    """The tokens that each question takes with its template. They must be fewer than `reader_max_length`."""
    columns = (
        _whole(encoder, [encoder.fill(template, question=question, title="", text="") for question in questions])
        for template in (config.reader_template, config.closed_book_template)
    )
    return [max(len(tokens["input_ids"]) for tokens in row) for row in zip(*columns, strict=True)]


def fills_input(encoder: TextEncoder, config: Any, question: str, passage: Passage, tokens: Tokens) -> bool:
    """Whether a passage, read as `tokens`, leaves no room. A cut between characters may end a few tokens early."""
    limit, length = config.reader_max_length, len(tokens["input_ids"])
    if limit - _SHORTFALL <= length < limit:
        whole = encoder.fill(config.reader_template, question=question, title=passage.title, text=passage.text)
        length = len(_whole(encoder, [whole])[0]["input_ids"])
    return length >= limit


def no_room(config: Any, length: int) -> str | None:
    """What is wrong with a question of that length, if anything."""
    if length < config.reader_max_length:
        return None
    limit = f"reader_max_length is {config.reader_max_length}"
    return f"takes {length:,} tokens with its template, which leaves no room for a passage ({limit})"


def _require_room(config: Any, length: int) -> None:
    if fault := no_room(config, length):
        raise InputError(f"A question {fault}.")


def _whole(encoder: TextEncoder, texts: list[str]) -> list[Tokens]:
    return encoder(texts, return_token_type_ids=False)


def _shortened(encoder: TextEncoder, config: Any, question: str, passage: Passage) -> Tokens:
    """An input that is too long, cut in the passage's text and if need be its title, never elsewhere."""
    template, limit, title, text = config.reader_template, config.reader_max_length, passage.title, passage.text

    def ids(title: str, text: str) -> np.ndarray:
        return _whole(encoder, [encoder.fill(template, question=question, title=title, text=text)])[0]["input_ids"]

    _require_room(config, len(ids("", "")))
    while len(ids(title, "")) >= limit:
        title = title[: len(title) // 2]
    # Cutting tokens would be quicker, but a token may span the end of the text and what follows it.
    kept = bisect.bisect_right(range(1, len(text) + 1), limit, key=lambda end: len(ids(title, text[:end])))
    return {"input_ids": ids(title, text[:kept])}


def _with_neighbors(encoder: TextEncoder, config: Any, question: str, passage: Passage, ids: np.ndarray) -> np.ndarray:
    """Fill the room that a passage leaves: first with the end of the text before it, then with the text after it."""
    room = config.reader_max_length - len(ids)
    if not room:
        return ids
    fields = {"question": question, "title": passage.title}
    head, _, tail = (
        encoder.fill(part, **fields) for part in config.reader_template.replace("{text}", "\0").partition("\0")
    )
    special = encoder(["a"], return_special_tokens_mask=True)[0]["special_tokens_mask"]
    head_ids, tail_ids = _bare(encoder, [head.rstrip(), tail])
    start, end = special.argmin() + len(head_ids), len(ids) - special[::-1].argmin() - len(tail_ids)
    before, after = encoder.remembered(
        [text and f" {encoder.literal(text)}" for text in passage._neighbors], lambda t: _bare(encoder, t)
    )
    before = before[-room:]
    return np.concatenate([ids[:start], before, ids[start:end], after[: room - len(before)], ids[end:]])


def _filled(encoder: TextEncoder, config: Any, questions: list[str], groups: list[list[Passage]]) -> list[list[Tokens]]:
    """The reader's template filled in for each question and each of its passages."""
    template, limit = config.reader_template, config.reader_max_length
    plan = encoder.remembered([("plan", template)], lambda _: [_split_template(encoder, template)])[0]
    if plan is None:
        rows = [
            _whole(encoder, [encoder.fill(template, question=question, title=p.title, text=p.text) for p in group])
            for question, group in zip(questions, groups, strict=True)
        ]
    else:
        head, tail, before, after = plan
        heads, rows = _bare(encoder, [encoder.fill(head, question=question) for question in questions]), []
        for ids, group in zip(heads, groups, strict=True):
            texts = [encoder.fill(tail, title=p.title, text=p.text) for p in (NO_PASSAGE, *group)]
            empty, *bodies = encoder.remembered(texts, lambda new: _bare(encoder, new))
            fixed = len(before) + len(ids) + len(after)
            _require_room(config, fixed + len(empty))
            rows.append([])
            for passage, body in zip(group, bodies, strict=True):
                # Where the text comes last and the title surely fits, cutting the end cuts the text alone.
                simple = template.endswith("{text}") and fixed + len(empty) + len(passage.title.encode()) < limit
                kept = body[: limit - fixed] if simple else body
                rows[-1].append({"input_ids": np.concatenate([before, ids, kept, after])})
    return [
        [
            tokens if len(tokens["input_ids"]) <= limit else _shortened(encoder, config, question, passage)
            for passage, tokens in zip(group, row, strict=True)
        ]
        for question, group, row in zip(questions, groups, rows, strict=True)
    ]


def _bare(encoder: TextEncoder, texts: list[str]) -> list[np.ndarray]:
    return [row["input_ids"] for row in encoder(texts, add_special_tokens=False)]


def _split_template(encoder: TextEncoder, template: str) -> tuple[str, str, np.ndarray, np.ndarray] | None:
    """The template's question half and passage half, and the special tokens that go before and after them.

    None if the halves cannot be tokenised apart: the question does not come first, or the tokens would differ.
    """
    halves = re.fullmatch(r"([^{}]*\{question\}[^\s{}]*)( .*)", template, re.DOTALL)
    if halves is None or "{question" in halves[2]:
        return None
    body = np.concatenate(_bare(encoder, [half.format(**_PROBE) for half in halves.groups()]))
    whole = encoder([template.format(**_PROBE)])[0]["input_ids"]
    for start in range(len(whole) - len(body) + 1):
        if np.array_equal(whole[start : start + len(body)], body):
            return halves[1], halves[2], whole[:start], whole[start + len(body) :]
    return None


def answer_labels(encoder: TextEncoder, answers: list[str], limit: int) -> Tensor:
    padded = encoder.pad([encoder.answers(answers, truncation=True, max_length=limit)])
    return padded["input_ids"][0].masked_fill(padded["attention_mask"][0] == 0, IGNORED_LABEL)
