"""Requests to an OpenAI-compatible server."""

import functools
import ipaddress
import os
import re
import socket
import ssl
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

from emdr2_hf.core.errors import InputError, RefusedError, import_extra
from emdr2_hf.processing.reader_inputs import closes_only, without_reasoning

# Requests to a server: what they carry, which way they go, how many are under way, and how they fail.


T = TypeVar("T")
KEY_VARIABLE = "EMDR2_ENDPOINT_KEY"
_CONTEXT_IS_FULL = re.compile(r"(?i)context size has been exceeded|kv cache")  # in llama.cpp's words


class Rejection(RefusedError):
    """The server has answered with a `status` that another try would not change."""

    status = 0


class _OverflowError(ConnectionError):
    """The requests under way have filled the context that they share."""


class Connection:
    def __init__(self, url: str, key: str | None, max_requests: int, timeout: float, max_retries: int) -> None:
        self._openai = import_extra("openai", "endpoint", "EndpointReader")
        address = urlsplit(url if isinstance(url, str) else "")
        if address.scheme not in ("http", "https") or not address.hostname or "@" in address.netloc or address.query:
            raise InputError("An endpoint's address looks like http://localhost:8000/v1. A key goes in api_key.")
        self.url = url
        self._key = (key or os.environ.get(KEY_VARIABLE, "")).strip()
        self._slots = _Slots(max_requests)
        # Without the environment there is no proxy. The context still finds the user's certificates in it.
        direct = {"trust_env": False, "verify": ssl.create_default_context()} if _is_local(address.hostname) else {}
        hooks = {"request": [functools.partial(_set_headers, self._key or "none")]}
        self._client = self._openai.OpenAI(
            base_url=url,
            api_key="none",
            timeout=timeout,
            max_retries=max_retries,
            http_client=self._openai.DefaultHttpxClient(follow_redirects=False, event_hooks=hooks, **direct),
        )

    def chat(self, model: str, prompt: str, fields: dict[str, Any]) -> Any:
        messages = [{"role": "user", "content": prompt}]
        return self._send(self._client.chat.completions.create, model=model, messages=messages, extra_body=fields)

    def echo(self, model: str, prompt: str) -> Any:
        """A completion that is asked for the log-probabilities of its prompt."""
        return self._send(
            self._client.completions.create, model=model, prompt=prompt, echo=True, logprobs=1, max_tokens=1
        )

    def each(self, call: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """`call` for each item, several at a time."""
        pool = ThreadPoolExecutor(self._slots.most, "emdr2-endpoint")
        try:
            return list(pool.map(call, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _send(self, route: Callable[..., Any], **body: Any) -> Any:
        """A request that overflows the server's context goes again with less company, and in the end alone."""
        while True:
            with self._slots.one() as at_once:
                try:
                    return self._attempt(route, body)
                except _OverflowError:
                    if at_once == 1:
                        self._slots.restore()  # the others were not the cause
                        raise
                    self._slots.lower_to(at_once // 2)

    def _attempt(self, route: Callable[..., Any], body: dict[str, Any]) -> Any:
        try:
            return route(**body)
        except self._openai.APIError as error:
            said = f"{error} {error.__cause__ or ''}".strip()
            status = getattr(error, "status_code", 500)
        # Raised out here, so that no traceback holds the server's own words, which may repeat the key.
        raise self._failure(status, said.replace(self._key, "<key>") if self._key else said)

    def _failure(self, status: int, said: str) -> Exception:
        message = f"{self.url} did not answer: {said:.400}"
        if status >= 500 and _CONTEXT_IS_FULL.search(said):
            return _OverflowError(f"{message} Give the server a larger context, or lower top_k.")
        if status in (408, 429) or (status >= 500 and status != 501):
            return ConnectionError(message)
        if status in (401, 403):
            message += f" Give its key as api_key, or in {KEY_VARIABLE}."
        rejection = Rejection(message)
        rejection.status = status
        return rejection


class _Slots:
    """A limit, over all threads, on the requests under way. It can be lowered while they are."""

    def __init__(self, most: int) -> None:
        self.most = self._limit = most
        self._taken = 0
        self._changed = threading.Condition()

    @contextmanager
    def one(self) -> Iterator[int]:
        """Waits for a slot, and gives the limit under which it was taken."""
        with self._changed:
            self._changed.wait_for(lambda: self._taken < self._limit)
            self._taken += 1
            limit = self._limit
        try:
            yield limit
        finally:
            with self._changed:
                self._taken -= 1
                self._changed.notify_all()

    def lower_to(self, limit: int) -> None:
        with self._changed:
            self._limit = min(self._limit, limit)

    def restore(self) -> None:
        with self._changed:
            self._limit = self.most


def _set_headers(key: str, request: Any) -> None:
    """In place of the client's, which take keys, ids and further headers from OPENAI_* variables for any server."""
    request.headers.clear()
    request.headers.update(
        {
            "Host": request.url.netloc.decode("ascii"),
            "User-Agent": "emdr2_hf",
            "Authorization": f"Bearer {key}",
            "Accept": "application/json",
            "Content-Type": "application/json",
            "Content-Length": str(len(request.content)),
        }
    )


def _is_local(host: str) -> bool:
    """Whether a name or an address means this machine. Nothing is looked up."""
    if host.rstrip(".").rpartition(".")[2] == "localhost":
        return True
    try:
        found = socket.getaddrinfo(host, None, flags=socket.AI_NUMERICHOST)  # it also knows forms such as 127.1
    except (OSError, UnicodeError):
        return False
    address = ipaddress.ip_address(found[0][4][0])
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


# A model's chat route: the fields that it accepts, and what its replies say.


_EASY_QUESTION, _EASY_TOKENS = "What is two and two? Reply with the number alone.", 1024


@dataclass(frozen=True)
class Reply:
    content: str = ""  # it may hold reasoning that the server has not set apart
    truncated: bool = False
    prompt_tokens: int = 0  # as the server reports them, if it does


class Chat:
    def __init__(self, connection: Connection, model: str) -> None:
        self._connection, self._model = connection, model
        self._refused: set[str] = set()  # the fields that this model does not take
        self._begins_in_reasoning: bool | None = None
        self._finding_out = threading.Lock()

    def ask(self, prompt: str, fields: dict[str, Any]) -> Reply:
        reply = self._reply_in(self._response(prompt, fields))
        if closes_only(reply.content) and not closes_only(prompt):
            self._begins_in_reasoning = True
        return reply

    def answer_in(self, reply: Reply, fields: dict[str, Any]) -> str | None:
        """A reply without its reasoning, or None if that leaves nothing."""
        text = without_reasoning(reply.content)
        has_no_tags = bool(text) and text == reply.content
        if has_no_tags and reply.truncated:
            text = without_reasoning(text, unfinished=self._reasons_first(fields))
        return text.strip() or None

    def _reasons_first(self, fields: dict[str, Any]) -> bool:
        """Whether the chat template opens a reasoning that the server leaves in the text. A whole reply shows it."""
        with self._finding_out:
            if self._begins_in_reasoning is None:
                try:
                    content = self.ask(_EASY_QUESTION, with_limit(fields, _EASY_TOKENS)).content
                except Rejection:  # so small a context is no thinking model's
                    content = ""
                self._begins_in_reasoning = closes_only(content)
            return self._begins_in_reasoning

    def _response(self, prompt: str, fields: dict[str, Any]) -> Any:
        """OpenAI's reasoning models have another name for `max_tokens`, and no greedy decoding."""
        sent = {name: value for name, value in fields.items() if value is not None}
        if "max_tokens" in sent and "max_tokens" in self._refused:
            sent["max_completion_tokens"] = sent.pop("max_tokens")
        if sent.get("temperature") == 0 and "temperature" in self._refused:
            del sent["temperature"]
        try:
            return self._connection.chat(self._model, prompt, sent)
        except Rejection as rejection:
            said = str(rejection).lower()
            if "max_tokens" in sent and "max_completion_tokens" in said and "support" in said:
                self._refused.add("max_tokens")
            elif sent.get("temperature") == 0 and "temperature" in said and "support" in said:
                self._refused.add("temperature")
            else:
                raise
        return self._response(prompt, fields)

    def _reply_in(self, response: Any) -> Reply:
        choices = getattr(response, "choices", None)
        if not isinstance(choices, list):
            raise RefusedError(f"{self._connection.url} gave no chat completion. Does the address end in /v1?")
        if not choices or choices[0].finish_reason == "content_filter":
            return Reply()
        prompt_tokens = getattr(getattr(response, "usage", None), "prompt_tokens", None)
        truncated = choices[0].finish_reason == "length"
        return Reply(_content_of(choices[0].message, truncated), truncated, prompt_tokens or 0)


def limit_name(fields: dict[str, Any]) -> str:
    """The field that limits a reply's length."""
    return "max_tokens" if fields.get("max_completion_tokens") is None else "max_completion_tokens"


def with_limit(fields: dict[str, Any], tokens: int) -> dict[str, Any]:
    return fields | {limit_name(fields): tokens}


def _content_of(message: Any, truncated: bool) -> str:
    """Of content in parts, those that are text. A server may repeat an unfinished reasoning as the content."""
    content = getattr(message, "content", None) or ""
    if isinstance(content, list):
        content = "".join(map(_text_of, content))
    reasoning = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
    is_repeated = isinstance(reasoning, str) and reasoning.strip() == content.strip()
    return "" if truncated and is_repeated else content


def _text_of(part: Any) -> str:
    if isinstance(part, str):
        return part
    is_text = isinstance(part, dict) and part.get("type", "text") in ("text", "output_text")
    return part.get("text") or "" if is_text else ""
