"""A decoder-only reader's token ids: prompts in its chat template, and answers that end its turn."""

import bisect
from dataclasses import replace

import numpy as np

from emdr2_hf.configuration import EMDR2FiDReaderConfig, position_limit
from emdr2_hf.errors import InputError
from emdr2_hf.outputs import NO_PASSAGE, Passage, neighbors
from emdr2_hf.processing.prompts import ANSWER_CUE, prompt_text
from emdr2_hf.processing.reader_inputs import Ids, ReaderProcessor
from emdr2_hf.processing.reasoning import closing_for, without_reasoning

_LONGEST_PASSAGE = 480  # tokens, when documents are split, so that a prompt holds several
_REPLY = "Zq7"


class ChatProcessor(ReaderProcessor):
    config: EMDR2FiDReaderConfig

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

        if len(whole := ids(list(map(padded, passages)))) <= self.max_length:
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
