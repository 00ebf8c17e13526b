"""Starting the server that colleagues ask, and the owner's review page."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from emdr2_hf.core.errors import InputError, import_extra
from emdr2_hf.data.feedback import FeedbackFile
from emdr2_hf.modeling.answering import AnyReader
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.serving.answering import Batcher
from emdr2_hf.serving.following import Followed, Watcher, folder_of
from emdr2_hf.serving.guard import KEY_VARIABLE, Access
from emdr2_hf.serving.review.desk import Learner, Proposals, listed_marks
from emdr2_hf.storage.files import StrPath

# Starting the server: the JSON routes and the page, behind one guard and before one queue.


_FIRST_PORT = 7860


def serve_model(
    model: EMDR2ForOpenQA | StrPath,
    host: str = "127.0.0.1",
    port: int | None = None,
    *,
    feedback: StrPath | None = None,
    watch: bool = False,
    no_key: bool = False,
    allowed_hosts: Iterable[str] = (),
    reader: AnyReader | None = None,
    device: str | None = None,
    precision: str | None = None,
    **loading: Any,
) -> None:
    """Answer questions over HTTP and on a web page, until interrupted. This needs the `serve` extra.

    If the environment has `EMDR2_API_KEY`, every route but /health asks for it.

    Args:
        model: one that has an index; or its repository; or its folder, whose later saves are then taken up.
        host: one beyond loopback needs a key, or `no_key`.
        port: by default the first free one from 7860.
        feedback: a file for askers' marks and declined questions, whose reviewed answers are given. It is created if
            need be. Without one, no question is stored.
        watch: bring the index in the model's folder up to date whenever its documents change.
        no_key: let all who reach the `host` read the passages.
        allowed_hosts: further names that a server without a key answers to, such as that of a proxy.
        reader: one to answer in place of the model's own.
        device: as in `run_on`. By default, a model that is given stays where it is.
        precision: as in `run_on`.
        **loading: keywords of `from_pretrained`, such as `min_confidence`, for a model that is given by name.
            `max_answer_length` also applies to the `reader`.

    Example:
        >>> serve_model("handbook-qa", port=7860)  # doctest: +SKIP
    """
    require_serve_extra()
    from emdr2_hf.serving.guard import Guard
    from emdr2_hf.serving.hosting import asking_app, host_app, listening

    access = Access.of(host, allowed_hosts)
    if access.is_open_to_the_network and not no_key:
        raise InputError(
            f"Anyone who can reach {host or 'this machine'} could read the passages. Set {KEY_VARIABLE} to ask for a "
            "key, or allow that with --no-key (no_key=True)."
        )
    file = None if feedback is None else FeedbackFile.beside(folder_of(model), feedback)
    if watch and not (isinstance(model, str | os.PathLike) and Path(model).is_dir() and loading.get("index") is None):
        raise InputError("To watch the documents, give the folder of a saved model, and no other index.")
    served = Followed(model, reader, device, precision, loading)
    watchers = [served.watch]
    if watch:
        watchers.append(Watcher(Path(str(model)), lambda: served.model).watch)
    with (
        ThreadPoolExecutor(1, "emdr2-answering") as thread,
        closing(Batcher(lambda: served.model, served.reader)) as batcher,
    ):
        thread.submit(batcher.work)
        app = Guard(asking_app(batcher, file), access)
        with listening(host, port, _FIRST_PORT) as listener:
            host_app(app, listener, *watchers)


def require_serve_extra() -> None:
    for module in ("fastapi", "uvicorn"):
        import_extra(module, "serve")


# Starting the review page.


_HOST, _FIRST_REVIEW_PORT = "127.0.0.1", 7960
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
    from emdr2_hf.serving.review.routes import review_app

    listed = [] if questions is None else listed_marks(questions)
    file = FeedbackFile.beside(model, feedback)
    served = Followed(model, reader, device, precision, loading)
    file.add(listed)
    with (
        closing(Proposals(lambda: served.model, served.reader)) as proposals,
        closing(Learner(model, file.path, device, precision)) as learner,
        listening(_HOST, port, _FIRST_REVIEW_PORT) as listener,
    ):
        app = Guard(review_app(file, proposals, learner), Access.of(_HOST), _LIST_BYTES)
        host_app(app, listener, served.watch)
