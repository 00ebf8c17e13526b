"""The parts of the review server, put together."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from emdr2_hf.data.feedback.store import FeedbackFile
from emdr2_hf.errors import InputError
from emdr2_hf.serving.pages.library import Libraries
from emdr2_hf.serving.pages.site import new_site
from emdr2_hf.serving.review.deciding import deciding_routes, list_routes
from emdr2_hf.serving.review.desk import Desk
from emdr2_hf.serving.review.learner import Learner
from emdr2_hf.serving.review.proposals import Proposals
from emdr2_hf.serving.review.views import view_routes


def review_app(file: FeedbackFile, proposals: Proposals, learner: Learner) -> FastAPI:
    libraries, desk = Libraries(proposals.current), Desk(file)
    app = new_site(libraries)
    app.include_router(view_routes(desk, proposals, libraries, learner), include_in_schema=False)
    app.include_router(deciding_routes(desk, proposals, libraries), include_in_schema=False)
    app.include_router(list_routes(desk), include_in_schema=False)
    app.add_api_route("/learn", learner.learn, methods=["POST"], include_in_schema=False)
    app.add_api_route("/bring-back", learner.bring_back, methods=["POST"], include_in_schema=False)
    app.add_exception_handler(InputError, _explained)
    app.add_exception_handler(OSError, _explained)
    return app


def _explained(_: Request, error: Exception) -> JSONResponse:
    """The owner may see a message as it is."""
    return JSONResponse({"detail": str(error)}, 409 if isinstance(error, InputError) else 503)
