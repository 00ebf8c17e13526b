"""An answer as HTML: first what was said, how sure that is and its evidence, and then all that was read."""

from collections.abc import Iterable
from html import escape

from emdr2_hf.outputs import Answer, Passage, Quote
from emdr2_hf.readers.wording import NOT_FOUND, cautions, sureness, terms_text

STYLE = """
.said { font-size: 1.5em; font-weight: 600; white-space: pre-wrap; overflow-wrap: anywhere; }
.said.sentence, .said.section { font-size: 1.1em; font-weight: 400; }
.note, .bar { opacity: .8; font-size: .9em; }
.evidence { border-left: 4px solid var(--color-accent); margin: .8em 0; padding-left: .8em; }
.heading { font-weight: 600; margin-top: 1.6em; }
.source { border-top: 1px solid var(--border-color-primary); margin-top: .8em; padding-top: .6em; }
.source p, .evidence p { white-space: pre-wrap; overflow-wrap: anywhere; }
.bar { margin-right: 1.5em; white-space: nowrap; }
.bar progress { width: 9em; margin: 0 .4em; accent-color: var(--color-accent); vertical-align: middle; }
"""


def answer_html(answer: Answer) -> str:
    if answer.text is None:
        said, heading = f'<div class="said declined">{NOT_FOUND}</div>', "The nearest sections"
        note = ""
    else:
        said, heading = _said(answer), "The passages that were read"
        note = escape(" ".join([sureness(answer), *cautions(answer)]))
    scores = [passage.score or 0.0 for passage in answer.passages]
    low, high = min([0.0, *scores]), max([0.0, *scores])
    sources = [_source(p, (s - low) / (high - low or 1), answer) for p, s in zip(answer.passages, scores, strict=True)]
    return "".join(
        [
            f'{said}<div class="note">{note}</div>',
            *(_evidence(quote, answer) for quote in answer.evidence),
            *map(_alternative, answer.alternatives),
            f'<div class="heading">{heading}</div>' * bool(sources),
            *sources,
        ]
    )


def _said(answer: Answer) -> str:
    return f'<div class="said {answer.kind or ""}">{escape(answer.text or "")}</div>'


def _alternative(other: Answer) -> str:
    quotes = "".join(_evidence(quote, other) for quote in other.evidence)
    return f'<div class="heading">Another source differs</div>{_said(other)}{quotes}'


def _evidence(quote: Quote, answer: Answer) -> str:
    passage = next(passage for passage in answer.passages if passage.id == quote.passage_id)
    inside = [(a - quote.start, b - quote.start) for a, b in passage.answer_offsets if quote.start <= a < quote.end]
    place = quote.location or passage.title or passage.id
    place += "" if quote.holds_answer else ". This is the closest sentence, without the answer's words."
    text = "" if answer.kind in ("sentence", "section") else f"<p>{_marked(quote.text, inside)}</p>"
    return f'<div class="evidence">{text}<span class="note">{escape(place)}</span></div>'


def _source(passage: Passage, score_share: float, answer: Answer) -> str:
    bars = _bar("Retrieval score", score_share, f"{passage.score or 0:.2f}")
    if passage.reliance is not None:
        bars += _bar("Reader's reliance", passage.reliance, f"{passage.reliance:.0%}")
    if len(passage.scores) > 1:
        bars += f'<span class="note">{escape(terms_text(passage))}</span>'
    quoted = sorted((quote.start, quote.end) for quote in answer.evidence if quote.passage_id == passage.id)
    return (
        f'<div class="source"><b>{escape(passage.title)}</b> '
        f'<span class="note">{escape(passage.location or passage.id)}</span>'
        f"<div>{bars}</div><p>{_marked(passage.text, quoted)}</p></div>"
    )


def _marked(text: str, spans: Iterable[tuple[int, int]]) -> str:
    html, position = "", 0
    for start, end in spans:
        html += f"{escape(text[position:start])}<mark>{escape(text[start:end])}</mark>"
        position = end
    return html + escape(text[position:])


def _bar(label: str, share: float, value: str) -> str:
    return f'<label class="bar">{label}<progress value="{share:.3f}"></progress>{value}</label> '
