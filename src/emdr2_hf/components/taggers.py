"""Span taggers find the salient spans that masked-span pre-training asks about.

A plug-in takes a model's name and a device, and returns a function from sentences to their (start, end) offsets.
"""

import re
from collections.abc import Callable

import torch

from emdr2_hf.registry import Registry

Tagger = Callable[[list[str]], list[list[tuple[int, int]]]]
span_taggers: Registry[Callable[[str, torch.device], Tagger]] = Registry("span tagger", "span_taggers")

_MONTH = "(?:January|February|March|April|May|June|July|August|September|October|November|December)"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = rf"(?:{_DAY} (?:of )?{_MONTH}|{_MONTH} {_DAY})(?:,? \d{{4}})?|{_MONTH},? \d{{4}}"
_NUMBER = r"\d+(?:[.,:]\d+)*(?:st|nd|rd|th|s|%| (?:million|billion|BCE?|AD))?"
_DATE_OR_NUMBER = re.compile(rf"(?<!\w)(?:{_DATE}|{_NUMBER})(?!\w)")


@span_taggers.register("patterns")
def dates_and_numbers(model: str, device: torch.device) -> Tagger:
    """Numbers, and dates in English. Needs no model."""
    return lambda sentences: [[match.span() for match in _DATE_OR_NUMBER.finditer(text)] for text in sentences]


@span_taggers.register("ner")
def entities_dates_and_numbers(model: str, device: torch.device) -> Tagger:
    """The entities of a token-classification model, and `patterns`."""
    from transformers import pipeline  # it takes seconds to import

    loading = {"use_kernels": False}  # as for every other model
    entities = pipeline(
        "token-classification", model, device=device, aggregation_strategy="first", model_kwargs=loading
    )
    patterns = dates_and_numbers(model, device)

    def tag(sentences: list[str]) -> list[list[tuple[int, int]]]:
        order = sorted(range(len(sentences)), key=lambda row: len(sentences[row]))  # for less padding
        spans = patterns(sentences)
        for row, found in zip(order, entities([sentences[row] for row in order], batch_size=32), strict=True):
            spans[row] += [(entity["start"], entity["end"]) for entity in found]
        return spans

    return tag
