"""The reader's token ids: its template filled in, neighbours added, and answers as labels."""

import re
from typing import Any

import numpy as np
from torch import Tensor

from emdr2_hf.errors import InputError
from emdr2_hf.modeling.processing import IGNORED_LABEL, TextEncoder, Tokens
from emdr2_hf.outputs import Passage

NO_PASSAGE = Passage(id="", title="", text="")  # what a closed-book question reads
_PROBE = {"question": "Who wrote “Œuvre”?", "title": "A Title", "text": "(It) was 1,5 café-naïve."}


def reader_tokens(
    encoder: TextEncoder, config: Any, questions: list[str], groups: list[list[Passage]], neighbors: bool = True
) -> list[list[Tokens]]:
    """The reader's input for each question and each of its passages."""

    def finish(question: str, passage: Passage, tokens: Tokens) -> Tokens:
        if passage is NO_PASSAGE:
            return _whole(encoder, config, [config.closed_book_template.format(question=question)])[0]
        if neighbors and any(passage._neighbors):
            return {"input_ids": _with_neighbors(encoder, config, question, passage, tokens["input_ids"])}
        return tokens

    rows = zip(questions, groups, _filled(encoder, config, questions, groups), strict=True)
    return [[finish(question, *pair) for pair in zip(group, row, strict=True)] for question, group, row in rows]


def _whole(encoder: TextEncoder, config: Any, texts: list[str]) -> list[Tokens]:
    return encoder(texts, truncation=True, max_length=config.reader_max_length, return_token_type_ids=False)


def _with_neighbors(encoder: TextEncoder, config: Any, question: str, passage: Passage, ids: np.ndarray) -> np.ndarray:
    """Fill the room that a passage leaves: first with the end of the text before it, then with the text after it."""
    room = config.reader_max_length - len(ids)
    if not room:
        return ids
    fields = {"question": question, "title": passage.title}
    head, _, tail = (part.format(**fields) for part in config.reader_template.replace("{text}", "\0").partition("\0"))
    special = encoder(["a"], return_special_tokens_mask=True)[0]["special_tokens_mask"]
    head_ids, tail_ids = _bare(encoder, [head.rstrip(), tail])
    start, end = special.argmin() + len(head_ids), len(ids) - special[::-1].argmin() - len(tail_ids)
    before, after = encoder.remembered(
        [text and f" {text}" for text in passage._neighbors], lambda t: _bare(encoder, t)
    )
    before = before[-room:]
    return np.concatenate([ids[:start], before, ids[start:end], after[: room - len(before)], ids[end:]])


def _filled(encoder: TextEncoder, config: Any, questions: list[str], groups: list[list[Passage]]) -> list[list[Tokens]]:
    """The reader's template filled in for each question and each of its passages."""
    template, limit = config.reader_template, config.reader_max_length
    plan = encoder.remembered([("plan", template)], lambda _: [_split_template(encoder, template)])[0]
    if plan is None:
        filled = (
            [template.format(question=question, title=p.title, text=p.text) for p in group]
            for question, group in zip(questions, groups, strict=True)
        )
        return [_whole(encoder, config, texts) for texts in filled]
    head, tail, before, after = plan
    room = limit - len(before) - len(after)
    result = []
    for question, group in zip(_bare(encoder, [head.format(question=q) for q in questions]), groups, strict=True):
        if len(question) >= room:
            raise InputError(
                f"A question of {len(question)} tokens leaves no room for a passage (reader_max_length is {limit})."
            )
        texts = [tail.format(title=p.title, text=p.text) for p in group]
        bodies = (
            np.concatenate([question, ids])[:room] for ids in encoder.remembered(texts, lambda new: _bare(encoder, new))
        )
        result.append([{"input_ids": np.concatenate([before, body, after])} for body in bodies])
    return result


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
    padded = encoder.pad([encoder(text_target=answers, truncation=True, max_length=limit)])
    return padded["input_ids"][0].masked_fill(padded["attention_mask"][0] == 0, IGNORED_LABEL)
