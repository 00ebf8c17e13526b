"""Text to token ids. A passage is tokenised once and remembered, not again for every question that retrieves it."""

import re
import string
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from emdr2_hf._words import counted
from emdr2_hf.data.cells import as_text
from emdr2_hf.data.limits import require_question_length
from emdr2_hf.data.passages import clean_passage
from emdr2_hf.errors import InputError
from emdr2_hf.outputs import Passage

PAIR = "pair"
IGNORED_LABEL = -100
PassageLike = str | Mapping[str, Any] | Passage
_ONE_PASSAGE = (str, Mapping, Passage)
Tokens = dict[str, np.ndarray]
Key = TypeVar("Key", bound=Hashable)

_CACHED_PASSAGES = 50_000
# A fast tokenizer changes its own truncation setting when called, and fails if another thread is inside it.
_LOCK = threading.RLock()


class Marked(str):
    """Text of our own making, whose special tokens are meant as such."""


def check_template(name: str, template: str, required: set[str]) -> None:
    allowed = required | ({"title"} if "text" in required else set())
    try:
        # A field's format, as in {text:>9}, makes it another field: it could reach into objects, or fill the memory.
        parts = string.Formatter().parse(template)
        used = {f"{field}{spec}{conversion or ''}" for _, field, spec, conversion in parts if field is not None}
    except ValueError as error:
        raise InputError(f"{name} is not a valid template: {error}.") from None
    if not required <= used <= allowed:
        needed = " and ".join(f"{{{field}}}" for field in sorted(required))
        raise InputError(f"{name} must hold {needed}, and no field but {', '.join(sorted(allowed))}: {template!r}.")


def text_list(name: str, texts: Any) -> list[str]:
    """One text or several as a list, none of them empty."""
    listed = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str | Mapping) else [texts]
    for number, text in enumerate(listed, 1):
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"The {name} must be a non-empty string; {name} {number} is {text!r:.60}.")
        as_text(f"{name.capitalize()} {number}", "the text", text)
        require_question_length(f"{name.capitalize()} {number}", text)
    return [text if isinstance(text, Marked) else str(text).strip() for text in listed]


def as_passages(passages: Iterable[PassageLike]) -> list[Passage]:
    if isinstance(passages, _ONE_PASSAGE) or not isinstance(passages, Iterable):
        raise InputError("Give passages as a list, even if there is only one.")
    return [_as_passage(number, passage) for number, passage in enumerate(passages)]


def passage_groups(passages: Sequence[Any], questions: int) -> list[list[Passage]]:
    """Each question's passages, from one list per question or one list for all of them."""
    passages = list(passages) if isinstance(passages, Iterator) else passages
    if (
        isinstance(passages, _ONE_PASSAGE)
        or not isinstance(passages, Iterable)
        or any(isinstance(item, _ONE_PASSAGE) for item in passages)
    ):
        groups = [as_passages(passages)] * questions
    else:
        groups = [as_passages(group) for group in passages]
    if not groups or not all(groups):
        raise InputError("Every question needs at least one passage.")
    if len(groups) != questions:
        raise InputError(f"Got {counted(questions, 'question')} but {counted(len(groups), 'list')} of passages.")
    return groups


def _as_passage(number: int, passage: PassageLike) -> Passage:
    if isinstance(passage, Passage):
        return passage
    place = f"passage {number + 1}"
    if not isinstance(passage, str | Mapping):
        raise InputError(f"{place}: expected a string, a dict or a Passage, not {passage!r:.60}.")
    row = clean_passage(place, {"text": passage} if isinstance(passage, str) else dict(passage), str(number))
    core = {key: row.pop(key) for key in ("id", "title", "text")}
    try:
        score = None if (given := row.pop("score", None)) is None else float(given)
    except (TypeError, ValueError):
        raise InputError(f"{place}: the score must be a number, not {given!r:.60}.") from None
    results = {"metadata", "reliance", "answer_offsets"}  # the other keys of Passage.to_dict
    nested = set(row) <= results and isinstance(row.get("metadata"), dict)
    return Passage(**core, score=score, metadata=row["metadata"] if nested else row)


class TextEncoder:
    """A tokenizer that threads can share, with a bounded memory of its results."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._cache: dict[Hashable, Any] = {}
        added = (str(token) for token in tokenizer.added_tokens_decoder.values() if token.special)
        special = sorted({*tokenizer.all_special_tokens, *added}, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tokenizer,)

    def literal(self, text: str) -> str:
        """A user's text, with a space put into whatever would be read as a special token, such as `</s>`.

        A tokenizer's `split_special_tokens` would break the template's tokens too, and T5's ignores it.
        """
        return text if isinstance(text, Marked) else self._special.sub(lambda m: f"{m[0][0]} {m[0][1:]}", text)

    def fill(self, template: str, **fields: str) -> str:
        return template.format(**{name: self.literal(text) for name, text in fields.items()})

    def lower(self, text: str) -> str:
        """In lower case, but for its special tokens."""
        parts = self._special.split(text)
        return "".join(part if n % 2 else self.literal(part.lower()) for n, part in enumerate(parts))

    def answers(self, answers: list[str], **options: Any) -> list[Tokens]:
        return self(text_target=list(map(self.literal, answers)), **options) if answers else []

    def __call__(self, *texts: list[str], **options: Any) -> list[Tokens]:
        with _LOCK:
            batch = self.tokenizer(*texts, return_attention_mask=False, verbose=False, **options)
        return [
            {name: np.array(ids, np.int32) for name, ids in zip(batch, row, strict=True)}
            for row in zip(*batch.values(), strict=True)
        ]

    def remembered(self, keys: list[Key], compute: Callable[[list[Key]], list[Any]]) -> list[Any]:
        """`compute(keys)`, run only on the keys not seen before. A key must cover every setting that matters."""
        with _LOCK:
            if len(self._cache) > _CACHED_PASSAGES:
                self._cache.clear()
            if new := [key for key in dict.fromkeys(keys) if key not in self._cache]:
                self._cache.update(zip(new, compute(new), strict=True))
            return [self._cache[key] for key in keys]

    def pad(self, groups: Sequence[Sequence[Tokens]], prefix: str = "") -> dict[str, Tensor]:
        """Tensors of [groups, largest group, longest text]. An absent text has an all-zero attention mask."""
        shape = (len(groups), max(map(len, groups)), max(len(row["input_ids"]) for group in groups for row in group))
        arrays = {name: np.zeros(shape, np.int64) for name in (*groups[0][0], "attention_mask")}
        arrays["input_ids"].fill(self.tokenizer.pad_token_id or 0)
        for i, group in enumerate(groups):
            for j, row in enumerate(group):
                arrays["attention_mask"][i, j, : len(row["input_ids"])] = 1
                for name, values in row.items():
                    arrays[name][i, j, : len(values)] = values
        return {prefix + name: torch.from_numpy(array) for name, array in arrays.items()}


def retriever_passage_tokens(
    encoder: TextEncoder, config: Any, titles: list[str], texts: list[str], cut: bool = True
) -> list[Tokens]:
    if config.passage_format == PAIR:
        columns = [
            [config.passage_prefix + encoder.literal(title) for title in titles],
            list(map(encoder.literal, texts)),
        ]
    else:
        joined = (
            encoder.fill(config.passage_format if title.strip() else "{text}", title=title, text=text)
            for title, text in zip(titles, texts, strict=True)
        )
        columns = [[config.passage_prefix + text for text in joined]]
    return retriever_tokens(encoder, config, *columns, cut=cut)


def retriever_tokens(encoder: TextEncoder, config: Any, *columns: list[str], cut: bool = True) -> list[Tokens]:
    cased = [list(map(encoder.lower, column)) for column in columns] if config.lowercase else columns
    return encoder(*cased, truncation=cut, max_length=config.retriever_max_length if cut else None)
