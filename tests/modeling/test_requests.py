"""What goes to a server, which way, and what happens when it does not fit there."""

import json
import math
import os
import threading
import warnings

import pytest

from emdr2_hf import EndpointReader, InputError, Passage, evaluate_model, generate_questions
from emdr2_hf.processing.inputs import Example
from endpoints import Scripted, chat
from tiny import ASKED, QUESTIONS

FULL = 500, {"error": {"code": 500, "message": "Context size has been exceeded.", "type": "server_error"}}


def example(*texts):
    return Example("What?", [Passage(id=str(n), title="", text=text) for n, text in enumerate(texts)], "so")


def sent_fields(server):
    """The different sets of fields in the chats since the last call."""
    chats = [body for _, body in server.requests if "messages" in body]
    server.requests.clear()
    fields = [{name: value for name, value in body.items() if name not in ("model", "messages")} for body in chats]
    return [one for n, one in enumerate(fields) if one not in fields[:n]]


@pytest.fixture
def proxy(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with Scripted(lambda _: chat("by proxy")) as server:
        yield server


@pytest.mark.parametrize("variable", ["HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"])
def test_only_requests_to_other_machines_go_through_a_proxy(proxy, monkeypatch, variable):
    monkeypatch.setenv(variable, proxy.url.removesuffix("/v1"))
    with Scripted(lambda _: chat("direct")) as server:
        for host in ("127.0.0.1", "localhost", "LOCALHOST"):
            reader = EndpointReader(server.url.replace("127.0.0.1", host), "m")
            assert reader.answer([example("Secret.")])[0].text == "direct"
    assert not proxy.requests
    assert EndpointReader("http://llm.invalid/v1", "m").answer([example("So.")])[0].text == "by proxy"
    assert proxy.requests[0][0]["Host"] == "llm.invalid"


@pytest.mark.parametrize(("address", "host"), [("::1", "[::1]"), ("127.0.0.9", "127.0.0.9"), ("127.0.0.1", "127.1")])
def test_every_loopback_address_is_reached_directly(proxy, monkeypatch, address, host):
    monkeypatch.setenv("HTTP_PROXY", proxy.url.removesuffix("/v1"))
    try:
        server = Scripted(lambda _: chat("direct"), host=address)
    except OSError:
        pytest.skip(f"this machine has no {address}")
    with server:
        assert (
            EndpointReader(f"http://{host}:{server.server_port}/v1", "m").answer([example("So.")])[0].text == "direct"
        )


@pytest.mark.parametrize("key", [None, "ours"])
def test_nothing_that_is_meant_for_openai_is_sent(monkeypatch, key):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nauthorization: Bearer private\nUser-Agent: private")
    with Scripted(lambda _: chat("so")) as server:
        EndpointReader(server.url, "m", api_key=key).log_likelihoods([example("So.")])
    assert len(server.requests) == 2
    for headers, _ in server.requests:
        assert "private" not in str(headers)
        assert headers.get_all("Authorization") == [f"Bearer {key or 'none'}"]


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ([], {"max_tokens": 256, "temperature": 0}),
        (["--max-answer-length", 700], {"max_tokens": 700, "temperature": 0}),
        (["--request", '{"max_tokens": null, "seed": 1}', "--max-requests", 1], {"temperature": 0, "seed": 1}),
        (["--request", '{"max_completion_tokens": 900, "temperature": null}'], {"max_completion_tokens": 900}),
    ],
)
def test_the_commands_set_a_requests_fields(saved, files, emdr2, train, tmp_path, flags, fields):
    with Scripted(lambda _: chat("What is it?")) as server:
        remote = ["m", "--endpoint", server.url, *flags]
        data = ["--questions", files["questions"]]
        emdr2("ask", saved, ASKED[0], "--reader", *remote)
        assert sent_fields(server) == [fields]
        emdr2("evaluate", saved, *data, "--reader", *remote)
        assert sent_fields(server) == [fields]
        (tmp_path / "twice.jsonl").write_text("".join(json.dumps(row) + "\n" for row in QUESTIONS * 2))
        failed = emdr2("calibrate", saved, "--questions", tmp_path / "twice.jsonl", "--reader", *remote, status=2)
        assert "two right answers" in failed.err and sent_fields(server) == [fields]
        failed = emdr2("questions", saved, "--output", tmp_path / "q", "--count", 1, "--generator", *remote, status=2)
        assert "Kept 0" in failed.err and sent_fields(server) == [fields]


def test_a_runs_generator_gets_the_fields(train, tmp_path):
    with Scripted(lambda _: chat("No.")) as server:
        flags = f"--generate-questions 1 --generator m --generator-endpoint {server.url} --max-answer-length 99"
        assert "Kept 0" in train(flags + ' --holdout 2 --request {"seed":1} --max-requests 2', status=2).err
        assert sent_fields(server) == [{"max_tokens": 99, "temperature": 0, "seed": 1}]


def test_flags_for_a_server_are_checked(saved, emdr2, train):
    assert "need --endpoint" in emdr2("ask", saved, "Eh?", "--max-requests", 2, status=2).err
    assert "need --teacher-endpoint" in train("--request {}", status=2).err
    with Scripted(None) as server:
        command = ["ask", saved, "Eh?", "--reader", "m", "--endpoint", server.url]
        for text, message in [("{a: 1}", "JSON object"), ("[]", "JSON object"), ('{"stream": true}', "cannot set")]:
            assert message in emdr2(*command, "--request", text, status=2).err
        assert "at least 1" in emdr2(*command, "--max-requests", 0, status=2).err


def test_an_answers_length_reaches_another_reader_and_leaves_it_as_it_was(model, make_model, saved, backbone, emdr2):
    other = make_model(reader="chat", max_answer_length=3)
    short, longer = other.answer(ASKED[0]), other.answer(ASKED[0], max_new_tokens=9)
    assert short != longer == other.answer(ASKED[0], max_answer_length=9)
    assert model.answer(ASKED[0], reader=other, max_answer_length=9) == longer
    assert model.answer(ASKED[0], reader=other) == short
    printed = emdr2("ask", saved, ASKED[0], "--reader", backbone("chat"), "--max-answer-length", 9, "--json").out
    assert json.loads(printed)["answer"] == longer.text
    with Scripted(lambda _: chat("No.")) as server:
        reader = EndpointReader(server.url, "m")
        evaluate_model(model, QUESTIONS[:1], reader=reader, max_answer_length=5)
        with pytest.raises(InputError, match="Kept 0"):
            generate_questions(model, reader, 1, max_answer_length=5)
        model.answer(ASKED[0], reader=reader)
        assert [fields["max_tokens"] for fields in sent_fields(server)] == [5, 48, 256]


def test_a_model_that_refuses_max_tokens_and_greedy_decoding_is_asked_without_them():
    def reply(_):
        body = server.requests[-1][1]
        if "max_tokens" in body:
            said = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
        elif "temperature" in body:
            said = "Unsupported value: 'temperature' does not support this with this model."
        else:
            return chat("so")
        return 400, {"error": {"message": said}}

    with Scripted(reply) as server:
        reader = EndpointReader(server.url, "m", max_requests=1)
        assert reader.answer([example("So.")])[0].text == "so"
        server.requests.clear()
        reader.write(["Ask."], 48)
        assert sent_fields(server) == [{"max_completion_tokens": 256}]
        with pytest.raises(InputError, match="'temperature' does not support"):
            reader.answer([example("So.")], temperature=0.5)


def test_a_servers_error_does_not_choose_how_a_teacher_scores():
    statuses = iter([500, 404])
    with Scripted(lambda _: chat("so"), lambda _: (next(statuses), {})) as server:
        reader = EndpointReader(server.url, "m", max_retries=0)
        with pytest.raises(ConnectionError, match="500"):
            reader.log_likelihoods([example("So.")])
        assert reader.identity()["scores"] == "F1"


def test_requests_that_overflow_a_context_together_are_sent_apart_and_one_that_does_so_alone_fails():
    together = threading.Barrier(4)

    def reply(_):
        if len(server.requests) > 4:
            return chat("so")
        together.wait(60)
        return FULL

    with Scripted(reply) as server:
        reader = EndpointReader(server.url, "m", max_requests=4, max_retries=0)
        assert [reading.text for reading in reader.answer([example("So.")] * 4)] == ["so"] * 4
        server.reply = lambda _: FULL
        with pytest.raises(ConnectionError, match="larger context"):
            reader.answer([example("So.")])


def keeping_the_end(window, kept, width):
    """As Ollama does, with tokens of `width` characters. It answers with the word that follows "[1]", if it sees it."""

    def reply(prompt):
        seen = prompt if len(prompt) <= window * width else prompt[-kept * width :]
        word = seen.split()[1] if seen.startswith("[1]") else "lost"
        return chat(word, prompt_tokens=math.ceil(len(seen) / width))

    return reply


@pytest.mark.parametrize("width", [1, 4, 8])
@pytest.mark.parametrize("kept", [1024, 514])
def test_a_server_that_cuts_a_prompts_start_gets_the_best_passages_that_fit(model, kept, width):
    passages = [f"word{n} " + "x" * (290 * width) for n in range(8)]
    with Scripted(keeping_the_end(1024, kept, width)) as server:
        reader = EndpointReader(server.url, "m")
        assert len(model.answer("What?", passages=passages[:3], reader=reader).passages) == 3
        with pytest.warns(UserWarning, match="cuts long prompts"):
            answers = model.answer(["What?"] * 3, passages=[passages, passages[:4], passages[:2]], reader=reader)
            (reading,) = reader.answer([long := example("first " + "x" * 3000 * width, "second")])
        with pytest.raises(InputError, match="which a question fills"):
            reader.answer([Example("What? " * 2000, long.passages)])
    assert [answer.text for answer in answers] == ["word0"] * 3
    assert [[p.text for p in answer.passages] for answer in answers] == [passages[:3], passages[:3], passages[:2]]
    assert (reading.text, reading.read, list(reading.cut)) == ("first", 1, long.passages[:1])


@pytest.mark.parametrize("width", [0.4, 1, 4, 15])
@pytest.mark.parametrize("counts_cached", [True, False])
def test_neither_a_cache_nor_a_tokenizer_looks_like_a_cut(width, counts_cached):
    cached = [""]

    def reply(prompt):
        known = 0 if counts_cached else len(os.path.commonprefix([cached[-1], prompt]))  # noqa: RUF071
        cached.append(prompt)
        return chat("so", prompt_tokens=math.ceil((len(prompt) - known) / width))

    examples = [example("猫" * 4000, "y" * 2000 * n) for n in (3, 3, 1, 4, 2)]
    with Scripted(reply) as server, warnings.catch_warnings(action="error"):
        reader = EndpointReader(server.url, "m")
        assert [reader.answer([one])[0].read for one in examples] == [None] * 5
    assert len(server.requests) < 2 * len(examples)
