"""What a question's wording says of the answer that it needs. The patterns are English, and others count as facts."""

import re
from collections.abc import Iterable
from typing import Literal

import regex

from emdr2_hf.core.words import UNSPACED

Form = Literal["fact", "yes_no", "steps"]

_CLAUSE_START = r"(?:^|[.!?;:,\u2014] *)(?:(?:so|and|but|also|please) )?"
_POLITE = re.compile(
    r"\b(?:(?:can|could|would) (?:you|someone|anyone) (?:please )?"
    r"(?:(?:tell|show|remind|give) me|explain)|do you know) "
)
_WE = r"(?:i|we|you|one|someone|people|an? \w+)"
_STEPS = re.compile(
    rf"{_CLAUSE_START}(?:how (?:to\b|(?:do|can|should|would|could|does|may|must) {_WE}\b)"
    rf"|what (?:else )?(?:do|can|should|must) {_WE} (?:need to |have to )?(?:do|try|check)\b|what to do\b"
    r"|(?:what|which) steps\b|what(?:'s| is| are) the (?:\w+ )?(?:steps|process|procedure|way)"
    r"(?: (?:to|for|of|if|when)\b|\W*$)"
    r"|(?:steps|instructions) (?:to|for)\b|(?:tell|show) me how\b(?! (?:many|much|long))|walk me through\b)"
    rf"|\bhow (?:do|can|should) (?:i|we)\b|\bwhat (?:do|can|should) (?:i|we) do\b"
)
_AUXILIARY = r"(?:is|are|am|was|were|do|does|did|can|could|may|must|should|shall|will|would|has|have|had|wo)(?:n?'?t)?"
_YES_NO = re.compile(rf"{_CLAUSE_START}{_AUXILIARY} ")
_ASKING = re.compile(rf"{_CLAUSE_START}(?:\w+ )?(?:what|which|who|whom|whose|where|why|how|when(?! (?:i|we|you)\b))\b")
_QUANTITY = re.compile(r"(?i)\bhow (?:many|much|long|old|far|big|large)\b|\b(?:number|percentage|what year)\b")
_NUMBER = re.compile(
    r"(?i)\d|\b(?:zero|none|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w+teen|\w+ty|hundred"
    r"|thousand|million|half|once|twice|second|minute|hour|day|week|month|year|forever|free|unlimited)s?\b"
)
_QUESTION_WORD = re.compile(
    r"(?i)\b(?:what|which|who|whom|whose|when|where|why|how(?: many| much| long| often)?|do|does|did|can|could|should"
    r"|would|must|may|have|has|had|am|were|me|my|we|our|you|your|need|get)(?:['\u2019]\w+)?\b"
)


def form_of(question: str) -> Form:
    text = _POLITE.sub("", question.lower().replace("\u2019", "'"))
    if _STEPS.search(text):
        return "steps"
    if _YES_NO.search(text) and not _ASKING.search(text):
        return "yes_no"
    return "fact"


def cased_as_in(question: str, texts: Iterable[str]) -> str:
    """A question in lower case, with capitals at its start and in the words that the texts never write without."""
    spellings: dict[str, str] = {}
    for text in texts:
        for word in re.findall(r"(?<=[\w,] )\w+|\b[A-Z]\w*[A-Z]\w*", text):  # a sentence's first word says nothing
            if word.islower() or word.lower() not in spellings:
                spellings[word.lower()] = word
    cased = re.sub(r"\w+", lambda word: (spellings | {"i": "I", "a": "a"}).get(word[0], word[0]), question)
    return cased[:1].upper() + cased[1:]


def asks_for_a_number(question: str) -> bool:
    return bool(_QUANTITY.search(question))


def has_a_number(text: str) -> bool:
    return bool(_NUMBER.search(text))


def without_question_words(question: str) -> str:
    """What is left is what the question is about."""
    return _QUESTION_WORD.sub(" ", question)


def letters_shared(question: str, text: str) -> float:
    """The share of the question's runs of three letters that the text has, as the forms of a word share them.

    The quarter of its words that the text has least of do not count: in any language, those likely do the asking.
    """
    held = set().union(*_letter_groups(text))
    words = sorted(_letter_groups(question), key=lambda word: (len(word & held) / len(word), -len(word)))
    asking = max(len(words) // 4, 2 if regex.search(f"[{UNSPACED}]", question) else 1)
    asked = set().union(*(words[asking:] if len(words) > 2 * asking else words))
    return len(asked & held) / max(1, len(asked))


def _letter_groups(text: str) -> list[set[str]]:
    """Those of each word. In a script without spaces, each character is a word."""
    words = regex.findall(rf"(?V1)[{UNSPACED}]|[\w--[{UNSPACED}]]+", text.casefold())
    return [{f" {word} "[start : start + 3] for start in range(len(word))} for word in words]
