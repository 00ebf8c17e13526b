"""A model's chat route: the fields that it accepts, and what its replies say."""

import threading
from dataclasses import dataclass
from typing import Any

from emdr2_hf.errors import RefusedError
from emdr2_hf.processing.reasoning import closes_only, without_reasoning
from emdr2_hf.readers.remote.connection import Connection, Rejection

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
