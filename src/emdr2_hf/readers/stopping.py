"""How much of a question's passages needs reading, for a model that stops early.

docs/performance.md has what these rules save and cost.
"""

from emdr2_hf.readers.choosing import SAME_STANDING, choose, document_of
from emdr2_hf.readers.extracts import Extracts
from emdr2_hf.readers.scores import Scores

_OFF_TOPIC_RELEVANCE = -8.0  # the re-ranker's logit
_OFF_TOPIC_KEYWORDS = 0.5  # a share of the question's, since another re-ranker may have another scale
# A passage is read unless its log p(passage | question) is too far behind the first one's.
_FURTHEST_BEHIND = 5.0
_UNBEATABLE_MARGIN = 12.0  # a span with this margin needs no rival
_MARGIN_FOR_EACH_STEP_BEHIND = 3.0
_DOUBTFUL_CONFIDENCE = (0.25, 0.55)


def is_off_topic(unread: Extracts) -> bool:
    """Whether the re-ranker and the keywords agree that no passage is about the question."""
    if not unread.relevance or max(unread.relevance) >= _OFF_TOPIC_RELEVANCE:
        return False
    most_shared = max(map(unread.share_in_passage, range(len(unread.relevance))))
    return most_shared < _OFF_TOPIC_KEYWORDS


def passages_needed(first: Extracts) -> int:
    """How many of the passages to read in all, now that the first has been read."""
    others = range(1, len(first.example.passages))
    needed = [number for number in others if _could_win(first, number) or _could_contradict(first, number)]
    return max(needed, default=0) + 1


def is_in_doubt(extracts: Extracts, scores: Scores) -> bool:
    """Whether the best phrase is so near the line that a second reader's opinion could move it across."""
    lowest, highest = _DOUBTFUL_CONFIDENCE
    phrases = extracts.phrases(None)
    return bool(phrases) and lowest < (choose(phrases, scores).confidence or 0.0) < highest


def _could_win(first: Extracts, number: int) -> bool:
    behind = first.log_priors[0] - first.log_priors[number]
    doubt = (_UNBEATABLE_MARGIN - first.best_margin) / _MARGIN_FOR_EACH_STEP_BEHIND
    return behind <= min(max(doubt, 0.0), _FURTHEST_BEHIND)


def _could_contradict(first: Extracts, number: int) -> bool:
    """Whether it is another document that would be as good a source, so that its answer must be shown too."""
    passages = first.example.passages
    if document_of(passages[number]) == document_of(passages[0]):
        return False
    if first.relevance and first.relevance[number] < first.relevance[0] - SAME_STANDING["relevance"]:
        return False
    return first.keywords_beside_best_span() <= first.keywords_in_passage(number)
