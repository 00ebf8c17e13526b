"""Starting the server that colleagues ask, or the owner's review page, and running it until it is interrupted.

This module imports without the `serve` extra, so that its calls can say that the extra is missing.
"""

import errno
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from emdr2_hf.core.errors import InputError, import_extra
from emdr2_hf.data.feedback import FeedbackFile
from emdr2_hf.modeling.answering import AnyReader
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.serving.answering import Batcher
from emdr2_hf.serving.following import DocumentWatcher, ServedModel
from emdr2_hf.serving.review.desk import Learner, Proposals, listed_marks
from emdr2_hf.storage.files import StrPath

_PORT = 7860
_REVIEW_HOST = "127.0.0.1"
_REVIEW_PORT = 7960
_REVIEW_BODY_BYTES = 20_000_000  # for a list of questions
_HEAD_BYTES = 200_000  # the longest question fits in an address
_SHUTDOWN_SECONDS = 5
_logger = logging.getLogger(__name__)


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
        port: by default 7860. With 0, the system chooses a free one.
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
    _require_serve_extra()
    from emdr2_hf.serving.asking import asking_app
    from emdr2_hf.serving.guard import KEY_VARIABLE, Access, Guard

    access = Access.of(host, allowed_hosts)
    if access.is_open_to_the_network and not no_key:
        raise InputError(
            f"Anyone who can reach {host or 'this machine'} could read the passages. Set {KEY_VARIABLE} to ask for a "
            "key, or allow that with --no-key (no_key=True)."
        )
    file = None if feedback is None else FeedbackFile.beside(_folder_of(model), feedback)
    is_folder = isinstance(model, str | os.PathLike) and Path(model).is_dir()
    if watch and not (is_folder and loading.get("index") is None):
        raise InputError("To watch the documents, give the folder of a saved model, and no other index.")
    served = ServedModel(model, reader, device, precision, loading)
    watchers = [served.watch]
    if watch:
        watchers.append(DocumentWatcher(Path(str(model)), lambda: served.model).watch)
    with (
        ThreadPoolExecutor(1, "emdr2-answering") as thread,
        closing(Batcher(lambda: served.model, served.reader)) as batcher,
    ):
        thread.submit(batcher.work)
        app = Guard(asking_app(batcher, file), access)
        _run_app(app, host, _PORT if port is None else port, watchers)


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
        port: by default 7960. With 0, the system chooses a free one.
        questions: a file of questions to add to the queue: a .txt file with one a line, or a table.
        reader: one to answer in place of the model's own.
        device: as in `run_on`.
        precision: as in `run_on`.
        **loading: keywords of `from_pretrained`, as in `serve_model`.

    Example:
        >>> review_feedback("handbook-qa", "feedback.db")  # doctest: +SKIP
    """
    _require_serve_extra()
    from emdr2_hf.serving.guard import Access, Guard
    from emdr2_hf.serving.review.routes import review_app

    listed = [] if questions is None else listed_marks(questions)
    file = FeedbackFile.beside(model, feedback)
    served = ServedModel(model, reader, device, precision, loading)
    file.add(listed)
    with (
        closing(Proposals(lambda: served.model, served.reader)) as proposals,
        closing(Learner(model, file.path, device, precision)) as learner,
    ):
        app = Guard(review_app(file, proposals, learner), Access.of(_REVIEW_HOST), _REVIEW_BODY_BYTES)
        _run_app(app, _REVIEW_HOST, _REVIEW_PORT if port is None else port, [served.watch])


def _require_serve_extra() -> None:
    for module in ("fastapi", "uvicorn"):
        import_extra(module, "serve")


def _folder_of(model: EMDR2ForOpenQA | StrPath) -> StrPath | None:
    """Where it is, or was loaded from."""
    return (model.name_or_path or None) if isinstance(model, EMDR2ForOpenQA) else model


def _run_app(app: Any, host: str, port: int, watchers: Sequence[Callable[[threading.Event], None]]) -> None:
    """Each of the `watchers` has a thread, until the event that it is given is set."""
    import uvicorn

    config = uvicorn.Config(
        app,
        ws="none",
        log_config=None,
        access_log=False,  # an address may hold a question
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        h11_max_incomplete_event_size=_HEAD_BYTES,
    )
    server = uvicorn.Server(config)
    stopped = threading.Event()
    # In a thread, the server has an event loop of its own, also in a notebook.
    with _listen(host, port) as listener, ThreadPoolExecutor(1 + len(watchers), "emdr2-serving") as threads:
        for watch in watchers:
            threads.submit(watch, stopped)
        running = threads.submit(server.run, [listener])
        try:
            with _ending_on_sigterm():
                _announce(listener)
                running.result()
        finally:
            server.should_exit = True
            stopped.set()
            wait([running])  # for the requests that it has accepted


def _listen(host: str, port: int) -> socket.socket:
    """If uvicorn opened the port itself, it would answer a failure by exiting."""
    if not 0 <= port < 2**16:
        raise InputError(f"The port must be from 0 to 65535, not {port}.")
    host = host.strip("[]")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = "it is in use. Choose another with --port." if error.errno == errno.EADDRINUSE else error.strerror
        raise OSError(f"Cannot listen on port {port} of {host}: {reason}") from None


@contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _announce(listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    _logger.warning("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
