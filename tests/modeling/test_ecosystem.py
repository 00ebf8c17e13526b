"""What other people's code expects of any transformers model."""

import copy
import pickle

import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader

from emdr2_hf import (
    EMDR2Config,
    EMDR2FiDReaderConfig,
    EMDR2ForOpenQA,
    EMDR2RetrieverConfig,
    IndexMismatchError,
    InputError,
)
from processes import Child
from tiny import ASKED, GOLD, PASSAGES, QUESTIONS


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize(
    ("settings", "factory"), [({"lexical": "bm25", "reader_lora_rank": 2}, None), ({"retriever": "bert"}, "hnsw")]
)
def test_a_used_model_pickles_and_copies(make_model, tmp_path, duplicate, settings, factory):
    built = make_model(passages=None, **settings)
    built.index_passages(PASSAGES, factory=factory)
    built.save_pretrained(tmp_path)
    model = EMDR2ForOpenQA.from_pretrained(tmp_path)
    expected, _ = model.answer(ASKED[:2]), model.index.dataset
    twin = duplicate(model)
    assert twin.answer(ASKED[:2]) == expected
    twin.config.max_answer_length = 2
    twin.remove_passages("fox-home")
    assert twin.reader.config.max_answer_length == 2
    assert model.answer(ASKED[:2]) == expected


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_prepare_collates_in_workers(make_model, start):
    model = make_model(lexical="bm25")
    expected = [model.prepare(ASKED[n : n + 6], GOLD[n : n + 6]) for n in (0, 6)]  # faiss's threads have started
    loader = DataLoader(
        QUESTIONS, 6, collate_fn=model.prepare, num_workers=1, multiprocessing_context=start, timeout=120
    )
    torch.testing.assert_close(list(loader), expected)


def test_transformers_trainer_takes_the_steps_of_a_plain_loop(saved, tmp_path):
    """In a process of its own, since Accelerate keeps its settings."""
    code = """
import sys, datasets, torch, transformers, tiny
from emdr2_hf import EMDR2ForOpenQA
def load():
    model = EMDR2ForOpenQA.from_pretrained(sys.argv[1])
    model.train = lambda mode=True: model  # no dropout
    return model
plain = load()
for start in (0, 6):
    (plain(**plain.prepare(tiny.ASKED[start : start + 6], tiny.GOLD[start : start + 6])).loss / 2).backward()
torch.optim.SGD(plain.parameters(), lr=0.1).step()
for checkpointing in (False, True):
    model, rows = load(), datasets.Dataset.from_list(tiny.QUESTIONS)
    args = transformers.TrainingArguments(
        sys.argv[2], per_device_train_batch_size=6, gradient_accumulation_steps=2, max_steps=1, optim="sgd",
        learning_rate=0.1, max_grad_norm=0, train_sampling_strategy="sequential", remove_unused_columns=False,
        gradient_checkpointing=checkpointing, use_cpu=True, report_to=[],
    )
    trainer = transformers.Trainer(model, args, data_collator=model.prepare, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    assert model.retriever.config.low_memory == model.reader.config.low_memory == checkpointing
    assert trainer.evaluate()["eval_loss"] > 0
    saved = EMDR2ForOpenQA.from_pretrained(sys.argv[2] + "/checkpoint-1")
    torch.testing.assert_close(saved.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
"""
    Child(code, saved, tmp_path / "run").wait()


def test_rows_give_their_target_or_first_answer(model):
    rows = Dataset.from_list([{"query": ASKED[0], "answers": ["corn", "mice"], "target": t} for t in ("grass", None)])
    torch.testing.assert_close(model.prepare(rows.to_list()), model.prepare([ASKED[0]] * 2, ["grass", "corn"]))


@pytest.mark.filterwarnings("ignore:T5 overflows")
@pytest.mark.filterwarnings("error:The passage encoder has changed")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reader", ["t5", "flan"])
def test_a_cast_is_no_index_mismatch(make_model, tmp_path, dtype, reader):
    model = make_model(reader=reader, lexical="bm25")
    model.save_pretrained(tmp_path / "full")
    for number, cast in enumerate(
        (
            EMDR2ForOpenQA.from_pretrained(tmp_path / "full", dtype=dtype),
            EMDR2ForOpenQA.from_pretrained(tmp_path / "full").to(dtype),
            EMDR2ForOpenQA.from_pretrained(tmp_path / "full").to(dtype).float().to(dtype),
            make_model(reader=reader, lexical="bm25", passages=None, dtype=dtype),
        )
    ):
        assert {weight.dtype for weight in cast.retriever.passage_tower.parameters()} == {dtype}
        cast.attach_index(model.index)
        cast.save_pretrained(tmp_path / str(number))
        for again in ("auto", "float32"):
            assert EMDR2ForOpenQA.from_pretrained(tmp_path / str(number), dtype=again).answer(ASKED[0]).passages


def test_a_cast_does_not_hide_a_change(make_model):
    for before in (True, False):
        model = make_model()
        weight = model.retriever.passage_tower.embeddings.word_embeddings.weight
        weight.data.mul_(2 if before else 1)
        model.to(torch.bfloat16)
        weight.data.mul_(1 if before else 2)
        with pytest.raises(IndexMismatchError, match="weights"):
            model.attach_index(model.index)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (EMDR2Config, "top_k", -1),
        (EMDR2Config, "passage_mass", 2),
        (EMDR2Config, "min_score", 0.5),
        (EMDR2Config, "prior_weight", "1"),
        (EMDR2Config, "precision", "fp8"),
        (EMDR2RetrieverConfig, "lexical", "tfidf"),
        (EMDR2RetrieverConfig, "normalize", "yes"),
        (EMDR2RetrieverConfig, "passage_format", "{title}"),
        (EMDR2FiDReaderConfig, "reader_template", "{text}"),
        (EMDR2FiDReaderConfig, "max_answer_length", 1.5),
    ],
)
def test_a_config_refuses_a_bad_value_however_it_comes(kind, name, value):
    config = kind()
    for attempt in (
        lambda: kind(**{name: value}),
        lambda: kind.from_dict(config.to_dict(), **{name: value}),
        lambda: setattr(config, name, value),
    ):
        with pytest.raises(InputError, match=name):
            attempt()
    assert config == kind()


def test_a_misspelt_setting_of_a_config_is_warned_of():
    with pytest.warns(UserWarning, match="Did you mean 'top_k'"):
        EMDR2Config(topk=3)
