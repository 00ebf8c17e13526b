"""What both servers' pages share: the templates, the static files, and the documents' text."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import jinja2
from fastapi import FastAPI, Query
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from emdr2_hf._words import counted
from emdr2_hf.readers import wording
from emdr2_hf.readers.reviewed import digest_of
from emdr2_hf.serving.pages.documents import page_at_passage, page_of_document, place_without
from emdr2_hf.serving.pages.library import Libraries, Library, citation
from emdr2_hf.serving.pages.markup import text_html
from emdr2_hf.serving.pages.showing import Showing
from emdr2_hf.serving.routes import bad_request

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
    html = _TEMPLATES.get_template(template).render(library=library, show=Showing(library), **values)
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
