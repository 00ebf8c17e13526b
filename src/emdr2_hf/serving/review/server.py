"""Starting the review page."""

from contextlib import closing
from typing import Any

from emdr2_hf._files import StrPath
from emdr2_hf.data.feedback.lists import listed_marks
from emdr2_hf.data.feedback.store import FeedbackFile
from emdr2_hf.modeling.other_readers import AnyReader
from emdr2_hf.serving.access import Access
from emdr2_hf.serving.following import follow
from emdr2_hf.serving.review.learner import Learner
from emdr2_hf.serving.review.proposals import Proposals
from emdr2_hf.serving.server import require_serve_extra

_HOST, _FIRST_PORT = "127.0.0.1", 7960
_LIST_BYTES = 20_000_000


def review_feedback(
    model: StrPath,
    feedback: StrPath,
    *,
    port: int | None = None,
    questions: StrPath | None = None,
    reader: AnyReader | None = None,
    device: str | None = None,
    precision: str | None = None,
    **loading: Any,
) -> None:
    """Serve the owner's page for a feedback file, on loopback, until interrupted. This needs the `serve` extra.

    If the environment has `EMDR2_API_KEY`, the page asks for it.

    Args:
        model: the folder of a model with an index, whose later saves are taken up; or its repository.
        feedback: the file that `serve_model` has. It is created if need be.
        port: by default the first free one from 7960.
        questions: a file of questions to add to the queue: a .txt file with one a line, or a table.
        reader: one to answer in place of the model's own.
        device: as in `run_on`.
        precision: as in `run_on`.
        **loading: keywords of `from_pretrained`, as in `serve_model`.

    Example:
        >>> review_feedback("handbook-qa", "feedback.db")  # doctest: +SKIP
    """
    require_serve_extra()
    from emdr2_hf.serving.guard import Guard
    from emdr2_hf.serving.hosting import host_app, listening
    from emdr2_hf.serving.review.app import review_app

    listed = [] if questions is None else listed_marks(questions)
    file = FeedbackFile.beside(model, feedback)
    served = follow(model, reader, device, precision, loading)
    file.add(listed)
    with (
        closing(Proposals(lambda: served.model)) as proposals,
        closing(Learner(model, file.path, device, precision)) as learner,
        listening(_HOST, port, _FIRST_PORT) as listener,
    ):
        app = Guard(review_app(file, proposals, learner), Access.of(_HOST), _LIST_BYTES)
        host_app(app, listener, served.watch)
