"""A thinking model on llama.cpp's own server, whose four slots share a small context."""

import math
import shutil

import pytest

from emdr2_hf import EndpointReader, InputError, Passage
from emdr2_hf.processing.inputs import Example
from llama_cpp_server import ANSWER, llama_server, write_model

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp's llama-server")


def example(text, answer=ANSWER):
    return Example("What?", [Passage(id="", title="", text=text)], answer)


@pytest.fixture(scope="module", params=[True, False], ids=["reasoning apart", "reasoning in the content"])
def url(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_model(folder / "tiny.gguf", known_to_think=request.param)
    with llama_server(folder / "tiny.gguf", folder / "log", "--ctx-size", 1024) as address:
        yield address


def test_it_answers_and_teaches_without_its_reasoning(url):
    reader = EndpointReader(url, "tiny")
    assert reader.answer([example("So.")])[0].text == reader.write(["Ask."], 48)[0].text == ANSWER
    assert reader.log_likelihoods([example("So."), example("So.", "stones")]) == [[0], [math.log(0.01)]]


def test_a_reply_that_is_cut_off_in_its_reasoning_is_no_answer_and_no_score(url):
    with pytest.warns(UserWarning, match="ran out of tokens"):
        (reading,) = EndpointReader(url, "tiny", max_answer_length=3).answer([example("So.")])
        with pytest.raises(InputError, match="--max-answer-length"):
            EndpointReader(url, "tiny", max_answer_length=3).log_likelihoods([example("So.")])
    assert (reading.text, reading.truncated) == (None, True)


def test_prompts_that_fit_only_one_by_one_are_all_answered_whole(url):
    readings = EndpointReader(url, "tiny", max_retries=0).answer([example(letter * 800) for letter in "bcdefgij" * 2])
    assert [(reading.text, reading.read) for reading in readings] == [(ANSWER, None)] * 16


def test_a_prompt_that_never_fits_is_an_error(url):
    with pytest.raises(InputError, match="exceeds the available context"):
        EndpointReader(url, "tiny").answer([example("x" * 2000)])
