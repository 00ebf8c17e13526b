import functools
import gc
import os
import uuid
from pathlib import Path

# Commands choose bf16 on a CPU that has it, and most tests compare in fp32. torch reads this once, so it comes first.
os.environ["ATEN_CPU_CAPABILITY"] = "avx2"

import loopback_hub  # noqa: F401, before the Hub's client, which it keeps on this machine

# isort: split
import pytest
import torch
from hypothesis import settings

import simulated_device
import tiny
from emdr2_hf import EMDR2ForOpenQA
from emdr2_hf.cli.main import main
from emdr2_hf.core import settings as presets

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the models are too small to gain from more


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="let the tests see CUDA devices; meant for tests/gpu")
    parser.addoption(
        "--gpu-rehearsal", action="store_true", help="run tests/gpu, and nothing else, on a simulated device"
    )


def pytest_configure(config):
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if config.getoption("--gpu-rehearsal"):
        simulated_device.install()


def pytest_collection_finish():
    gc.freeze()  # or each collection of garbage would walk through all of torch and transformers


@pytest.fixture(scope="session")
def gpu(pytestconfig):
    """The name of the device that tests/gpu compares with the CPU."""
    if pytestconfig.getoption("--gpu"):
        assert torch.cuda.is_available(), "--gpu needs a CUDA device"
        return "cuda"
    if not pytestconfig.getoption("--gpu-rehearsal"):
        pytest.skip("needs --gpu or --gpu-rehearsal")
    return simulated_device.NAME


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    """Teachers' scores and generated questions stay out of the user's cache, and out of other tests."""
    folder = tmp_path_factory.getbasetemp() / "assets" / uuid.uuid4().hex
    monkeypatch.setattr("emdr2_hf.storage.digests.cached_assets_path", lambda *names: folder.joinpath(*names))


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The folder of a tiny model, by its name in `tiny.BUILDERS`."""

    @functools.cache
    def folder(name):
        path = tmp_path_factory.mktemp(name)
        tiny.save_backbone(name, path)
        return str(path)

    return folder


@pytest.fixture(scope="session")
def make_model(backbone):
    def make(retriever="minilm", reader="flan", passages=tiny.PASSAGES, **settings):
        settings = {"top_k": 3, "max_answer_length": 12} | settings
        settings |= {part: backbone(settings[part]) for part in ("reranker", "span_reader") if part in settings}
        model = EMDR2ForOpenQA.from_backbones(backbone(retriever), backbone(reader), **settings)
        if passages is not None:
            model.index_passages(passages)
        return model

    return make


@pytest.fixture
def tiny_preset(backbone, monkeypatch):
    names = {"retriever": backbone("minilm"), "reranker": backbone("cross"), "reader": backbone("flan")}
    names["span_reader"] = backbone("span")
    monkeypatch.setitem(presets.PRESETS["small"], "model", presets.PRESETS["small"]["model"] | names)


@pytest.fixture
def model(make_model):
    return make_model()


@pytest.fixture
def saved(model, tmp_path):
    model.save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = {"passages": tiny.PASSAGES, "questions": tiny.QUESTIONS}
    return {name: str(tiny.write_rows(folder / f"{name}.jsonl", rows[name])) for name in rows}


@pytest.fixture
def emdr2(capsys):
    """Run a command in this process, check its exit status, and return what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    return run


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets that docs/development.md describes."""
    if "EMDR2_TEST_DATA" not in os.environ:
        pytest.skip("EMDR2_TEST_DATA is not set")
    return Path(os.environ["EMDR2_TEST_DATA"])


@pytest.fixture(scope="session")
def train_command(backbone, files):
    """The arguments of a short run on tiny models. Later flags override earlier ones."""

    def command(folder, flags="", passages=True):
        models = ["--retriever", backbone("minilm"), "--reader", backbone("flan")] * ("--model" not in flags)
        data = ["--train-questions", files["questions"], *["--passages", files["passages"]] * passages]
        short = "--top-k 3 --max-answer-length 8 --batch-size 5 --max-steps 4 --refresh-steps 2 --learning-rate 1e-3"
        return ["train", *models, *data, "--output-dir", str(folder), *short.split(), *flags.split()]

    return command


@pytest.fixture
def train(emdr2, train_command, tmp_path):
    """Train in this process, into `tmp_path / name`."""
    return lambda flags="", name="run", status=0, **options: emdr2(
        *train_command(tmp_path / name, flags, **options), status=status
    )
