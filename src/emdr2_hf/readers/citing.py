"""What a reader wrote, as an answer that can be checked against its sources."""

import math
from collections.abc import Sequence
from dataclasses import replace

from emdr2_hf._words import with_file_name
from emdr2_hf.index.keywords import Analysis
from emdr2_hf.metrics.text import is_yes_or_no
from emdr2_hf.outputs import NO_PASSAGE, Answer, Passage
from emdr2_hf.processing.batches import Example
from emdr2_hf.readers.base import Reading
from emdr2_hf.readers.grounding import as_spelled, find_offsets, source_spans, unsupported_facts
from emdr2_hf.readers.quotes import find_quotes
from emdr2_hf.readers.scores import UNSUPPORTED, Signals


def cited(reading: Reading, example: Example, analysis: Analysis, in_sources_words: bool = False) -> Answer:
    """With `in_sources_words`, an answer whose words a passage has is given in that passage's own characters."""
    read = [passage for passage in example.passages[: reading.read] if passage is not NO_PASSAGE]
    text = reading.text and as_spelled(reading.text, [passage.text for passage in read])
    # A "yes" in a passage says nothing of this question.
    sought = "" if not text or is_yes_or_no(text) else text
    if sought and in_sources_words:
        text = sought = _as_in_source(sought, read)
    shares: Sequence[float | None] = reading.reliance or [None] * len(read)
    sources = [
        replace(passage, reliance=share, answer_offsets=find_offsets(sought, passage.text))
        for passage, share in zip(read, shares, strict=False)
    ]
    answer = Answer(text=text, score=reading.score, passages=sources, truncated=reading.truncated)
    if not text:
        return answer
    parts = list(reading.reliance or map(math.exp, example.log_priors))[: len(sources)]
    unsupported = unsupported_facts(sought, (_whole_text(passage) for passage in read))
    return replace(
        answer,
        kind="phrase" if any(passage.answer_offsets for passage in sources) else "written",
        evidence=find_quotes(example.question, sought, sources, parts, analysis, doubted=bool(unsupported)),
        unsupported=unsupported,
    )


def written_signals(question: str, answer: Answer, analysis: Analysis) -> Signals:
    """What one reader's answer shows of its own worth."""
    asked, said, quoted = analysis.terms([question, answer.text or "", " ".join(q.text for q in answer.evidence)])
    found = {
        "length": math.log1p(len(said)),
        "literal": float(any(passage.answer_offsets for passage in answer.passages)),
        "question_in_evidence": len(set(asked) & set(quoted)) / max(1, len(set(asked))),
        UNSUPPORTED: math.log2(1 + len(answer.unsupported)),
    }
    if math.isfinite(answer.score):
        found["doubt"] = math.log(0.05 + max(0.0, -answer.score))
    if answer.relevance is not None:
        best, *others = sorted((passage.score or 0.0 for passage in answer.passages), reverse=True)
        found |= {"relevance": answer.relevance, "lead": math.log1p(best - others[0]) if others else 0.0}
    return found


def _as_in_source(written: str, passages: list[Passage]) -> str:
    """Of several spellings in the sources, the written one if it is among them."""
    spellings = [p.text[start:end] for p in passages for start, end in source_spans(written, p.text)]
    is_literal = any(written in passage.text for passage in passages)
    if is_literal and any(spelling in written for spelling in spellings):
        return written
    return next(iter(spellings), written)


def _whole_text(passage: Passage) -> str:
    return f"{with_file_name(passage.title, passage.metadata.get('file'))}\n{passage.text}"
