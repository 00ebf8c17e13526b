"""A teacher's and a served reader's flags reach them."""

from endpoints import Scripted, chat
from servers import serving


def test_a_teacher_gets_the_runs_length_and_fields_and_no_file_holds_them(train, tmp_path):
    with Scripted(lambda _: chat("corn")) as server:
        train(
            f'--teacher m --teacher-endpoint {server.url} --max-steps 1 --request {{"user":"Zq7Zq7"}} --max-requests 1'
        )
    assert {(body["max_tokens"], body["user"]) for _, body in server.requests if "messages" in body} == {(8, "Zq7Zq7")}
    assert not any(b"Zq7Zq7" in path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())


def test_a_served_reader_gets_the_length_and_the_fields(saved):
    with Scripted(lambda _: chat("corn")) as server:
        flags = ["--reader", "m", "--endpoint", server.url, "--max-answer-length", 700, "--request", '{"seed": 1}']
        with serving(saved, *flags):  # it asks a question before it listens
            assert [(body["max_tokens"], body["seed"]) for _, body in server.requests] == [(700, 1)]
