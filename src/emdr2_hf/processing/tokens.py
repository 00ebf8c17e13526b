"""Text to token ids. A passage is tokenised once, not again for every question that retrieves it."""

import re
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from emdr2_hf._words import uniform_question
from emdr2_hf.errors import InputError

IGNORED_LABEL = -100
Tokens = dict[str, np.ndarray]
Key = TypeVar("Key", bound=Hashable)

_CACHED_PASSAGES, _CACHED_QUESTIONS = 50_000, 2_000
# A fast tokenizer changes its own truncation setting when called, and fails if another thread is inside it.
_LOCK = threading.RLock()


class WithSpecialTokens(str):
    """Text of our own making, whose special tokens are meant as such."""


def as_asked(question: str, uniform: bool) -> str:
    """A question as a model gets it. A masked sentence of our own making stays as it is."""
    return uniform_question(question) if uniform and not isinstance(question, WithSpecialTokens) else question


class Cache:
    def __init__(self, size: int) -> None:
        self._size, self._values = size, dict[Hashable, Any]()

    def get(self, keys: list[Key], compute: Callable[[list[Key]], list[Any]]) -> list[Any]:
        """`compute(keys)`, run only on the keys not seen before. A key must cover every setting that matters."""
        with _LOCK:
            if len(self._values) > self._size:
                self._values.clear()
            if new := [key for key in dict.fromkeys(keys) if key not in self._values]:
                self._values.update(zip(new, compute(new), strict=True))
            return [self._values[key] for key in keys]


class TextEncoder:
    """A tokenizer that threads can share, with a cache for passages and one for recent questions and answers."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.cache, self.recent = Cache(_CACHED_PASSAGES), Cache(_CACHED_QUESTIONS)
        added = (str(token) for token in tokenizer.added_tokens_decoder.values() if token.special)
        self.special = sorted({*tokenizer.all_special_tokens, *added}, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, self.special)) or '(?!)'})")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tokenizer,)

    def literal(self, text: str) -> str:
        """A user's text, with a space put into whatever would be read as a special token, such as `</s>`.

        A tokenizer's `split_special_tokens` would break the template's tokens too, and T5's ignores it.
        """
        return (
            text if isinstance(text, WithSpecialTokens) else self._special.sub(lambda m: f"{m[0][0]} {m[0][1:]}", text)
        )

    def fill(self, template: str, **fields: str) -> str:
        return template.format(**{name: self.literal(text) for name, text in fields.items()})

    def lower(self, text: str) -> str:
        """In lower case, but for its special tokens."""
        parts = self._special.split(text)
        return "".join(part if n % 2 else self.literal(part.lower()) for n, part in enumerate(parts))

    def __call__(self, *texts: list[str], **options: Any) -> list[Tokens]:
        with _LOCK:
            batch = self.tokenizer(*texts, return_attention_mask=False, verbose=False, **options)
        return [
            {name: np.array(ids, np.int32) for name, ids in zip(batch, row, strict=True)}
            for row in zip(*batch.values(), strict=True)
        ]

    def windows(self, question: str, text: str, length: int, overlap: int) -> list[Tokens]:
        """The question paired with each stretch of the text that fits. The text's tokens have their `offsets` in it."""
        text = self._special.sub(lambda found: f" {found[0][1:]}", text)  # as `literal`, but nothing moves
        with _LOCK:
            batch = self.tokenizer(
                [question],
                [text],
                truncation="only_second",
                max_length=length,
                stride=overlap,
                return_overflowing_tokens=True,
                return_offsets_mapping=True,
                return_attention_mask=False,
            )
        inputs = [name for name in ("input_ids", "token_type_ids") if name in batch]
        windows = []
        for row, offsets in enumerate(batch["offset_mapping"]):
            in_text = np.array([sequence == 1 for sequence in batch.sequence_ids(row)])
            tokens = {name: np.array(batch[name][row], np.int32) for name in inputs}
            windows.append(tokens | {"offsets": np.array(offsets) * in_text[:, None]})
        return windows

    def pad(self, groups: Sequence[Sequence[Tokens]], prefix: str = "") -> dict[str, Tensor]:
        """Tensors of [groups, largest group, longest text]. An absent text has an all-zero attention mask."""
        shape = (len(groups), max(map(len, groups)), max(len(row["input_ids"]) for group in groups for row in group))
        names = dict.fromkeys(name for group in groups for row in group for name in row)
        arrays = {name: np.zeros(shape, np.int64) for name in (*names, "attention_mask")}
        arrays["input_ids"].fill(self.tokenizer.pad_token_id or 0)
        for i, group in enumerate(groups):
            for j, row in enumerate(group):
                arrays["attention_mask"][i, j, : len(row["input_ids"])] = 1
                for name, values in row.items():
                    arrays[name][i, j, : len(values)] = values
        return {prefix + name: torch.from_numpy(array) for name, array in arrays.items()}


class Processor:
    """Turns text into one part's inputs. `encoders` holds its tokenizers by the folders that they are saved in."""

    name: str

    def __init__(self) -> None:
        self.encoders: dict[str, TextEncoder] = {}

    @property
    def folders(self) -> list[str]:
        raise NotImplementedError

    @property
    def passage_limit(self) -> int:
        """The most tokens that a passage should have."""
        raise NotImplementedError

    def passage_lengths(self, titles: list[str], texts: list[str]) -> list[int]:
        """The tokens that passages would take if none were cut."""
        raise NotImplementedError

    def encoder(self, folder: str) -> TextEncoder:
        if not self.encoders:
            raise InputError("This model has no tokenizer. Make it with from_backbones or from_pretrained.")
        return self.encoders.get(folder) or self.encoders[self.folders[0]]  # shared towers load one tokenizer
