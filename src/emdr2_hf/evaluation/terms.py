"""What the report's tables and terms mean, for a reader who is new to them."""

from emdr2_hf.evaluation import verdicts
from emdr2_hf.evaluation.listing import NOT_ASKED

OUTCOMES = {
    "right": "The answer says what a gold answer says. It may be longer or shorter, as “240” for “240 hours”.",
    "wrong": "An answer was given, and it does not match a gold answer.",
    "declined": "No answer was given. That is what an unanswerable question should get.",
    NOT_ASKED: "The question is unanswerable, and there was no index to search for it.",
}
ERRORS = {
    verdicts.NOT_RETRIEVED: "The search found no right passage, so the reader had no chance.",
    verdicts.RANKED_OUT: "The search found a right passage, but ranked it too low for it to be read.",
    verdicts.MISREAD: "A right passage was read, but the answer says something else.",
    verdicts.BADLY_CUT: "The answer is too small a part of a gold answer, or buries one in too much text.",
    verdicts.SOURCE_UNKNOWN: "The gold answer is yes, no or in no passage, so search and reading cannot be told apart.",
    verdicts.NOT_DECLINED: "The documents do not cover the question, and yet it got an answer.",
}
INTRODUCTIONS = {
    "Scores": "Percentages, and higher is better. They score each answer's short phrase, even if it was withheld.",
    "Answers by kind": "Whole answers, as a person gets them under the model's thresholds.",
    "Paired differences": "How many points this model is ahead of each other one, on the same questions.",
    "Stages": "Recall before and after the re-ranker, which takes a closer look at the search's best passages.",
    "Errors": "Why the best answer was not right, whether it was given or withheld. Only answerable questions count.",
    "Passages read": "The scores when the reader gets the best K passages of the same search.",
    "Confidence": "What each threshold would do. A higher one gives fewer answers, of which more should be right.",
}
TERMS = {
    "Scores": {
        "Gold answer": "An answer that your file of questions gives as the right one.",
        "EM": "Exact match: the share of answers that equal a gold answer, apart from case, punctuation and articles.",
        "F1": "The mean overlap in words of an answer and a gold answer. “240” for “240 hours” has EM 0 and F1 67.",
        "recall@k": "The share of questions with a right passage among the search's first k. A right passage holds a "
        "gold answer, or is from the source that the question names.",
        "95% interval": "The range in brackets, where the score on many more such questions is likely to lie. "
        "It does not cover the luck of a training run.",
    },
    "Answers by kind": {
        "factoid, yesno, howto": "Questions that ask for a fact, for yes or no, and for steps.",
        "nearmiss, offtopic, unanswerable": "Questions that the documents do not cover, and that should be declined.",
    },
    "Paired differences": {
        "p": "How often luck alone would give a gap this large between two equally good models. Below 0.05, the gap "
        "is unlikely to be luck, though among many comparisons one may be.",
    },
    "Errors": {kind: meaning for kind, meaning in ERRORS.items() if kind != verdicts.NOT_DECLINED},
    "Confidence": {
        "Confidence": "The model's own estimate of the chance that its answer is right.",
        "min_confidence": "The threshold: the model declines when its confidence is lower.",
        "Calibration": "Whether the confidence can be taken at its word: of the answers at 80%, four in five should "
        "be right. The calibration error is the average gap, from 0 (none) to 1.",
    },
}
