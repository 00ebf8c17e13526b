"""What `emdr2 doctor` does: describe the machine, and try each device on tiny models against the CPU in fp32.

The benchmarks also use the random backbones and data that the trials make.
"""

import copy
import functools
import json
import logging
import math
import os
import platform
import string
import tempfile
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from emdr2_hf.core.devices import pick_device, pick_precision
from emdr2_hf.data.passages import load_passages
from emdr2_hf.data.questions import load_questions
from emdr2_hf.index import faiss_search
from emdr2_hf.index.build import available_ram, size_text
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.storage.files import write_json

_PACKAGES = (
    "emdr2_hf",
    "torch",
    "transformers",
    "tokenizers",
    "accelerate",
    "huggingface_hub",
    "datasets",
    "evaluate",
    "safetensors",
    "numpy",
    "pyarrow",
    "faiss-cpu",
    "faiss-gpu",
    "peft",
    "fastapi",
)
_TOLERANCE = {"fp32": 1e-3, "bf16": 0.15}  # the largest relative error that rounding explains
_TOP_K = 4
_logger = logging.getLogger(__name__)

_Trial = Callable[[EMDR2ForOpenQA], tuple[Tensor, Tensor]]


def check_machine() -> bool:
    """Log the versions and the devices, and try each device on tiny models. The lines go to `logging`, as INFO.

    Returns:
        Whether every device computes what the CPU does.

    Example:
        >>> assert check_machine()
    """
    _logger.info("%s\n", "\n".join(_describe_machine()))
    all_passed = True
    with tempfile.TemporaryDirectory() as folder:
        trials = _Trials(Path(folder))
        for device, precision in product(_devices(), _TOLERANCE):
            place = f"{device} {precision}"
            for name, trial in trials.by_name().items():
                model = copy.deepcopy(trials.model)
                model.config.precision = precision
                error, detail = _attempt(trial, model, device)
                passed = error <= _TOLERANCE[precision]
                verdict = "ok" if passed else "FAILED"
                _logger.info("%-7s%-12s%-15s%s", verdict, place, name, detail)
                all_passed &= passed
    return all_passed


def _devices() -> list[torch.device]:
    devices = [torch.device("cpu")]
    kind = pick_device().type
    if kind != "cpu":
        devices += [torch.device(kind, number) for number in range(torch.accelerator.device_count())]
    return devices


def _describe_machine() -> Iterator[str]:
    """Lines that are fit for a bug report: they hold no path, host name or token."""
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    installed = {}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            installed[name] = version(name)
    versions = " ".join(f"{name}=={number}" for name, number in installed.items())
    yield from textwrap.wrap(versions, 100, break_on_hyphens=False)
    if {"faiss-cpu", "faiss-gpu"} <= set(installed):
        yield "faiss-cpu and faiss-gpu overwrite each other's files. Uninstall both, and install one."
    for device in _devices():
        yield f"{device}: {_hardware(device)}; auto is {pick_precision(device)}"
    yield f"faiss: GPUs in use: {faiss_search.gpu_count()}" if faiss_search.available() else "faiss: not installed"


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name}, {size_text(card.total_memory)}, CUDA {torch.version.cuda}"
    if device.type != "cpu":
        return "present"
    threads = f"{torch.get_num_threads()} threads on {os.cpu_count()} cores"
    return f"{torch.backends.cpu.get_cpu_capability()}, {threads}, {size_text(available_ram())} free"


class _Trials:
    """Each trial takes a fresh copy of the model, and returns a result and what that should be.

    On the CPU in fp32 the two still come by different ways: a plain sort, or transformers' own forward pass.
    """

    def __init__(self, folder: Path) -> None:
        passages, questions = write_data(folder, TINY, 64, (14, 40))
        rows = load_questions(questions)[:4]
        self._folder = folder
        self._passages = load_passages(passages).to_list()
        self._questions = rows["question"]
        self._answers = [gold[0] for gold in rows["answers"]]
        self.model = EMDR2ForOpenQA.from_backbones(
            *write_backbones(folder, TINY), top_k=_TOP_K, lexical="bm25", max_answer_length=8
        )
        self.model.index_passages(self._passages)
        self._read = self.model.retrieve(self._questions)
        self._stock = copy.deepcopy(self.model)
        self._stock.config.fast_path = False

    def by_name(self) -> dict[str, _Trial]:
        searches: dict[str, _Trial] = {"search": self._search}
        if faiss_search.available():
            searches["faiss search"] = functools.partial(self._search, factory="IVF1,Flat")
        return searches | {
            "answer": self._answer,
            "step": self._step,
            "dropout": self._dropout,
            "refresh": self._refresh,
            "save and load": self._save_and_load,
        }

    def _search(self, model: EMDR2ForOpenQA, factory: str | None = None) -> tuple[Tensor, Tensor]:
        index = model.index_passages(self._passages, factory=factory)
        hits = index.search(model.retriever.embed_questions(self._questions), _TOP_K)
        retriever = self.model.retriever
        scores = retriever.embed_questions(self._questions) @ retriever.embed_passages(self._passages).T
        usual = scores.mean(1, keepdim=True)  # any passage scores about this, so it would hide a wrong hit
        return torch.tensor([[hit.score for hit in row] for row in hits]) - usual, scores.topk(_TOP_K).values - usual

    def _answer(self, model: EMDR2ForOpenQA) -> tuple[Tensor, Tensor]:
        return self._answer_scores(model), self._answer_scores(self._stock)

    def _step(self, model: EMDR2ForOpenQA) -> tuple[Tensor, Tensor]:
        return self._gradient(model), self._gradient(self._stock)

    def _dropout(self, model: EMDR2ForOpenQA) -> tuple[Tensor, Tensor]:
        """Devices draw different masks, so `low_memory` is compared with the same device without it."""
        usual = self._gradient(model.train())
        model.config.low_memory = True
        return self._gradient(model), usual

    def _refresh(self, model: EMDR2ForOpenQA) -> tuple[Tensor, Tensor]:
        self._gradient(model)
        torch.optim.AdamW(model.parameters(), lr=0.05).step()
        stored = model.refresh_index().store.vectors_of(range(len(self._passages)))
        return torch.from_numpy(stored), _on_cpu(model).retriever.embed_passages(self._passages)

    def _save_and_load(self, model: EMDR2ForOpenQA) -> tuple[Tensor, Tensor]:
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            model.refresh_index()
            model.save_pretrained(folder)
            loaded = _on_cpu(EMDR2ForOpenQA.from_pretrained(folder))
            found = self._passage_scores(loaded)
        expected = self._passage_scores(self.model)
        return torch.cat([found, self._answer_scores(loaded)]), torch.cat([expected, self._answer_scores(self._stock)])

    def _passage_scores(self, model: EMDR2ForOpenQA) -> Tensor:
        return torch.tensor([passage.score for passage in model.retrieve(self._questions[0])])

    def _answer_scores(self, model: EMDR2ForOpenQA) -> Tensor:
        return torch.tensor([answer.score for answer in model.answer(self._questions, passages=self._read)])

    def _gradient(self, model: EMDR2ForOpenQA) -> Tensor:
        model.zero_grad()
        torch.manual_seed(0)
        model(**model.prepare(self._questions, self._answers, passages=self._read)).loss.backward()
        missing = [name for name, weight in model.named_parameters() if weight.grad is None]
        if missing:
            raise RuntimeError(f"{missing[0]} got no gradient")
        return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()])


def _on_cpu(model: EMDR2ForOpenQA) -> EMDR2ForOpenQA:
    model.config.precision = "fp32"
    return model.cpu()


def _attempt(trial: _Trial, model: EMDR2ForOpenQA, device: torch.device) -> tuple[float, str]:
    """A trial's relative error, and that in words with any warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            found, expected = trial(model.to(device))
            error = float((found - expected).norm() / expected.norm())
            detail = f"differs by {error:.0e}"
        except Exception as failure:  # one broken path must not hide the others
            error = math.inf
            detail = f"{type(failure).__name__}: {failure}"
    notes = dict.fromkeys(str(warning.message) for warning in caught if warning.category is UserWarning)
    return error, ". ".join([detail, *notes])


# Backbones with random weights, and text in their vocabulary, made without a network.


_TEMPLATE_WORDS = ["question:", "title:", "context:"]


@dataclass(frozen=True)
class Shape:
    """Keywords of a BertConfig and of the reader's config. Each word of the vocabulary is one token for both."""

    encoder: dict[str, Any]
    reader: dict[str, Any]
    words: int
    reader_type: str = "t5"


TINY = Shape(
    {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 48,
        "initializer_range": 0.2,
    },
    {"d_model": 32, "d_kv": 16, "num_heads": 2, "d_ff": 48, "num_layers": 2, "feed_forward_proj": "gated-gelu"},
    words=200,
)


def write_backbones(folder: Path, shape: Shape) -> tuple[Path, Path]:
    """A sentence-transformers encoder and a seq2seq reader, and their folders."""
    words = _vocabulary(shape)
    retriever = folder / "retriever"
    reader = folder / "reader"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *words]
    transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}).save_pretrained(retriever)
    unigrams = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in _TEMPLATE_WORDS + words)]
    transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in unigrams], extra_ids=0).save_pretrained(reader)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        encoder = transformers.BertConfig(vocab_size=len(pieces), **shape.encoder)
        transformers.BertModel(encoder, add_pooling_layer=False).save_pretrained(retriever)
        tokens = {"vocab_size": len(unigrams), "decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 1}
        seq2seq = transformers.AutoConfig.for_model(shape.reader_type, **tokens, **shape.reader)
        transformers.AutoModelForSeq2SeqLM.from_config(seq2seq).save_pretrained(reader)
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules.items()]
    write_json(retriever / "modules.json", listed)
    (retriever / "1_Pooling").mkdir()
    write_json(retriever / "1_Pooling/config.json", {"pooling_mode_mean_tokens": True})
    write_json(retriever / "sentence_bert_config.json", {"max_seq_length": 256})
    return retriever, reader


def write_data(folder: Path, shape: Shape, count: int, lengths: tuple[int, int]) -> tuple[Path, Path]:
    """`count` passages with lengths in that range, and a question on each, as two JSON Lines files."""
    words = np.array(_vocabulary(shape))
    random = np.random.default_rng(0)
    texts = [random.choice(words, random.integers(*lengths, endpoint=True)).tolist() for _ in range(count)]
    rows: dict[str, list[dict[str, Any]]] = {
        "passages": [{"title": " ".join(text[-3:]), "text": " ".join(text)} for text in texts],
        "questions": [
            {"question": " ".join(text[:10]), "answers": [" ".join(text[10 : 12 + n % 6])]}
            for n, text in enumerate(texts)
        ],
    }
    for name, content in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content), encoding="utf-8")
    return folder / "passages.jsonl", folder / "questions.jsonl"


def _vocabulary(shape: Shape) -> list[str]:
    return ["".join(letters) for letters in islice(product(string.ascii_lowercase, repeat=4), shape.words)]
