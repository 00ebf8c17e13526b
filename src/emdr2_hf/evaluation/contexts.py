"""Pre-retrieved passages, in the `ctxs` layout of DPR and FiD."""

from typing import Any

from emdr2_hf.metrics import has_answer
from emdr2_hf.outputs import Passage, neighbors


def context_passages(contexts: list[dict[str, Any]], temperature: float) -> list[Passage]:
    """Another retriever's `score` has an unknown scale, so only a `logit`, which our own files have, sets the prior."""
    scored = all(context["logit"] is not None for context in contexts)
    return [
        Passage(
            id=context["id"],
            title=context["title"],
            text=context["text"],
            score=context["logit"] * temperature if scored else None,
            _neighbors=(context["before"], context["after"]),
        )
        for context in contexts
    ]


def as_context(passage: Passage, answers: list[str], temperature: float) -> dict[str, Any]:
    context: dict[str, Any] = {"id": passage.id, "title": passage.title, "text": passage.text, "score": passage.score}
    context["has_answer"] = has_answer(passage.text, answers)
    if passage.score is not None:
        context["logit"] = passage.score / temperature
    return context | {side: text for side, text in zip(("before", "after"), neighbors(passage), strict=True) if text}
