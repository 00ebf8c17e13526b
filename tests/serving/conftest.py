"""One browser, and one pair of servers whose reader says what a test wants."""

import sqlite3
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from browsers import HOSTILE, Browser
from emdr2_hf.data.feedback import FeedbackFile
from endpoints import Scripted, chat
from servers import serving
from tiny import write_files

DOCUMENTS = {
    "guide/boats.md": (
        "# Boats\n\nWe love 🚣 boats. A canoe costs 12 euros, says [the shop](../shop.md#opening-hours). Pay first.\n\n"
        f"| Boat | Seats |\n|---|---|\n| Punt | six |\n| {'Wide' * 40} | two |\n"
    ),
    "shop.md": "# Shop\n\nIt is by the lock.\n\n## Opening hours\n\n1. It opens at nine.\n2. It closes at dusk.\n",
    "hostile.txt": f"The motto is {HOSTILE} here.",
}
_REPLIES = {"canoe": "12 euros", "punt": "six", "open": "nine", "motto": HOSTILE}


@pytest.fixture(scope="session")
def chromium():
    with Browser() as browser:
        yield browser


@pytest.fixture
def browser(chromium):
    chromium.look()
    return chromium


@pytest.fixture(scope="session")
def servers(make_model, tmp_path_factory):
    """The reader declines unless the question has a word of `_REPLIES`. A question with "slow" waits for `gate`."""
    root, gate, asked = tmp_path_factory.mktemp("site"), threading.Event(), []
    model = make_model(passages=write_files(root / "documents", DOCUMENTS), top_k=4, retriever_max_length=500)
    model.save_pretrained(root / "qa")

    def reply(prompt):
        asked.append(question := prompt.rpartition("Question: ")[2])
        if "slow" in question:
            gate.wait(60)
        if "fail" in question:
            return 400, {}
        return chat(next((answer for word, answer in _REPLIES.items() if word in question), ""))

    file = FeedbackFile.beside(None, root / "feedback.db")
    with Scripted(reply) as llm:
        flags = ("--reader", "m", "--endpoint", llm.url, "--feedback", file.path)
        with serving(root / "qa", *flags) as (url, _), serving(root / "qa", *flags, command="review") as (review, _):
            yield SimpleNamespace(url=url, review=review, root=root, file=file, model=model, gate=gate, asked=asked)


@pytest.fixture
def site(servers):
    """The servers, with an empty feedback file."""
    with closing(sqlite3.connect(servers.file.path)) as database:
        database.executescript("DELETE FROM marks; DELETE FROM reviews;")
    servers.gate.clear()
    servers.asked.clear()
    yield servers
    servers.gate.set()
