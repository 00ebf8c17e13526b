"""A reader behind an OpenAI-compatible server."""

import copy
import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from emdr2_hf.core.errors import InputError, RefusedError, warn
from emdr2_hf.core.outputs import Passage
from emdr2_hf.core.settings import READER_PROMPT, Prompt
from emdr2_hf.core.validation import checked, require_count, require_known
from emdr2_hf.core.words import counted
from emdr2_hf.processing.inputs import Example
from emdr2_hf.processing.reader_inputs import ANSWER_CUE, prompt_text
from emdr2_hf.readers.base import Reader, Reading, by_example, one_passage_each, report_unfinished
from emdr2_hf.readers.remote import Chat, Connection, Rejection, Reply, limit_name, with_limit

# Fitting a prompt to a server that drops the start of a long one in silence, as Ollama does.
#
# No number of characters for a token holds in every language, so none is assumed. A prompt was cut if the server
# reports as many tokens for it as for the same prompt with some more words.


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
        reply = self._whole_reply(question, passages, fields)
        if reply:
            return Fitted(reply)
        best = None
        fitting = 0
        too_many = len(passages)
        while too_many - fitting > 1:
            count = (fitting + too_many) // 2
            reply = self._whole_reply(question, passages[:count], fields)
            if reply:
                best = Fitted(reply, count)
                fitting = count
            else:
                too_many = count
        return best or self._ask_shortened(question, passages[0], fields)

    def _ask_shortened(self, question: str, passage: Passage, fields: dict[str, Any]) -> Fitted:
        text = passage.text
        while len(text) > 1:
            text = text[: len(text) // 2]
            reply = self._whole_reply(question, [replace(passage, text=text)], fields)
            if reply:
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


# The reader itself.


_NO_SUCH_FEATURE = (400, 404, 405, 422, 501)
_OPTIONS = ("max_new_tokens", "temperature", "top_p")
_OWN_FIELDS = ("model", "messages", "stream")


class EndpointReader(Reader):
    """A language model on a server such as vLLM, llama.cpp or Ollama. This needs the `endpoint` extra.

    Give it as a `reader`, a `teacher` or a `generator`. It is never saved with a model.

    Args:
        base_url: the server's address, usually ending in /v1. Questions and passages go there and nowhere else.
        model: the name that the server has for the model.
        api_key: by default the variable EMDR2_ENDPOINT_KEY, if it is set.
        prompt: the message, with {passages} and {question}.
        max_answer_length: in the server's tokens, with any reasoning. A limit in `request` takes its place.
        max_requests: how many may be under way at once. Fewer are, if they overflow the server's context.
        timeout: seconds to wait for a reply.
        max_retries: after a time-out, a lost connection, a rate limit or a server's error.
        request: further fields for each chat request. None leaves one of ours out, as in {"temperature": None}.

    Example:
        >>> llm = EndpointReader("http://localhost:8000/v1", model="my-llm")
        >>> print(model.answer("Who approves refunds?", reader=llm).text)  # doctest: +SKIP
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        api_key: str | None = None,
        prompt: str = READER_PROMPT,
        max_answer_length: int = 256,
        max_requests: int = 8,
        timeout: float = 120.0,
        max_retries: int = 2,
        request: dict[str, Any] | None = None,
    ) -> None:
        if not (isinstance(model, str) and model):
            raise InputError("Name the model that the server is to use.")
        checked("prompt", Prompt, prompt)
        require_count("max_answer_length", max_answer_length)
        require_count("max_requests", max_requests)
        require_count("max_retries", max_retries, 0)
        if not isinstance(request, Mapping | None) or any(name in _OWN_FIELDS for name in request or ()):
            raise InputError(f"request must map fields to values, and cannot set {', '.join(_OWN_FIELDS)}.")
        self._url = base_url
        self._model = model
        self._prompt = prompt
        self.max_answer_length = max_answer_length
        self._request = dict(request or {})
        self._connection = Connection(base_url, api_key, max_requests, timeout, max_retries)
        self._chat = Chat(self._connection, model)
        self._window = Window(self._chat, prompt)

    def __repr__(self) -> str:
        return f"EndpointReader({self._url!r}, model={self._model!r})"

    @property
    def name(self) -> str:
        return self._model

    def with_answer_length(self, tokens: int) -> Self:
        view = copy.copy(self)
        view.max_answer_length = tokens
        return view

    def identity(self, brief: bool = False) -> dict[str, Any]:
        if brief:
            return {"model": self._model, "prompt": self._prompt} | self._fields
        scores = "log-probabilities" if self._gives_log_probs else "F1"
        return {"model": self._model, "prompt": self._prompt, "scores": scores, "address": self._url} | self._fields

    def answer(self, examples: list[Example], **options: Any) -> list[Reading]:
        for name in options:
            require_known("option for an endpoint", name, _OPTIONS)
        fields = self._fields
        if "max_new_tokens" in options:
            fields = with_limit(fields, options.pop("max_new_tokens"))
        fields |= options
        readings = [
            Reading(self._chat.answer_in(one.reply, fields), truncated=one.reply.truncated, read=one.read, cut=one.cut)
            for one in self._connection.each(lambda example: self._window.ask(example, fields), examples)
        ]
        self._report(readings)
        return readings

    def log_likelihoods(self, examples: list[Example]) -> Sequence[Sequence[float]]:
        """A server that gives no log-probabilities for a prompt is judged by its answers, as any reader is."""
        if not self._gives_log_probs:
            return super().log_likelihoods(examples)

        def score(pair: Example) -> float | None:
            prompt = prompt_text(self._prompt, pair.question, pair.passages)
            return self._log_prob(prompt + ANSWER_CUE, f" {pair.answer}")

        scores = self._connection.each(score, one_passage_each(examples))
        if None in scores:
            raise ConnectionError(f"{self._url} has stopped giving the log-probabilities of a prompt.")
        return by_example(scores, examples)

    def write(self, instructions: list[str], room: int) -> list[Reading]:
        """Follow each instruction. This is internal."""
        fields = self._fields
        limit = fields[limit_name(fields)]
        if limit is not None and 0 < limit < room:
            fields = with_limit(fields, room)
        replies = self._connection.each(lambda instruction: self._chat.ask(instruction, fields), instructions)
        return [Reading(self._chat.answer_in(reply, fields), truncated=reply.truncated) for reply in replies]

    @property
    def _fields(self) -> dict[str, Any]:
        """Those of a chat request. One that is None is left out."""
        has_own_limit = limit_name(self._request) != "max_tokens"
        return {"max_tokens": None if has_own_limit else self.max_answer_length, "temperature": 0} | self._request

    def _report(self, readings: list[Reading]) -> None:
        report_unfinished(self._model, readings)
        silent = sum(reading.text is None and not reading.truncated for reading in readings)
        if silent:
            warn(f"{self._model} refused {counted(silent, 'question')}, or gave an empty reply. Its text is None.")
        if any(reading.read for reading in readings):
            warn(
                f"The server of {self._model} cuts long prompts to about {self._window.size:,} tokens, so it was given "
                "only as much of the best passages as fits. Give it more context, as OLLAMA_CONTEXT_LENGTH does."
            )

    @functools.cached_property
    def _gives_log_probs(self) -> bool:
        """A server's error says nothing of its features, so it is raised."""
        try:
            return self._log_prob("Two and two make", " four") is not None
        except Rejection as rejection:
            if rejection.status in _NO_SUCH_FEATURE:
                return False
            raise

    def _log_prob(self, prompt: str, answer: str) -> float | None:
        response = self._connection.echo(self._model, prompt + answer)
        given = next((choice.logprobs for choice in getattr(response, "choices", None) or ()), None)
        tokens, values = (getattr(given, name, None) or [] for name in ("tokens", "token_logprobs"))
        # Offsets differ between servers, so the answer's tokens are found from the end, before the one written.
        tokens = tokens[:-1]
        left = len("".join(answer.split()))
        total = 0.0
        if not tokens or len(values) <= len(tokens):
            return None
        for token, value in zip(reversed(tokens), reversed(values[: len(tokens)]), strict=True):
            if left <= 0:
                return total
            left = left - len(re.sub(r"[\s▁Ġ\ufffd]", "", token))
            total = total + (value or 0.0)
        return None
