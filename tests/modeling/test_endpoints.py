"""Readers behind a server: `transformers serve` for the protocol, and a scripted one for faults."""

import json
import logging
import math
import socket
import threading
import time
import traceback

import pytest

from emdr2_hf import EMDR2Trainer, EMDR2TrainingArguments, EndpointReader, InputError, Passage, evaluate_model
from emdr2_hf.processing.inputs import Example
from endpoints import Scripted, chat
from processes import Child, free_port
from tiny import ASKED, GOLD, QUESTIONS

SERVE = "import sys; from transformers.cli.transformers import main; main()"


@pytest.fixture(autouse=True)
def short_replies(monkeypatch):
    """A random model never ends its reply to the question that shows whether it reasons."""
    monkeypatch.setattr("emdr2_hf.readers.remote._EASY_TOKENS", 4)


@pytest.fixture(scope="module")
def served(backbone):
    port = free_port()
    flags = f"serve {backbone('chat')} --host 127.0.0.1 --port {port} --device cpu --dtype float32"
    server = Child(SERVE, *flags.split(), HF_HUB_OFFLINE=1)
    try:
        for _ in range(1200):
            with socket.socket() as probe:
                if not probe.connect_ex(("127.0.0.1", port)):
                    break
            assert server.process.is_alive(), server.wait()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1", backbone("chat")
    finally:
        server.process.kill()


def test_a_real_server_answers_as_the_same_model_does_here(served, model, make_model):
    remote = model.answer(ASKED[:3], reader=EndpointReader(*served, max_answer_length=5))
    local = make_model(reader="chat", max_answer_length=5).answer(ASKED[:3])
    assert [(a.text, a.truncated) for a in remote] == [(a.text, a.truncated) for a in local]
    assert remote[0].to_dict()["score"] is None
    with pytest.raises(InputError, match="min_score needs"):
        model.answer(ASKED[0], reader=EndpointReader(*served, max_answer_length=1), min_score=-1)


def test_a_real_server_teaches_by_f1_and_no_file_holds_its_address_or_key(served, model, tmp_path, caplog):
    teacher = EndpointReader(*served, api_key="sk-secret", max_answer_length=2)
    args = EMDR2TrainingArguments(tmp_path / "run", max_steps=1, batch_size=2, cache_dir=tmp_path / "cache")
    with caplog.at_level(logging.DEBUG):
        EMDR2Trainer(model, args, QUESTIONS, teacher=teacher).train()
    assert "at most 6 calls" in caplog.text and "scored by its answer's F1" in caplog.text
    assert "sk-secret" not in caplog.text + repr(teacher)
    saved = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"sk-secret" not in saved and b"127.0.0.1" not in saved


def test_the_commands_take_an_endpoint(saved, files, emdr2, monkeypatch, train, tmp_path):
    monkeypatch.setenv("OPENAI_API_KEY", "for-someone-else")
    with Scripted(lambda prompt: chat(GOLD[ASKED.index(prompt.rpartition(": ")[2])])) as server:
        flags = ["--reader", "big", "--endpoint", server.url]
        assert f"A: {GOLD[0]}\n" in emdr2("ask", saved, ASKED[0], *flags).out
        monkeypatch.setenv("EMDR2_ENDPOINT_KEY", "ours")
        report = emdr2("evaluate", saved, "--questions", files["questions"], "--sweep-k", 1, "--json", *flags).out
        assert json.loads(report)["scores"]["f1"] == json.loads(report)["sweep"]["1"]["scores"]["f1"] == 1
        train(f"--teacher big --teacher-endpoint {server.url} --max-steps 1")
    assert {headers["Authorization"] for headers, _ in server.requests} == {"Bearer none", "Bearer ours"}
    assert not any(b"127.0.0.1" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert "| Teacher | `big` |" in (tmp_path / "run/README.md").read_text()


def test_empty_refused_and_cut_off_replies(model):
    replies = [chat(""), chat(None, refusal="No."), chat("x", "content_filter"), (200, {"choices": []})]
    replies += [chat("<think>Hm", "length"), chat("in the", "length"), chat("<think>Hm.</think> corn")]
    by_question = dict(zip(ASKED, replies, strict=False))
    with Scripted(lambda prompt: by_question.get(prompt.rpartition(": ")[2], chat("4"))) as server:
        with pytest.warns(UserWarning, match="refused 4 questions"), pytest.warns(UserWarning, match="out of tokens"):
            answers = model.answer(ASKED[:7], reader=EndpointReader(server.url, "m"))
        with pytest.warns(UserWarning, match="refused"):
            assert evaluate_model(model, QUESTIONS[:3], reader=EndpointReader(server.url, "m")).scores["f1"] == 0
    assert [answer.text for answer in answers] == [None] * 5 + ["in the", "corn"]
    assert [answer.truncated for answer in answers] == [False] * 4 + [True, True, False]


def test_requests_are_retried_and_bounded_over_all_threads(model):
    busy, most, failures, full = set(), [], iter([429, 500]), threading.Event()

    def reply(prompt):
        busy.add(threading.get_ident())
        most.append(len(busy))
        full.set() if len(busy) >= 3 else full.wait(10)
        time.sleep(0.01)
        busy.remove(threading.get_ident())
        return (status, {}) if (status := next(failures, None)) else chat("so")

    with Scripted(reply) as server:
        reader, answers = EndpointReader(server.url, "m", max_requests=3), []
        threads = [
            threading.Thread(target=lambda: answers.extend(model.answer(ASKED, reader=reader))) for _ in range(2)
        ]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert [answer.text for answer in answers] == ["so"] * 24
    assert (max(most), len(server.requests)) == (3, 26)


def test_failures_name_their_cause_and_not_the_key_and_no_redirect_is_followed(model):
    with Scripted(lambda _: chat("so")) as elsewhere:
        cases = [
            (lambda _: (401, {"error": {"message": "Bad key sk-secret"}}), InputError, "Bad key <key>.*api_key"),
            (lambda _: (400, {"error": {"message": "Too long"}}), InputError, "Too long"),
            (lambda _: (503, {}), ConnectionError, "503"),
            (lambda _: (200, {"hello": 1}), InputError, "no chat completion"),
            (lambda _: time.sleep(2) or chat("late"), ConnectionError, "timed out"),
            (lambda _: (307, {}, ("Location", f"{elsewhere.url}/chat/completions")), InputError, "307"),
        ]
        for reply, kind, message in cases:
            with Scripted(reply) as server, pytest.raises(kind, match=message) as caught:
                options = {"api_key": "sk-" + "secret", "max_retries": 0, "timeout": 0.1 if "timed" in message else 60}
                model.answer(ASKED[0], reader=EndpointReader(server.url, "m", **options))
            assert "sk-secret" not in "".join(traceback.format_exception(caught.value))
    assert not elsewhere.requests
    for address in ("127.0.0.1:1", "http://me:sk-secret@127.0.0.1/v1", None):
        with pytest.raises(InputError, match=r"^An endpoint's address looks like"):
            EndpointReader(address, "m")


def test_a_passage_is_judged_by_the_prompts_log_probabilities_or_else_by_f1():
    def complete(body):
        """As vLLM echoes a prompt: no value for the first token, and one written token at the end."""
        tokens = [f" {word}" for word in body["prompt"].split()] + ["."]
        logprobs = {"tokens": tokens, "token_logprobs": [None, *(-len(token) for token in tokens[1:])]}
        return 200, {"choices": [{"index": 0, "text": "", "logprobs": logprobs, "finish_reason": "length"}]}

    examples = [Example("Where?", [Passage(id="", title="", text=text)], "big wood") for text in ("wood", "barn")]
    with Scripted(None, complete) as server:
        assert EndpointReader(server.url, "m").log_likelihoods(examples) == [[-9], [-9]]
    with Scripted(lambda prompt: chat(prompt.split()[1])) as server:
        (near,), (wrong,) = EndpointReader(server.url, "m").log_likelihoods(examples)
    assert [near, wrong] == pytest.approx([math.log(2 / 3), math.log(0.01)])
