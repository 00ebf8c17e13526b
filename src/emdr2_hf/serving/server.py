"""Starting the server: the JSON routes and the page, behind one guard and before one queue."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

from emdr2_hf._files import StrPath
from emdr2_hf.data.feedback.store import FeedbackFile
from emdr2_hf.errors import InputError, import_extra
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.other_readers import AnyReader
from emdr2_hf.serving.access import KEY_VARIABLE, Access
from emdr2_hf.serving.batching import Batcher
from emdr2_hf.serving.following import folder_of, follow
from emdr2_hf.serving.watching import Watcher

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
    from emdr2_hf.serving.app import asking_app
    from emdr2_hf.serving.guard import Guard
    from emdr2_hf.serving.hosting import host_app, listening

    access = Access.of(host, allowed_hosts)
    if access.is_open_to_the_network and not no_key:
        raise InputError(
            f"Anyone who can reach {host or 'this machine'} could read the passages. Set {KEY_VARIABLE} to ask for a "
            "key, or allow that with --no-key (no_key=True)."
        )
    file = None if feedback is None else FeedbackFile.beside(folder_of(model), feedback)
    if watch and not (isinstance(model, str | os.PathLike) and Path(model).is_dir() and loading.get("index") is None):
        raise InputError("To watch the documents, give the folder of a saved model, and no other index.")
    served = follow(model, reader, device, precision, loading)
    watchers = [served.watch]
    if watch:
        watchers.append(Watcher(Path(str(model)), lambda: served.model).watch)
    with ThreadPoolExecutor(1, "emdr2-answering") as thread, closing(Batcher(lambda: served.model)) as batcher:
        thread.submit(batcher.work)
        app = Guard(asking_app(batcher, file), access)
        with listening(host, port, _FIRST_PORT) as listener:
            host_app(app, listener, *watchers)


def require_serve_extra() -> None:
    for module in ("fastapi", "uvicorn"):
        import_extra(module, "serve")
