"""The JSON routes, the guard and the queue, on real servers."""

import asyncio
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import pytest

from emdr2_hf import EMDR2ForOpenQA
from emdr2_hf.serving.answering import BATCH_SIZE, QUEUE_LENGTH, Asked, Batcher, FieldError, Job, ModelAnswerer
from endpoints import Scripted, chat
from processes import COMMAND
from servers import eventually, serving
from tiny import ASKED, PASSAGES, write_files, write_rows

KEY = "s3cret:key"
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def served(make_model, tmp_path_factory):
    model = make_model(lexical="bm25", max_answer_length=4)
    model.save_pretrained(folder := tmp_path_factory.mktemp("served"))
    with (
        serving(folder, EMDR2_API_KEY=KEY) as (url, _),
        httpx.Client(base_url=url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as client,
    ):
        yield model, client


def test_the_routes_give_what_python_gives(served):
    model, client = served
    for options in ({}, {"top_k": 2, "where": {"title": ["owl", "eel"]}}):
        body = {"question": ASKED[0], **options}
        assert client.post("/answer", json=body).json() == model.answer(ASKED[0], **options).to_dict()
        found = client.post("/retrieve", json=body).json()
        assert found == {"passages": [passage.to_dict() for passage in model.retrieve(ASKED[0], **options)]}
    assert client.post("/retrieve", json={"question": "Why?", "where": {"title": "cat"}}).json() == {"passages": []}
    schema = client.get("/openapi.json").json()
    assert set(schema["paths"]) == {"/answer", "/retrieve", "/health"}
    assert schema["components"]["schemas"]["Question"]["properties"]["top_k"]["anyOf"][0]["maximum"] == 100
    assert client.get("/answer").status_code == 405


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("question", ["", " ", None, 5, ["Why?"], "x" * 10_001, "\ud800"]),
        ("top_k", [0, -1, 101, [101], "3", 2.5, True]),
        ("where", [[], {"colour": "red"}, {"title": {"a": 1}}, {"title": [1, "a"]}, {"title": "\ud800"}]),
        ("topk", [3]),
    ],
)
@pytest.mark.parametrize("route", ["/answer", "/retrieve"])
def test_a_bad_request_names_its_field(served, route, field, values):
    for value in values:
        reply = served[1].post(route, content=json.dumps({"question": "Why?", field: value}), headers=JSON)
        assert (reply.status_code, reply.json()["detail"][0]["loc"][:2]) == (422, ["body", field]), value


def test_what_is_no_json_or_matches_nothing_is_refused(served):
    for body in (b"{", b"\xff", b"[" * 100_000, b"", b'{"question": "Why?", "where": {"title": "cat"}}'):
        assert served[1].post("/answer", content=body, headers=JSON).status_code in (400, 422)


@pytest.mark.parametrize("route", ["/answer", "/result", "/feedback", "/nowhere"])
def test_no_route_takes_a_large_body_or_a_file(served, route):
    client = served[1]
    assert client.post(route, content=b" " * 1_000_001, headers=JSON).status_code == 413
    assert client.post(route, content=(b" " * 100_000 for _ in range(11)), headers=JSON).status_code == 413
    assert client.post(route, files={"files": ("a.txt", b"text")}).status_code == 415


def test_the_key_guards_all_but_health(served):
    with httpx.Client(base_url=served[1].base_url) as stranger:
        assert stranger.get("/health").json() == {"status": "ok"}
        for route in ("/", "/document", "/openapi.json", "/answer", "/static/page.css", "/health/x"):
            for header in (b"", b"Bearer", b"Bearer wrong", b"Basic !", b"Bearer \xe9", KEY.encode()):
                assert stranger.post(route, headers={"Authorization": header}).status_code == 401
        assert stranger.get("/").headers["WWW-Authenticate"].startswith("Basic")
        assert stranger.get("/", auth=("anyone", KEY)).status_code == 200


def test_another_sites_request_does_not_ride_on_a_stored_password(served):
    body, foreign = {"question": "Why?"}, {"Origin": "https://elsewhere.example"}
    with httpx.Client(base_url=served[1].base_url, auth=("anyone", KEY)) as browser:
        assert browser.post("/answer", json=body, headers={"Host": "qa.example"}).status_code == 200
        assert browser.post("/answer", json=body, headers=foreign).status_code == 403
        assert browser.get("/?q=Why", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    assert served[1].post("/answer", json=body, headers=foreign).status_code == 200  # a token is given on purpose


def test_without_the_flag_there_is_no_feedback(served):
    client = served[1]
    assert client.post("/feedback", json={"question": "Why?", "answer": None, "verdict": "wrong"}).status_code == 404
    page = client.get("/", params={"q": ASKED[0]}).text
    assert "does not store your questions" in page and "Wrong" not in page


def test_waiting_jobs_share_a_call_and_a_bad_one_fails_alone(model):
    sizes, batcher = [], Batcher(lambda: model)
    model.retriever.question_tower.register_forward_hook(lambda _, __, out: sizes.append(len(out.last_hidden_state)))
    jobs = [Job("answer", question) for question in ASKED] + [Job("answer", text, 2) for text in (ASKED[0], " ")]
    futures = list(map(batcher.submit, jobs))
    threading.Thread(target=batcher.work, daemon=True).start()
    together = [future.result(60) for future in futures[:-1]]
    assert isinstance(futures[-1].exception(60), FieldError)
    batcher.close()
    assert sizes == [len(ASKED), 1]
    for job, answer in zip(jobs, together, strict=False):
        alone = model.answer(job.question, job.top_k)
        assert (answer.text, answer.evidence) == (alone.text, alone.evidence)
        assert answer.score == pytest.approx(alone.score, abs=1e-4)


def test_a_full_queue_refuses_at_once_and_those_who_leave_cost_nothing(saved):
    gate, asked = threading.Event(), []

    def reply(prompt):
        asked.append(question := prompt.rpartition("Question: ")[2])
        if question.startswith("hold"):
            gate.wait(60)
        return (400, {}) if question == "fail" else chat("wood")

    def post(question):
        return client.post(f"{url}/answer", json={"question": question}).status_code

    with (
        Scripted(reply) as llm,
        serving(saved, "--reader", "m", "--endpoint", llm.url) as (url, child),
        httpx.Client(timeout=60) as client,
        ThreadPoolExecutor(QUEUE_LENGTH + 2) as threads,
    ):
        first = threads.submit(post, "hold")
        eventually(lambda: "hold" in asked)
        for _ in range(BATCH_SIZE):
            with pytest.raises(httpx.ReadTimeout):
                client.post(f"{url}/answer", json={"question": "gone"}, timeout=httpx.Timeout(60, read=0.02))
        assert client.get(f"{url}/health").is_success
        others = [threads.submit(post, "stay") for _ in range(QUEUE_LENGTH + 1)]
        assert next(as_completed(others, 60)).result() == 503
        busy = client.get(f"{url}/?q=stay")
        assert busy.status_code == 503 and '<p class="problem">The server is busy' in busy.text
        gate.set()
        assert sorted(future.result() for future in (first, *others)) == [200] * (QUEUE_LENGTH + 1) + [503]
        assert "gone" not in asked
        assert post("fail") == 502
        gate.clear()
        assert post("hold") == 200 and asked.count("hold") == 1  # from memory
        last = threads.submit(post, "hold again")
        eventually(lambda: "hold again" in asked)
        os.kill(child.process.pid, signal.SIGTERM)
        threading.Timer(0.5, gate.set).start()
        assert last.result() == 200
        child.wait(143)


def test_the_server_takes_up_its_folder_and_keeps_the_old_model_if_it_cannot(saved, emdr2, tmp_path):
    def ids():
        reply = client.post(f"{url}/retrieve", json={"question": "Why?", "top_k": 100})
        return {passage["id"] for passage in reply.raise_for_status().json()["passages"]}

    logging = f"import logging; logging.getLogger('emdr2_hf.serving').addHandler(logging.FileHandler('{tmp_path}/log'))"
    with serving(saved, code=f"{logging}\n{COMMAND}") as (url, child), httpx.Client(timeout=60) as client:
        with ThreadPoolExecutor(1) as thread:
            asking = thread.submit(eventually, lambda: "new" in ids())
            rows = write_rows(tmp_path / "rows.jsonl", [*PASSAGES[1:], {"id": "new", "text": "The yak is so."}])
            emdr2("index", "--update", "--model", saved, "--passages", rows)
            asking.result()
        expected = set(EMDR2ForOpenQA.from_pretrained(saved).index.dataset["id"])
        (saved / "config.json").write_text("{")
        eventually(lambda: "the old model stays" in (tmp_path / "log").read_text())
        assert ids() == expected
        os.kill(child.process.pid, signal.SIGINT)
        child.wait(130)


def test_a_watched_folder_is_followed_and_no_old_answer_is_remembered(make_model, tmp_path):
    pages = write_files(tmp_path / "pages", {"fox.md": "The fox is 7.", "owl.md": "The owl is red."})
    make_model(passages=pages, span_reader="numbers", lexical="bm25").save_pretrained(pages / "qa")
    (pages / "fox.md").write_text("The fox is 8.")  # while no server runs

    def answer():
        return httpx.post(f"{url}/answer", json={"question": "How old is the fox?"}, timeout=60).json()["answer"]

    with serving(pages / "qa", "--watch", "--top-k", 2) as (url, _):
        eventually(lambda: answer() == "8")
        before = (pages / "fox.md").stat()
        (pages / "fox.md").write_text("The fox is 9.")
        os.utime(pages / "fox.md", ns=(before.st_atime_ns, before.st_mtime_ns))
        eventually(lambda: answer() == "9")
    saved = EMDR2ForOpenQA.from_pretrained(pages / "qa")
    assert saved.answer("How old is the fox?").text == "9" and saved.config.top_k == 3


def test_watching_needs_a_folder_that_knows_its_source(saved, emdr2):
    assert "none to watch" in emdr2("serve", saved, "--watch", status=2).err
    assert "no other index" in emdr2("serve", saved, "--watch", "--index", saved, status=2).err


def test_a_repeated_question_costs_nothing_until_the_model_changes(model):
    passes, batcher = [], Batcher(lambda: model)
    model.retriever.question_tower.register_forward_hook(lambda *_: passes.append(1))
    threading.Thread(target=batcher.work, daemon=True).start()
    answerer, asked = ModelAnswerer(batcher), Asked(ASKED[0], None)

    def cost(call, asked=asked):
        passes.clear()
        result = asyncio.run(call(asked))
        return len(passes), result

    assert cost(answerer.sections) == (1, model.retrieve(ASKED[0]))
    first = model.answer(ASKED[0])
    assert cost(answerer.answer) == (0, first)
    assert cost(answerer.answer)[1] is cost(answerer.answer)[1]
    assert cost(answerer.answer, Asked(ASKED[0], None, top_k=2))[0] == 1
    changes = [
        lambda: model.remove_passages(first.passages[0].id),
        lambda: model.config.update({"top_k": 2}),
        lambda: model.load_state_dict({name: 2 * weight for name, weight in model.state_dict().items()}),
    ]
    for change in changes:
        change()
        assert cost(answerer.answer) == (1, model.answer(ASKED[0]))
    batcher.close()


def test_a_port_that_is_taken_is_named_and_no_other_is_tried(saved, emdr2, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = f"Cannot listen on port {port} of 127.0.0.1: it is in use. Choose another with --port."
        assert message in emdr2("serve", saved, "--port", port, status=1).err
        monkeypatch.setattr("emdr2_hf.serving.server._PORT", port)
        assert message in emdr2("serve", saved, status=1).err
