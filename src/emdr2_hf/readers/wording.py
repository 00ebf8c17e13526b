"""An answer in plain words, for a terminal and for the page."""

import math
import textwrap

from emdr2_hf.core.outputs import Answer, Passage, Quote
from emdr2_hf.core.words import inert

NOT_FOUND = "Not found in the documents."
_SURENESS = ((0.85, "Very likely right"), (0.6, "Likely right"), (0.0, "Uncertain, so check the source"))
NEAREST, _EXCERPT = 3, 140


def answer_text(question: str, answer: Answer, verbose: bool = False) -> str:
    """The answer, how sure it is and its sources; or else the nearest sections. `verbose` adds the scores."""
    lines = [f"Q: {question}", *(_declined(answer) if answer.text is None else _answered(answer))]
    if verbose:
        lines += ["", f"   Scores: {remarks(answer) or 'none'}", *map(_scores, answer.passages)]
    return "".join(f"{inert(line).rstrip()}\n" for line in lines)


def sureness(answer: Answer) -> str:
    if answer.reviewed:
        return "Reviewed by the owner of these documents."
    if answer.confidence is None:
        return "This model has no confidence, so check the source."
    words = next(words for lowest, words in _SURENESS if answer.confidence >= lowest)
    return f"{words} ({min(answer.confidence, 0.99):.0%})."


def sureness_level(answer: Answer) -> int:
    """From 1 to 3, in step with the words of `sureness`; 0 without a confidence."""
    if answer.confidence is None:
        return 0
    return sum(answer.confidence >= lowest for lowest, _ in _SURENESS)


def cautions(answer: Answer) -> list[str]:
    found = []
    if answer.unsupported:
        found.append(f"No passage holds: {', '.join(answer.unsupported)}.")
    if answer.truncated:
        found.append("It is cut off at the limit on its length.")
    return found


def remarks(answer: Answer) -> str:
    values = {"confidence": answer.confidence, "log-probability": answer.score, "relevance": answer.relevance}
    return ", ".join(
        f"{name} {value:.2f}" for name, value in values.items() if value is not None and math.isfinite(value)
    )


def place_of(passage: Passage) -> str:
    return passage.location or f"{passage.title} [{passage.id}]".strip()


def terms_text(passage: Passage) -> str:
    return ", ".join(f"{name} {value:.2f}" for name, value in passage.scores.items())


def _answered(answer: Answer) -> list[str]:
    lines = [
        *_said("A: ", answer),
        *(f"   {note}" for note in [sureness(answer), *cautions(answer)]),
        *_sources(answer),
        *_links(answer),
    ]
    for other in answer.alternatives:
        lines += [*_said("Another source differs: ", other), *_sources(other), *_links(other)]
    return lines


def _said(label: str, answer: Answer) -> list[str]:
    first, *rest = (answer.text or "").splitlines() or [""]
    return [label + first, *(f"   {line}" for line in rest)]


def _sources(answer: Answer) -> list[str]:
    if answer.kind in ("sentence", "section"):  # the answer is the quote
        return [f"   From {place}" for place in dict.fromkeys(_place(quote, answer) for quote in answer.evidence)]
    lines = []
    for quote in answer.evidence:
        lead = "" if quote.holds_answer else "Closest sentence, without the answer's words: "
        lines += [f'   {lead}"{" ".join(quote.text.split())}"', f"   From {_place(quote, answer)}"]
    return lines


def _links(answer: Answer) -> list[str]:
    return [f"   Link: {link['text']} <{link['url']}>" for link in answer.links]


def _place(quote: Quote, answer: Answer) -> str:
    return place_of(next(passage for passage in answer.passages if passage.id == quote.passage_id))


def _declined(answer: Answer) -> list[str]:
    lines = [f"A: {NOT_FOUND}" + (" The nearest sections:" if answer.passages else "")]
    for passage in answer.passages[:NEAREST]:
        excerpt = textwrap.wrap(" ".join(passage.text.split()), _EXCERPT, max_lines=2)
        lines += [f"   - {place_of(passage)}", f"     {excerpt[0] if excerpt else ''}{' ...' * (len(excerpt) > 1)}"]
    return lines


def _scores(passage: Passage) -> str:
    score = "" if passage.score is None else f"{passage.score:.2f}"
    terms = f" ({terms_text(passage)})" if len(passage.scores) > 1 else ""
    return f"   [{passage.id}] {score}{terms}  {passage.location or passage.title}"
