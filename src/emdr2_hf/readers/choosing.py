"""Choosing one of a question's candidates, and noticing where another source says otherwise."""

import re
from collections.abc import Sequence
from dataclasses import replace

from emdr2_hf.outputs import Answer, Passage
from emdr2_hf.outputs import candidates as candidates_of
from emdr2_hf.readers.scores import PHRASE, SENTENCE, VERDICT, WRITTEN, Candidate, Scores

_SENTENCE_LEAD = 0.05  # by how much its sentence must be the likelier to be right, to be given in place of a phrase
_SURE_PHRASE = 0.75  # the confidence from which a phrase, a yes or a no needs no sentence
SAME_STANDING = {"relevance": 3.0, "margin": 5.0}  # how far a rival's signals may be below the leader's


def choose(candidates: Sequence[Candidate], scores: Scores) -> Answer:
    """The best answer, with its confidence where a score applies. The first candidate is the one to fall back on."""
    rated = [_with_confidence(candidate, scores) for candidate in candidates]
    known = [candidate for candidate in rated if candidate.answer.confidence is not None] or rated[:1]
    if any(candidate.role == PHRASE and (candidate.answer.confidence or 0) >= _SURE_PHRASE for candidate in known):
        known = [candidate for candidate in known if candidate.role != SENTENCE]
    ranked = sorted(known, key=_standing, reverse=True)
    leader, *rivals = _with_rivals(ranked)
    phrase = next(
        (candidate for candidate in [leader, *ranked] if candidate.role in (PHRASE, VERDICT, WRITTEN)), leader
    )
    alternatives = [replace(rival.answer, phrase=None) for rival in rivals]
    return replace(leader.answer, phrase=phrase.answer.text, alternatives=alternatives, _candidates=tuple(candidates))


def short_answer(answer: Answer) -> str | None:
    """What EM and F1 score: the phrase, or else a reader's yes or no, even one that is not shown."""
    verdicts = [candidate.answer.text for candidate in candidates_of(answer) if candidate.role == VERDICT]
    return verdicts[0] if verdicts and answer.text is not None else answer.phrase


def _with_confidence(candidate: Candidate, scores: Scores) -> Candidate:
    score = scores.get(candidate.role)
    if score is None or not score.applies_to(candidate.signals):
        return candidate
    confidence = 0.0 if candidate.answer.text is None else score.probability(candidate.signals)
    return replace(candidate, answer=replace(candidate.answer, confidence=confidence))


def _standing(candidate: Candidate) -> tuple[int, float]:
    """The form that the question needs comes first, and within it the likeliest answer."""
    role, confidence = candidate.role, candidate.answer.confidence or 0.0
    if role == VERDICT and confidence >= _SURE_PHRASE:
        return 2, confidence
    if role in (PHRASE, SENTENCE, WRITTEN):
        return 0, confidence - _SENTENCE_LEAD * (role == SENTENCE)
    return 1, confidence


def _with_rivals(ranked: list[Candidate]) -> list[Candidate]:
    """The leader, and the best different answer of each other document that is as good a source."""
    sources = [ranked[0]]
    for document in dict.fromkeys(map(_document, ranked)):
        own = [c for c in ranked if _document(c) == document and c.role == ranked[0].role]
        if own and all(_contradicts(own[0], other) for other in sources):
            sources.append(own[0])
    # A year or a product in the question picks the file that is named so.
    return [one for one in sources if not any(one.in_file_name < other.in_file_name for other in sources)]


def _contradicts(rival: Candidate, leader: Candidate) -> bool:
    ours, theirs = _source(leader), _source(rival)
    if ours is None or theirs is None or _document(rival) == _document(leader):
        return False
    if not (leader.in_text and rival.in_text >= leader.in_text):
        return False
    if any(rival.signals.get(name, 0) < leader.signals.get(name, 0) - gap for name, gap in SAME_STANDING.items()):
        return False
    said, other = _words(leader), _words(rival)
    if said in other or other in said:
        return False
    # Any two sentences differ, so longer answers are rivals only in versions of one text.
    return (rival.role == PHRASE and rival.signals.get("margin", 0) > 0) or _are_versions(ours, theirs)


def _words(candidate: Candidate) -> str:
    """Each between spaces, and with its signs, so that "5 mg" is no part of "0.5 mg"."""
    words = (word.strip(".,;:()") for word in (candidate.answer.text or "").casefold().split())
    return f" {' '.join(word for word in words if word not in ('a', 'an', 'the'))} "


def _are_versions(first: Passage, second: Passage) -> bool:
    """Whether their titles differ at most in a year or another number."""
    ours, theirs = (re.findall(r"[^\W\d]+", passage.title) for passage in (first, second))
    return bool(ours) and ours == theirs


def _source(candidate: Candidate) -> Passage | None:
    answer = candidate.answer
    return next((p for p in answer.passages if answer.evidence and p.id == answer.evidence[0].passage_id), None)


def _document(candidate: Candidate) -> object:
    source = _source(candidate)
    return source and document_of(source)


def document_of(passage: Passage) -> object:
    return passage.metadata.get("doc_id") or passage.metadata.get("file") or passage.id
