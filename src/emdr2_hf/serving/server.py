"""Starting the server: the JSON routes and the page, behind one guard and before one queue."""

import errno
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from emdr2_hf._files import StrPath
from emdr2_hf.errors import InputError, import_extra, warn
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA, answering_with
from emdr2_hf.modeling.other_readers import AnyReader
from emdr2_hf.serving.batching import Batcher
from emdr2_hf.serving.following import Followed

KEY_VARIABLE = "EMDR2_API_KEY"
_MOST_PASSAGES, _FIRST_PORT, _PORTS, _SHUTDOWN_SECONDS = 100, 7860, 100, 5


def serve_model(
    model: EMDR2ForOpenQA | StrPath,
    host: str = "127.0.0.1",
    port: int | None = None,
    *,
    reader: AnyReader | None = None,
    device: str | None = None,
    precision: str | None = None,
    **loading: Any,
) -> None:
    """Answer questions over HTTP and on a web page, until interrupted. This needs the `serve` extra.

    If the environment has `EMDR2_API_KEY`, every route but /health asks for it.

    Args:
        model: one that has an index; or its repository; or its folder, whose later saves are then taken up.
        host: anyone who reaches it, and has the key if there is one, can read the passages.
        port: by default the first free one from 7860.
        reader: one to answer in place of the model's own.
        device: as in `run_on`. By default, a model that is given stays where it is.
        precision: as in `run_on`.
        **loading: keywords of `from_pretrained`, such as `min_confidence`, for a model that is given by name.
            `max_answer_length` also applies to the `reader`.

    Example:
        >>> serve_model("handbook-qa", port=7860)  # doctest: +SKIP
    """
    import_extra("gradio", "serve")  # which brings the libraries of the next lines
    import uvicorn

    from emdr2_hf.serving.guard import Guard
    from emdr2_hf.serving.page import with_page
    from emdr2_hf.serving.routes import json_app

    length = loading.get("max_answer_length")
    if isinstance(model, EMDR2ForOpenQA) and reader is not None:
        loading.pop("max_answer_length", None)  # it is for the reader alone
    if isinstance(model, EMDR2ForOpenQA) and loading:
        raise InputError(f"{next(iter(loading))!r} is for a model that is given by name. Set it on this one itself.")

    def load() -> EMDR2ForOpenQA:
        if isinstance(model, EMDR2ForOpenQA):
            placed = model.run_on(device or model.device, precision) if device or precision else model
        else:
            placed = EMDR2ForOpenQA.from_pretrained(model, **loading).run_on(device or "auto", precision)
        ready = answering_with(placed, reader, length)
        ready.answer("Does it work?")  # a missing index shows now, and not in a request
        return ready

    places = [Path(place) for place in (model, loading.get("index")) if isinstance(place, str | os.PathLike)]
    served, key = Followed(load, list(filter(Path.is_dir, places))), os.environ.get(KEY_VARIABLE, "").strip() or None
    batcher, most = Batcher(lambda: served.model), max(_MOST_PASSAGES, served.model.config.top_k)
    app = Guard(with_page(json_app(batcher, most), batcher, most), key)
    config = uvicorn.Config(app, ws="none", log_config=None, timeout_graceful_shutdown=_SHUTDOWN_SECONDS)
    server, stopped = uvicorn.Server(config), threading.Event()
    # In a thread, the server has an event loop of its own, also in a notebook.
    with _listening(host, port) as listener, ThreadPoolExecutor(3, "emdr2-serving") as threads:
        _announce(listener, key)
        threads.submit(batcher.work), threads.submit(served.watch, stopped)
        running = threads.submit(server.run, [listener])
        try:
            with _ending_on_sigterm():
                running.result()
        finally:
            server.should_exit = True
            stopped.set()
            try:
                wait([running])  # for the requests that it has accepted
            finally:
                batcher.close()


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


def _listening(host: str, port: int | None) -> socket.socket:
    if port is not None and not 0 <= port < 2**16:
        raise InputError(f"The port must be from 0 to 65535, not {port}.")
    host, first = host.strip("[]"), int(os.environ.get("GRADIO_SERVER_PORT", _FIRST_PORT))
    ports = range(first, first + _PORTS) if port is None else [port]
    for number in ports:
        try:
            return socket.create_server((host, number), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or number == ports[-1]:
                raise OSError(f"Cannot listen on port {number} of {host}: {error.strerror}") from None
    raise AssertionError


def _announce(listener: socket.socket, key: str | None) -> None:
    host, port = listener.getsockname()[:2]
    if not (key or ipaddress.ip_address(host).is_loopback):
        warn(f"Anyone who can reach {host} can read the passages. Set {KEY_VARIABLE} to ask for a key.")
    logging.getLogger(__name__).warning("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
