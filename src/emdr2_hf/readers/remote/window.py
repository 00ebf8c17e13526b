"""Fitting a prompt to a server that drops the start of a long one in silence, as Ollama does.

No number of characters for a token holds in every language, so none is assumed. A prompt was cut if the server
reports as many tokens for it as for the same prompt with some more words.
"""

from dataclasses import dataclass, replace
from typing import Any

from emdr2_hf.errors import RefusedError
from emdr2_hf.outputs import Passage
from emdr2_hf.processing.batches import Example
from emdr2_hf.processing.prompts import prompt_text
from emdr2_hf.readers.remote.chat import Chat, Reply, with_limit
from emdr2_hf.readers.remote.connection import Rejection

_MORE_WORDS = " and" * 32
_SLACK = 6  # tokens by which the counts for two cut prompts may differ
_SMALLEST_WINDOW = 128  # a lower count is that of a short prompt, or of the part that was not in the server's cache
_ROUND = 512  # most windows are a multiple of it


@dataclass(frozen=True)
class Fitted:
    """The reply to a prompt that was read whole. `read` and `cut` are as in a `Reading`."""

    reply: Reply
    read: int | None = None
    cut: tuple[Passage, ...] = ()


class Window:
    """What is known of how much a server reads."""

    def __init__(self, chat: Chat, template: str) -> None:
        self._chat, self._template = chat, template
        self.size: int | None = None  # the tokens that it reports for a prompt that it has cut
        self._most_tokens = self._most_bytes = 0  # of the prompts that it has read whole

    def ask(self, example: Example, fields: dict[str, Any]) -> Fitted:
        """To fit, the last passages go first, and then the end of the only one."""
        question, passages = example.question, example.passages
        if reply := self._whole_reply(question, passages, fields):
            return Fitted(reply)
        best, fitting, too_many = None, 0, len(passages)
        while too_many - fitting > 1:
            count = (fitting + too_many) // 2
            if reply := self._whole_reply(question, passages[:count], fields):
                best, fitting = Fitted(reply, count), count
            else:
                too_many = count
        return best or self._ask_shortened(question, passages[0], fields)

    def _ask_shortened(self, question: str, passage: Passage, fields: dict[str, Any]) -> Fitted:
        text = passage.text
        while text := text[: len(text) // 2]:
            if reply := self._whole_reply(question, [replace(passage, text=text)], fields):
                return Fitted(reply, 1, (passage,))
        raise RefusedError(f"The server reads only {self.size:,} tokens, which a question fills. Give it more context.")

    def _whole_reply(self, question: str, passages: list[Passage], fields: dict[str, Any]) -> Reply | None:
        """None if the server has cut the prompt."""
        prompt = prompt_text(self._template, question, passages)
        reply = self._chat.ask(prompt, fields)
        return None if self._was_cut(prompt, reply.prompt_tokens, fields) else reply

    def _was_cut(self, prompt: str, tokens: int, fields: dict[str, Any]) -> bool:
        if self.size is not None and abs(tokens - self.size) <= _SLACK:
            return True
        size_in_bytes = len(prompt.encode())
        if not self._is_doubtful(tokens, size_in_bytes):
            return False
        try:
            longer = self._chat.ask(prompt + _MORE_WORDS, with_limit(fields, 1)).prompt_tokens
        except Rejection:  # a server that refuses what is too long cuts nothing
            longer = 0
        if abs(longer - tokens) <= _SLACK:
            self.size = tokens
            return True
        self._most_tokens = max(self._most_tokens, tokens)
        self._most_bytes = max(self._most_bytes, size_in_bytes)
        return False

    def _is_doubtful(self, tokens: int, size_in_bytes: int) -> bool:
        """Only the longest prompts so far, and counts that look like a limit, are worth a further request."""
        is_longest = tokens > self._most_tokens or size_in_bytes > self._most_bytes
        is_round = (tokens + _SLACK) % _ROUND <= 2 * _SLACK
        return tokens >= _SMALLEST_WINDOW and (is_longest or is_round)
