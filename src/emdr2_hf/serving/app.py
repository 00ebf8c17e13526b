"""The parts of the server that askers use, put together."""

from fastapi import FastAPI

from emdr2_hf.data.feedback.store import FeedbackFile
from emdr2_hf.serving.answering import Answerer, ModelAnswerer
from emdr2_hf.serving.batching import Batcher
from emdr2_hf.serving.feedback import MarkWriter, WithFeedback, feedback_routes
from emdr2_hf.serving.pages.asking import asking_routes
from emdr2_hf.serving.pages.library import Libraries
from emdr2_hf.serving.pages.site import new_site
from emdr2_hf.serving.routes import json_routes

_MOST_PASSAGES = 100


def asking_app(batcher: Batcher, file: FeedbackFile | None) -> FastAPI:
    libraries = Libraries(batcher.current)
    app = new_site(libraries)
    model = ModelAnswerer(batcher)
    answerer: Answerer = model
    if file is not None:
        writer = MarkWriter(file)
        answerer = WithFeedback(answerer, writer, batcher.current)
        app.include_router(feedback_routes(writer))
    app.include_router(json_routes(answerer, model, max(_MOST_PASSAGES, batcher.current().config.top_k)))
    app.include_router(asking_routes(answerer, libraries, takes_feedback=file is not None))
    return app
