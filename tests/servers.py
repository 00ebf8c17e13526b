"""`emdr2 serve` or `emdr2 review` in a process of its own, on loopback."""

import contextlib
import socket
import time

from emdr2_hf.readers.reviewed import selected
from processes import COMMAND, Child, free_port


def eventually(condition, seconds=60):
    for _ in range(20 * seconds):
        if condition():
            return
        time.sleep(0.05)
    raise AssertionError(f"It did not happen within {seconds} seconds.")


def review_saying(model, question, words):
    """The review that selects these words, in the first passage that has them."""
    corpus = model.index.store.corpus
    passage = next(p for p in corpus.fetch(list(range(len(corpus))), [None] * len(corpus)) if words in p.text)
    start = passage.text.index(words)
    return selected(question, passage, start, start + len(words))


@contextlib.contextmanager
def serving(folder, *flags, command="serve", code=COMMAND, **variables):
    """Gives the address and the `Child`."""
    port = free_port()
    child = Child(code, command, folder, "--port", port, *flags, **variables)

    def listens():
        assert child.process.is_alive(), child.wait()
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    try:
        eventually(listens)
        yield f"http://127.0.0.1:{port}", child
    finally:
        child.process.kill()
