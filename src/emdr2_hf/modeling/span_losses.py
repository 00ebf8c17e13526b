"""What an extractive reader learns from: the probability of the spans that spell an answer.

A span's probability is that of its first token times that of its last. Each is a softmax over the tokens of the text
and "no answer", whose logit is taken as 0, so that the tokens of different windows can share one softmax.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from emdr2_hf.readers.spans import LOWEST_MARGIN

_IMPOSSIBLE = -1e9  # with -inf, a sum over nothing would have no gradient


@dataclass(frozen=True)
class SpanLikelihoods:
    alone: Tensor  # log p(answer | question, one passage), [questions, K]; 0 for a question that is not `found`
    found: Tensor  # whether any passage has the answer, [questions]
    losses: Tensor  # the reader's own, [questions]


def span_likelihoods(logits: Tensor, in_text: Tensor, firsts: Tensor, lasts: Tensor) -> SpanLikelihoods:
    """`logits` are [questions, K, windows, tokens, 2], for the first and the last token, less those of no answer.

    `in_text` marks the tokens that an answer may have. `firsts` and `lasts` list each window's right spans, and then 0.
    """
    logits = logits.masked_fill(~in_text[..., None], _IMPOSSIBLE)
    margins = logits[..., 0].gather(-1, firsts) + logits[..., 1].gather(-1, lasts)
    right = margins.masked_fill(firsts == 0, _IMPOSSIBLE).logsumexp(-1)
    has_answer = (firsts > 0).any(-1)
    found = has_answer.flatten(1).any(-1)

    # Each window alone.
    log_totals = _log_total(logits)
    alone = (right - log_totals).amax(-1).clamp(min=LOWEST_MARGIN) * found[:, None]

    # All the passages together, so that the right spans must also beat those of the other passages.
    together = right.flatten(1).logsumexp(-1) - _log_total(logits.flatten(1, 3))
    answer_losses = -together.where(found, 0.0)

    # A window without the answer teaches "no answer", whose log-probability is -log_total.
    lacks_answer = in_text.any(-1) & ~has_answer
    no_answer_losses = (log_totals * lacks_answer).sum((1, 2)) / lacks_answer.sum((1, 2)).clamp(min=1)
    return SpanLikelihoods(alone, found, answer_losses + no_answer_losses)


def _log_total(logits: Tensor) -> Tensor:
    """For [..., tokens, 2], what a span's margin is reduced by to give its log-probability."""
    return functional.softplus(logits.logsumexp(-2)).sum(-1)
