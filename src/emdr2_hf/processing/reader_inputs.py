"""Questions, passages and answers as the token ids of a reader that writes."""

import bisect
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor
from transformers import PreTrainedConfig

from emdr2_hf.backbones.loading import position_limit
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import NO_PASSAGE, Passage, neighbors
from emdr2_hf.core.settings import ReaderSettings
from emdr2_hf.processing.inputs import Batch, Example
from emdr2_hf.processing.tokens import IGNORED_LABEL, Processor, TextEncoder, Tokens, as_asked

# The reader's token ids: its template filled in, neighbours added, and answers as labels.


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
        end = self.config.answer_end_token
        if end is not None:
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
        limit = self.max_length
        rows = []
        full = []
        for passage, ids in zip(passages, self._filled(question, passages), strict=True):
            if len(ids) >= limit:
                full.append(passage)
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
        room = self.max_length - len(ids)
        text = self.text
        if not (room and any(neighbors(passage))):
            return ids
        parts = self.config.reader_template.replace("{text}", "\0").partition("\0")
        head, _, tail = (text.fill(part, question=question, title=passage.title) for part in parts)
        (probe,) = text.cache.get([("special",)], lambda _: text(["a"], return_special_tokens_mask=True))
        special = probe["special_tokens_mask"]
        head_ids, tail_ids = text.recent.get([head.rstrip(), tail], self._bare)
        start = special.argmin() + len(head_ids)
        end = len(ids) - special[::-1].argmin() - len(tail_ids)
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
        fixed = len(before) + len(asked) + len(after)
        rows = []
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
        fault = self.no_room(length)
        if fault:
            raise InputError(f"A question {fault}.")

    def _whole(self, rows: list[tuple[str, str, str]], template: str | None = None) -> list[Ids]:
        """A template filled in with each question, title and text."""
        template = template or self.config.reader_template
        texts = [self.text.fill(template, question=question, title=title, text=text) for question, title, text in rows]
        return [row["input_ids"] for row in self.text(texts)]

    def _bare(self, texts: list[str]) -> list[Ids]:
        return [row["input_ids"] for row in self.text(texts, add_special_tokens=False)]


# A question and its passages as a prompt, for readers that take them all in one text.


ANSWER_CUE = "\nAnswer:"  # for a model without a chat template


def prompt_text(template: str, question: str, passages: Sequence[Passage], literal: Callable[[str], str] = str) -> str:
    """The passages are numbered from 1. Without any, it is the question alone. `literal` guards the user's texts."""
    numbered = [
        f"[{number}] " + "\n".join(filter(None, [literal(passage.title), literal(passage.text)]))
        for number, passage in enumerate(passages, 1)
        if passage is not NO_PASSAGE
    ]
    return (
        template.format(question=literal(question), passages="\n\n".join(numbered)) if numbered else literal(question)
    )


# Telling a thinking model's reasoning from its answer.


# What opens and what closes the reasoning: in Qwen and DeepSeek, Magistral, Seed, Kimi, Gemma and gpt-oss.
_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}


def without_reasoning(reply: str, unfinished: bool = False) -> str:
    """The end of a reply that follows its reasoning. It is empty if the reasoning never ends.

    A chat template may open the reasoning in the prompt, so a closing tag alone counts too. `unfinished` says that
    the reply began in this way and was cut off: without a closing tag, all of it is then reasoning.
    """
    for opening, closing in _TAGS.items():
        tagged = _without_mentions(reply, opening, closing)
        if closing in tagged:
            return without_reasoning(reply[tagged.rindex(closing) + len(closing) :])
        if any(line.lstrip().startswith(opening) for line in tagged.splitlines()):
            return ""
    return "" if unfinished else reply


def closes_only(reply: str) -> bool:
    """Whether a reply ends a reasoning that its prompt has opened."""
    return any(closing in reply and opening not in reply for opening, closing in _TAGS.items())


def closing_for(prompt: str) -> str:
    """What would end the reasoning that a prompt opens at its end. It is empty if the prompt opens none."""
    for opening, closing in _TAGS.items():
        if prompt.rstrip().endswith(opening):
            return f"\n{closing}\n\n"
    return ""


def _without_mentions(reply: str, opening: str, closing: str) -> str:
    """With blanks where a sentence only speaks of the tags, as in "It goes between <think> and </think>"."""
    mention = rf"(?<=\S) *{re.escape(opening)}.{{0,20}}?{re.escape(closing)}"
    return re.sub(mention, lambda found: " " * len(found[0]), reply)


# A decoder-only reader's token ids: prompts in its chat template, and answers that end its turn.


_LONGEST_PASSAGE = 480  # tokens, when documents are split, so that a prompt holds several
_REPLY = "Zq7"


class ChatProcessor(ReaderProcessor):
    config: PreTrainedConfig

    @property
    def max_length(self) -> int:
        """The prompt's, which leaves the answer its room in the model's context."""
        return min(self.config.reader_max_length, position_limit(self.config.seq2seq) - self.config.max_answer_length)

    @property
    def passage_limit(self) -> int:
        return min(super().passage_limit, _LONGEST_PASSAGE)

    @property
    def end_token(self) -> int:
        """What the chat template puts after a reply. A model without one ends its answer with the line."""
        tokenizer = self.text.tokenizer

        def find(_: object) -> list[int | None]:
            if not tokenizer.chat_template:
                line = self._bare(["a\n"])[0][-1]
                return [int(line) if tokenizer.decode([line]) == "\n" else tokenizer.eos_token_id]
            turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
            (after,) = self._bare([tokenizer.apply_chat_template(turns, tokenize=False).rpartition(_REPLY)[2]])
            return [next((int(n) for n in after if n in tokenizer.added_tokens_decoder), tokenizer.eos_token_id)]

        (end,) = self.text.cache.get([("end",)], find)
        if end is None:
            raise InputError("The reader's tokenizer has no token that could end an answer. Give it an eos_token.")
        return int(end)

    @property
    def reasoning_end(self) -> Ids:
        """What closes the reasoning that the chat template opens in every prompt. It is empty if that opens none."""

        def find(_: object) -> list[Ids]:
            return [self.closing_of(self.instructions(["?"])[0].tolist())]

        ids: Ids = self.text.cache.get([("reasoning", str(self.text.tokenizer.chat_template))], find)[0]
        return ids

    @property
    def has_reasoning_token(self) -> bool:
        return any(closing_for(str(token)) for token in self.text.tokenizer.added_tokens_decoder.values())

    def closing_of(self, ids: list[int]) -> Ids:
        """What closes the reasoning that the last of these tokens open, if they do."""
        return self._bare([closing_for(self.text.tokenizer.decode(ids))])[0]

    def answer_in(self, reply: list[int], truncated: bool) -> tuple[str | None, int]:
        """The answer in a reply, or None if there is only reasoning; and how many tokens come before it."""
        decode = self.text.tokenizer.decode
        whole = decode(reply)  # the tags may be special tokens
        answer = without_reasoning(whole, unfinished=truncated and len(self.reasoning_end) > 0)
        if answer == whole:
            return decode(reply, skip_special_tokens=True).strip(), 0
        start = bisect.bisect_left(range(len(reply)), len(whole) - len(answer), key=lambda n: len(decode(reply[:n])))
        for token in self.text.special:
            answer = answer.replace(token, "")
        return (answer.strip(), start) if answer.strip() else (None, 0)

    def answer_ids(self, answers: list[str], limit: int | None = None) -> list[Ids]:
        lead = "" if self.text.tokenizer.chat_template else " "
        rows = self._bare([lead + self.text.literal(answer) for answer in answers]) if answers else []
        return [np.append(ids[: limit and limit - 1], np.int32(self.end_token)) for ids in rows]

    def instructions(self, texts: list[str]) -> list[Ids]:
        return [ids[-self.max_length :] for ids in self._turns(list(map(self.text.literal, texts)))]

    def with_neighbors(self, question: str, passage: Passage, ids: Ids) -> Ids:
        return ids  # only the prompt of all the passages has them

    def together(self, question: str, passages: list[Passage]) -> tuple[Ids, int]:
        """To fit, the neighbours go first, then the last passages, and then the end of the only one."""

        def padded(passage: Passage) -> Passage:
            before, after = neighbors(passage)
            return replace(passage, text=f"{before} {passage.text} {after}".strip()) if before or after else passage

        def ids(shown: list[Passage]) -> Ids:
            return self._turns([prompt_text(self.config.reader_prompt, question, shown, self.text.literal)])[0]

        whole = ids(list(map(padded, passages)))
        if len(whole) <= self.max_length:
            return whole, len(passages)
        count = bisect.bisect_right(range(1, len(passages) + 1), self.max_length, key=lambda n: len(ids(passages[:n])))
        return (ids(passages[:count]), count) if count else (self.read(question, passages[:1])[0][0], 1)

    def _filled(self, question: str, passages: list[Passage]) -> list[Ids]:
        return self._whole([(question, passage.title, passage.text) for passage in passages])

    def _whole(self, rows: list[tuple[str, str, str]], template: str | None = None) -> list[Ids]:
        """The base class names a `template` for a question without a passage."""
        shown = [(q, NO_PASSAGE if template else Passage(id="", title=title, text=text)) for q, title, text in rows]
        return self._turns([prompt_text(self.config.reader_prompt, q, [p], self.text.literal) for q, p in shown])

    def _turns(self, prompts: list[str]) -> list[Ids]:
        tokenizer = self.text.tokenizer
        if not tokenizer.chat_template:
            return [row["input_ids"] for row in self.text([p.removesuffix(ANSWER_CUE) + ANSWER_CUE for p in prompts])]
        turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
        return self._bare(
            tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True, enable_thinking=False)
        )


def reader_batch(
    reader: ReaderProcessor, examples: list[Example], also_alone: bool = False
) -> tuple[Batch, list[Passage]]:
    """The reader's inputs, and the passages that fill them. `also_alone` adds the same without any neighbours."""
    alone = []
    padded = []
    prompts = []
    full: list[Passage] = []
    for example in examples:
        question = as_asked(example.question, reader.config.uniform_questions)
        rows, filling = reader.read(question, example.passages)
        alone.append(rows)
        full += filling
        pairs = zip(example.passages, rows, strict=True)
        padded.append([reader.with_neighbors(question, passage, ids) for passage, ids in pairs])
        prompt = reader.together(question, example.passages[: example.fused])
        if prompt:
            prompts.append([prompt[0]])

    batch = reader.pad(padded)
    if prompts:
        batch |= reader.pad(prompts, "prompt_")
    answers = [example.answer for example in examples if example.answer is not None]
    if answers:
        batch["labels"] = reader.labels(answers)
    if also_alone and any(any(neighbors(passage)) for example in examples for passage in example.passages):
        batch |= reader.pad(alone, "single_")
    return batch, full
