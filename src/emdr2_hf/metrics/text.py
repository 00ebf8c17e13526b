"""The field's standard scores for one question."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

import regex

from emdr2_hf.core.errors import InputError
from emdr2_hf.core.validation import require_count
from emdr2_hf.core.words import UNSPACED

RECALL_DEPTHS = (1, 5, 20)
METRICS = ("exact_match", "f1", *(f"recall@{k}" for k in RECALL_DEPTHS))
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")
_TOKEN = regex.compile(rf"(?V1)[{UNSPACED}]\p{{M}}*|[\p{{L}}\p{{N}}\p{{M}}--[{UNSPACED}]]+|[^\p{{Z}}\p{{C}}]")
_CHARACTER = regex.compile(rf"[{UNSPACED}]\p{{M}}*")


def exact_match(prediction: str, answers: str | Sequence[str]) -> float:
    """1.0 if the prediction equals a gold answer, ignoring case, ASCII punctuation, articles and spacing."""
    words = normal_words(prediction)
    return float(any(words == normal_words(answer) for answer in gold_list(answers)))


def f1(prediction: str, answers: str | Sequence[str]) -> float:
    """The best word-overlap F1 between the prediction and a gold answer, normalised as for `exact_match`."""
    predicted = _word_counts(prediction)
    return max(_overlap(predicted, _word_counts(answer)) for answer in gold_list(answers))


def has_answer(text: str, answers: str | Sequence[str]) -> bool:
    """Whether the text holds a gold answer as a run of whole tokens: "art" is not in "party"."""
    haystack = spaced_tokens(text)
    return any(needle.strip() and needle in haystack for needle in map(spaced_tokens, gold_list(answers)))


def recall_at_k(passages: Sequence[str], answers: str | Sequence[str], k: int) -> float:
    """1.0 if one of the first `k` passage texts holds a gold answer."""
    require_count("k", k)
    if isinstance(passages, str):
        raise InputError("passages must be a list of texts, not one string.")
    return float(any(has_answer(text, answers) for text in passages[:k]))


def is_yes_or_no(text: str) -> bool:
    return normal_words(text) in (["yes"], ["no"])


def gold_list(answers: str | Sequence[str]) -> list[str]:
    listed = [answers] if isinstance(answers, str) else list(answers)
    if not listed or not all(isinstance(answer, str) for answer in listed):
        raise InputError(f"Gold answers must be one or more strings, not {answers!r}.")
    return listed


def _fold(text: str) -> str:
    return unicodedata.normalize("NFD", text).lower()


def normal_words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", _fold(text).translate(_NO_PUNCTUATION)).split()


def spaced_tokens(text: str) -> str:
    return f" {' '.join(_TOKEN.findall(_fold(text)))} "


def _word_counts(text: str) -> Counter[str]:
    """In a script without spaces, each character counts as a word."""
    return Counter(_CHARACTER.sub(r" \g<0> ", " ".join(normal_words(text))).split())


def _overlap(predicted: Counter[str], gold: Counter[str]) -> float:
    total = predicted.total() + gold.total()
    return 2 * (predicted & gold).total() / total if total else 1.0
