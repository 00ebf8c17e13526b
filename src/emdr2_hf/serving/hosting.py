"""Running the servers' apps on a port."""

import errno
import logging
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp

from emdr2_hf.core.errors import InputError
from emdr2_hf.data.feedback import FeedbackFile
from emdr2_hf.serving.answering import Answerer, Batcher, ModelAnswerer
from emdr2_hf.serving.feedback import MarkWriter, WithFeedback, feedback_routes
from emdr2_hf.serving.pages.library import Libraries
from emdr2_hf.serving.pages.site import asking_routes, new_site
from emdr2_hf.serving.routes import json_routes

# The parts of the server that askers use, put together.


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


# Running an app on a port until the process is interrupted.


_PORTS, _SHUTDOWN_SECONDS = 100, 5
_HEAD_BYTES = 200_000  # the longest question fits in an address


def host_app(app: ASGIApp, listener: socket.socket, *watchers: Callable[[threading.Event], None]) -> None:
    """Each of the `watchers` has a thread, until the event that it is given is set."""
    config = uvicorn.Config(
        app,
        ws="none",
        log_config=None,
        access_log=False,  # an address may hold a question
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        h11_max_incomplete_event_size=_HEAD_BYTES,
    )
    server, stopped = uvicorn.Server(config), threading.Event()
    # In a thread, the server has an event loop of its own, also in a notebook.
    with ThreadPoolExecutor(1 + len(watchers), "emdr2-serving") as threads:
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


def listening(host: str, port: int | None, first: int) -> socket.socket:
    """Without a `port`, on the first free one from `first`."""
    if port is not None and not 0 <= port < 2**16:
        raise InputError(f"The port must be from 0 to 65535, not {port}.")
    host = host.strip("[]")
    ports = range(first, first + _PORTS) if port is None else [port]
    for number in ports:
        try:
            return socket.create_server((host, number), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or number == ports[-1]:
                raise OSError(f"Cannot listen on port {number} of {host}: {error.strerror}") from None
    raise AssertionError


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
    logging.getLogger(__name__).warning("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
