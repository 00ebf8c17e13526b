import re

from emdr2_hf.index.search import ExactSearch
from processes import COMMAND, Child


def test_every_path_works_with_no_network_and_an_empty_cache(tmp_path):
    offline = "import socket; socket.socket.connect = None\n"
    printed = Child(offline + COMMAND, "doctor", HF_HOME=tmp_path).wait()
    assert "transformers==" in printed
    for precision in ("fp32", "bf16"):
        for trial in ("search", "answer", "step", "refresh", "save and load"):
            assert re.search(f"ok +cpu {precision} +{trial} ", printed)


def test_a_wrong_result_and_an_error_are_reported_and_the_rest_goes_on(emdr2, monkeypatch):
    search = ExactSearch.__call__
    monkeypatch.setattr(ExactSearch, "__call__", lambda self, queries, k: search(self, queries.roll(1, 1), k))
    monkeypatch.setattr("torch.optim.AdamW.step", lambda _: 1 / 0)
    printed = emdr2("doctor", status=1).out
    for line in (
        "FAILED cpu bf16 +search +differs",
        "FAILED cpu fp32 +refresh +ZeroDivisionError",
        "ok +cpu bf16 +step",
    ):
        assert re.search(line, printed)
