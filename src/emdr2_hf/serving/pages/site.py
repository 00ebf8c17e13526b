"""What both servers' pages share: the templates, the pieces of an answer that they show, and the documents' text."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import jinja2
from fastapi import FastAPI, Query
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles
from markupsafe import Markup

from emdr2_hf.core.outputs import Answer, Passage, Quote, links_of
from emdr2_hf.core.words import counted
from emdr2_hf.data.splitting import Span
from emdr2_hf.readers import wording
from emdr2_hf.readers.citing import sentences_of
from emdr2_hf.readers.reviewed import digest_of
from emdr2_hf.serving.pages.library import (
    Libraries,
    Library,
    citation,
    page_at_passage,
    page_of_document,
    place_without,
)
from emdr2_hf.serving.pages.markup import Anchor, text_html
from emdr2_hf.serving.routes import bad_request

_CONTEXT_CHARACTERS = 300  # a longer sentence beside a quote is left out
_BEGINNING_CHARACTERS = 200
_FOLDER = Path(__file__).parent
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER / "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(wording=wording, counted=counted, citation=citation, digest_of=digest_of, text_html=text_html)
_TEMPLATES.filters.update(place_without=place_without)


def render(template: str, library: Library, status: int = 200, **values: Any) -> HTMLResponse:
    """Every page is at the top level and has only relative addresses, so that it works under a proxy's prefix."""
    html = _TEMPLATES.get_template(template).render(library=library, show=_Showing(library), **values)
    return HTMLResponse(html, status)


def new_site(libraries: Libraries) -> FastAPI:
    # FastAPI's pages for the schema would load scripts from the internet, and its redirects would lose a prefix.
    app = FastAPI(title="EMDR2", version=version("emdr2_hf"), docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_exception_handler(RequestValidationError, lambda _, error: bad_request(error.errors()))
    app.mount("/static", StaticFiles(directory=_FOLDER / "static"))

    @app.get("/document", include_in_schema=False)
    def document(
        passage: str | None = None,
        seen: str = "",
        start: int = 0,
        end: int = 0,
        identifier: Annotated[str, Query(alias="id")] = "",
        section: str = "",
        page: int = 1,
    ) -> HTMLResponse:
        library = libraries.current()
        if passage is None:
            found = page_of_document(library, identifier, page, section)
        else:
            found = page_at_passage(library, passage)
        if found is None:
            return render("gone.html", library, 404)
        has_changed = bool(seen) and any(p.id == passage and digest_of(p) != seen for p in found.passages)
        marks = [] if has_changed else [(start, end)]
        return render("document.html", library, page=found, marks=marks, has_changed=has_changed)

    return app


@dataclass(frozen=True)
class _Source:
    """A citation. `context` is the quote among its neighbours, or empty if that would only repeat the answer."""

    passage: Passage
    sentence: Span
    context: Markup
    holds_answer: bool


class _Showing:
    """The pieces of an answer as HTML. The templates know this as `show`."""

    def __init__(self, library: Library) -> None:
        self._library = library

    def passage(self, passage: Passage, marks: Sequence[Span] = (), shown: Span | None = None) -> Markup:
        return text_html(passage.text, shown=shown, marks=marks, anchors=self._anchors(passage))

    def long_answer(self, answer: Answer) -> list[tuple[str, Markup]]:
        """The parts of a sentence or a section, each with the heading that it opens, if any."""
        parts = []
        title = None
        for quote in answer.evidence:
            passage = _passage_of(quote, answer)
            heading = passage.title.rpartition(" > ")[2] if title not in (None, passage.title) else ""
            parts.append((heading, self.passage(passage, shown=_words_in(quote, passage))))
            title = passage.title
        return parts

    def sources(self, answer: Answer) -> list[_Source]:
        sources = [self._source(quote, answer) for quote in answer.evidence]
        if answer.kind != "section":
            return sources
        first_at: dict[str, _Source] = {}
        for source in sources:
            first_at.setdefault(wording.place_of(source.passage), source)
        return list(first_at.values())

    def in_context(self, passage: Passage, sentence: Span, marks: Sequence[Span]) -> Markup:
        shown = _with_neighbours(passage.text, sentence)
        return text_html(passage.text, shown=shown, marks=marks, quotes=[sentence], anchors=self._anchors(passage))

    def beginning(self, passage: Passage) -> Markup:
        """Its first few sentences."""
        ends = [end for _, end in sentences_of(passage.text)] or [len(passage.text)]
        end = max(end for end in ends if end <= max(_BEGINNING_CHARACTERS, ends[0]))
        return self.passage(passage, shown=(0, end))

    def _source(self, quote: Quote, answer: Answer) -> _Source:
        passage = _passage_of(quote, answer)
        sentence = (quote.start, quote.end)
        is_alone = _with_neighbours(passage.text, sentence) == sentence
        if answer.kind == "section" or (answer.kind == "sentence" and is_alone):
            context = Markup()
        else:
            marks = [] if answer.kind == "sentence" else _marks_in(quote, passage)
            context = self.in_context(passage, sentence, marks)
        return _Source(passage, sentence, context, quote.holds_answer)

    def _anchors(self, passage: Passage) -> list[Anchor]:
        anchors = []
        for link in links_of(passage):
            address = self._library.address_of(link["url"], passage)
            if address:
                anchors.append(Anchor((link["start"], link["end"]), address))
        return anchors


def _passage_of(quote: Quote, answer: Answer) -> Passage:
    return next(passage for passage in answer.passages if passage.id == quote.passage_id)


def _marks_in(quote: Quote, passage: Passage) -> list[Span]:
    return [span for span in passage.answer_offsets if quote.start <= span[0] < quote.end]


def _words_in(quote: Quote, passage: Passage) -> Span:
    return next(iter(_marks_in(quote, passage)), (quote.start, quote.end))


def _with_neighbours(text: str, sentence: Span) -> Span:
    """With the sentence before and the one after. A table's row has its header for context."""
    start, end = sentence
    if text.startswith("|", start):
        return sentence
    sentences = sentences_of(text)
    before = [span for span in sentences if span[1] <= start][-1:]
    after = [span for span in sentences if span[0] >= end][:1]
    for first, last in before + after:
        if last - first <= _CONTEXT_CHARACTERS and not text.startswith("|", first):
            start = min(start, first)
            end = max(end, last)
    return start, end
