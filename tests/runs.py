"""Reading and comparing the output folders of training runs."""

import json

import torch
from safetensors.torch import load_file


def logged(folder, key):
    """A logged value, by step."""
    lines = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    return {line["step"]: line[key] for line in lines if key in line}


def results(folder):
    return json.loads((folder / "results.json").read_text())


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_run(first, second, exact=False):
    """Unless `exact`, sums may have been taken in another order."""
    close = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-3, "atol": 1e-4}
    assert logged(first, "train/loss")
    for key in (
        "loss",
        "reader_loss",
        "retriever_loss",
        "grad_norm",
        "reader_learning_rate",
        "retriever_learning_rate",
    ):
        torch.testing.assert_close(logged(first, f"train/{key}"), logged(second, f"train/{key}"), **close)
    # Softmax ignores a bias on keys or on all passages, so its gradient is rounding error, which Adam scales up.
    noise = () if exact else ("key.bias", "layer.1.output.LayerNorm.bias", "classifier.bias", "qa_outputs.bias")
    kept = (
        {name: value for name, value in weights(run).items() if not name.endswith(noise)} for run in (first, second)
    )
    torch.testing.assert_close(*kept, **close)


def assert_fresh_index(model):
    passages = model.index.dataset
    vectors = model.retriever.embed_passages(passages.data.table.select(["title", "text"]).to_pylist())
    torch.testing.assert_close(torch.tensor(passages["embeddings"][:]), vectors, rtol=1e-4, atol=1e-5)


def at_step(step, action):
    """Code that does `action` in the middle of a training step, and runs the command in sys.argv."""
    return f"""
import os, signal, sys, time
from emdr2_hf.cli.main import main
from emdr2_hf.training.loop import Loop
original = Loop._step
def interrupted(self, step):
    losses = original(self, step) if step != {step} else None
    if step == {step}:
        {action}
    return losses or original(self, step)
Loop._step = interrupted
sys.exit(main(sys.argv[1:]))
"""
