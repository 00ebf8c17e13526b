"""A reader behind an OpenAI-compatible server."""

import functools
import os
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import urlsplit

from emdr2_hf._words import counted
from emdr2_hf.errors import InputError, RefusedError, import_extra, require_count, require_known, warn
from emdr2_hf.processing.batches import Example
from emdr2_hf.processing.prompts import ANSWER_CUE, prompt_text
from emdr2_hf.readers.base import Reader, Reading, by_example, one_passage_each
from emdr2_hf.settings import READER_PROMPT, RULES

T = TypeVar("T")
KEY_VARIABLE = "EMDR2_ENDPOINT_KEY"
_NO_SUCH_FEATURE = (400, 404, 405, 422, 500, 501)
_OPTIONS = {"max_new_tokens": "max_tokens", "temperature": "temperature", "top_p": "top_p"}


class EndpointReader(Reader):
    """A language model on a server such as vLLM, llama.cpp or Ollama. This needs the `endpoint` extra.

    Give it as a `reader`, a `teacher` or a `generator`. It is never saved with a model.

    Args:
        base_url: the server's address, usually ending in /v1. Questions and passages go there and nowhere else.
        model: the name that the server has for the model.
        api_key: by default the variable EMDR2_ENDPOINT_KEY, if it is set.
        prompt: the message, with {passages} and {question}.
        max_answer_length: in the server's tokens.
        max_requests: how many may be under way at once.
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
        self._openai = openai = import_extra("openai", "endpoint", "EndpointReader")
        address = urlsplit(base_url if isinstance(base_url, str) else "")
        if address.scheme not in ("http", "https") or not address.hostname or "@" in address.netloc or address.query:
            raise InputError("An endpoint's address looks like http://localhost:8000/v1. A key goes in api_key.")
        if not (isinstance(model, str) and model):
            raise InputError(f"Name the model that {base_url} is to use.")
        RULES["reader_prompt"]("prompt", prompt)
        require_count("max_answer_length", max_answer_length)
        require_count("max_requests", max_requests)
        require_count("max_retries", max_retries, 0)
        # The client would otherwise send OPENAI_API_KEY to whatever server this is.
        self._key = (api_key or os.environ.get(KEY_VARIABLE, "")).strip()
        self._url, self._model, self._prompt, self._most = base_url, model, prompt, max_requests
        self._fields = {"max_tokens": max_answer_length, "temperature": 0} | (request or {})
        self._slots = threading.BoundedSemaphore(max_requests)
        self._client = openai.OpenAI(
            base_url=base_url,
            api_key=self._key or "none",
            timeout=timeout,
            max_retries=max_retries,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        )

    def __repr__(self) -> str:
        return f"EndpointReader({self._url!r}, model={self._model!r})"

    @property
    def name(self) -> str:
        return self._model

    def identity(self, brief: bool = False) -> dict[str, Any]:
        if brief:
            return {"model": self._model, "prompt": self._prompt} | self._fields
        scores = "log-probabilities" if self._gives_log_probs else "F1"
        return {"model": self._model, "prompt": self._prompt, "scores": scores, "address": self._url} | self._fields

    def answer(self, examples: list[Example], **options: Any) -> list[Reading]:
        for name in options:
            require_known("option for an endpoint", name, _OPTIONS)
        replies = self._chat(list(map(self._text, examples)), {_OPTIONS[name]: v for name, v in options.items()})
        if silent := sum(text is None for text, _ in replies):
            warn(f"{self._model} refused {counted(silent, 'question')}, or gave an empty reply. Its text is None.")
        return [Reading(text, truncated=truncated) for text, truncated in replies]

    def log_likelihoods(self, examples: list[Example]) -> Sequence[Sequence[float]]:
        """A server that gives no log-probabilities for a prompt is judged by its answers, as any reader is."""
        if not self._gives_log_probs:
            return super().log_likelihoods(examples)
        pairs = one_passage_each(examples)
        scores = self._each(lambda e: self._log_prob(self._text(e) + ANSWER_CUE, f" {e.answer}"), pairs)
        if None in scores:
            raise ConnectionError(f"{self._url} has stopped giving the log-probabilities of a prompt.")
        return by_example(scores, examples)

    def write(self, instructions: list[str], most_tokens: int) -> list[str]:
        return [text or "" for text, _ in self._chat(instructions, {"max_tokens": most_tokens})]

    def _text(self, example: Example) -> str:
        return prompt_text(self._prompt, example.question, example.passages)

    def _chat(self, prompts: list[str], changes: dict[str, Any]) -> list[tuple[str | None, bool]]:
        """Each reply, or None; and whether it was cut off."""
        fields = {name: value for name, value in (self._fields | changes).items() if value is not None}

        def reply(prompt: str) -> tuple[str | None, bool]:
            messages = [{"role": "user", "content": prompt}]
            response = self._client.chat.completions.create(model=self._model, messages=messages, extra_body=fields)
            if not isinstance(choices := getattr(response, "choices", None), list):
                raise RefusedError(f"{self._url} gave no chat completion. Does the address end in /v1?")
            if not choices or choices[0].finish_reason == "content_filter":
                return None, False
            text = re.sub(r"(?s)\A\s*<think>.*?(</think>|\Z)", "", getattr(choices[0].message, "content", None) or "")
            return text.strip() or None, choices[0].finish_reason == "length"

        return self._each(reply, prompts)

    @functools.cached_property
    def _gives_log_probs(self) -> bool:
        def probe(prompt: str) -> bool:
            try:
                return self._log_prob(prompt, " four") is not None
            except self._openai.APIStatusError as error:
                if error.status_code in _NO_SUCH_FEATURE:
                    return False
                raise

        return self._each(probe, ["Two and two make"])[0]

    def _log_prob(self, prompt: str, answer: str) -> float | None:
        whole = prompt + answer
        response = self._client.completions.create(model=self._model, prompt=whole, echo=True, logprobs=1, max_tokens=1)
        given = next((choice.logprobs for choice in getattr(response, "choices", None) or ()), None)
        tokens, values = (getattr(given, name, None) or [] for name in ("tokens", "token_logprobs"))
        # Offsets differ between servers, so the answer's tokens are found from the end, before the one written.
        tokens, left, total = tokens[:-1], len("".join(answer.split())), 0.0
        if not tokens or len(values) <= len(tokens):
            return None
        for token, value in zip(reversed(tokens), reversed(values[: len(tokens)]), strict=True):
            if left <= 0:
                return total
            left, total = left - len(re.sub(r"[\s▁Ġ\ufffd]", "", token)), total + (value or 0.0)
        return None

    def _each(self, call: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        def bounded(item: Any) -> T:
            try:
                with self._slots:
                    return call(item)
            except self._openai.APIError as error:
                said = f"{error} {error.__cause__ or ''}".strip()
                status = getattr(error, "status_code", 500)
            # Raised out here, so that no traceback holds the server's own words, which may repeat the key.
            said = said.replace(self._key, "<key>") if self._key else said
            hint = f" Give its key as api_key, or in {KEY_VARIABLE}." * (status in (401, 403))
            kind = RefusedError if status < 500 and status not in (408, 429) else ConnectionError
            raise kind(f"{self._url} did not answer: {said:.400}{hint}")

        pool = ThreadPoolExecutor(self._most, "emdr2-endpoint")
        try:
            return list(pool.map(bounded, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
