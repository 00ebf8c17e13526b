import json

import numpy as np
import pytest
import torch
from torch.nn import functional

import tiny
from emdr2_hf import EMDR2ForOpenQA, EMDR2Retriever, EMDR2TrainingArguments, load_passages, span_taggers
from emdr2_hf.training.pretraining import InverseCloze, choose_spans
from emdr2_hf.training.run import Run
from processes import ROOT
from runs import logged, results

DATED = [
    {"id": f"{animal}{n}", "title": animal, "text": f"The {animal} eats {number}{n}7 worms in the wood. It is so."}
    for number, animal in enumerate(tiny.ANIMALS[:3], 1)
    for n in range(3)
]


@pytest.fixture
def pretrain(emdr2, backbone, tmp_path):
    passages = tiny.write_rows(tmp_path / "dated.jsonl", DATED)

    def run(task, flags="", name="run", status=0):
        given = f"--retriever {backbone('minilm')} --passages {passages} --output-dir {tmp_path / name} --max-steps 1"
        given += f" --reader {backbone('flan')} --tag-cache {tmp_path}/tags --tagger patterns --top-k 8" * (
            task == "mss"
        )
        return emdr2("pretrain", task, *given.split(), *flags.split(), status=status)

    return run


def test_the_papers_recipes_run_one_after_another(emdr2, backbone, files, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    passages, asked = tiny.write_rows(tmp_path / "dated.jsonl", DATED), files["questions"]

    def stage(command, name, flags):
        recipe = ROOT / f"examples/recipes/{name}.yaml"
        small = f"--passages {passages} --output-dir runs/{name} --max-steps 3 --batch-size 2 {flags}"
        emdr2(*command.split(), "--config", recipe, *small.split())

    stage("pretrain ict", "ict", f"--retriever {backbone('bert')}")
    stage("pretrain mss", "mss", f"--reader {backbone('t5')} --tagger patterns --tag-cache tags --refresh-steps 1")
    for name in ("nq", "triviaqa", "webq"):
        stage("train", name, f"--train-questions {asked} --eval-questions {asked} --refresh-steps 1")
        config = EMDR2ForOpenQA.from_pretrained(f"runs/{name}").config
        found = config.top_k, config.objective, config.prior_weight, config.neighbor_padding, config.shared_towers
        assert found == (50, "emdr2_token", 0, True, False)
        assert results(tmp_path / "runs" / name)["arguments"]["learning_rate"] == 2e-5


def test_the_sleepqa_recipe_trains_the_re_ranker_and_the_span_reader(emdr2, tiny_preset, files, tmp_path):
    emdr2("index", "--passages", files["passages"], "--output-dir", tmp_path / "start")
    data = ["--model", tmp_path / "start", "--train-questions", files["questions"], "--output-dir", tmp_path / "run"]
    emdr2("train", "--config", ROOT / "examples/recipes/sleepqa.yaml", *data, "--max-steps", 2, "--holdout", 0)
    start, run = (EMDR2ForOpenQA.from_pretrained(tmp_path / name) for name in ("start", "run"))
    parts = ("reader", "span_reader", "retriever.reranker", "retriever.question_encoder")
    weights = {part: [model.get_submodule(part).parameters() for model in (start, run)] for part in parts}
    changed = [part for part in parts if not all(map(torch.equal, *weights[part]))]
    assert changed == ["span_reader", "retriever.reranker"]


def test_ict_learns_to_find_a_sentences_passage(pretrain, tmp_path):
    texts = [
        f"A {a} lives in a {p}. The {a} eats {f}."
        for a, p, f in zip(tiny.ANIMALS, tiny.PLACES, tiny.FOODS, strict=True)
    ]
    passages = tiny.write_rows(tmp_path / "animals.jsonl", [{"text": text} for text in texts])
    pretrain("ict", f"--passages {passages} --max-steps 60 --learning-rate 3e-3 --no-dropout")
    losses = list(logged(tmp_path / "run", "train/loss").values())
    assert np.mean(losses[-10:]) < 0.5 * np.mean(losses[:5])


def test_ict_removes_the_sentence_nine_times_in_ten(model):
    run = Run(args=EMDR2TrainingArguments(task="ict"), model=model.retriever, ranks=None, questions={}, unanswerable={})
    task = InverseCloze(run, load_passages(DATED))
    random = np.random.default_rng(0)
    examples = [task.example(DATED[0], random) for _ in range(1000)]
    assert {question for question, _ in examples} == {"The fox eats 107 worms in the wood.", "It is so."}
    assert 70 < sum(question in passage.text for question, (passage,) in examples) < 130


def test_dprs_loss_is_cross_entropy_over_positives_and_hard_negatives(pretrain, model, tmp_path):
    rows = [
        {"question": tiny.ASKED[n], "positive_ctxs": [tiny.PASSAGES[n]], "hard_negative_ctxs": [tiny.PASSAGES[n + 6]]}
        for n in range(4)
    ]
    (tmp_path / "dpr.json").write_text(json.dumps([*rows, {"question": "Why?", "positive_ctxs": []}]))
    assert "skipped 1 question that has" in pretrain("dpr", f"--train-questions {tmp_path}/dpr.json --no-dropout").err
    passages = model.retriever.embed_passages(tiny.PASSAGES[:4] + tiny.PASSAGES[6:10])
    expected = functional.cross_entropy(
        model.retriever.embed_questions(tiny.ASKED[:4]) @ passages.T / 0.05, torch.arange(4)
    )
    assert logged(tmp_path / "run", "train/loss")[1] == pytest.approx(expected.item(), rel=1e-4)
    assert EMDR2Retriever.from_pretrained(tmp_path / "run").config.pooling == "mean"


def test_the_masked_passage_reaches_the_reader_neither_as_hit_nor_as_neighbour(pretrain, monkeypatch):
    seen, forward = [], EMDR2ForOpenQA.forward

    def watching(model, input_ids, labels, **inputs):
        decode = model.reader.tokenizer.decode
        seen.extend(
            (decode(row.clamp(min=0)), " ".join(map(decode, ids))) for row, ids in zip(labels, input_ids, strict=True)
        )
        return forward(model, input_ids, labels=labels, **inputs)

    monkeypatch.setattr(EMDR2ForOpenQA, "forward", watching)
    pretrain("mss", "--neighbor-padding --batch-size 9")
    numbers = {row["text"].split()[3] for row in DATED}
    assert len(seen) == 9
    for answer, read in seen:
        assert answer.startswith("<extra_id_0>")
        (hidden,) = (number for number in numbers if number in answer)
        assert {number for number in numbers if number in read} == numbers - {hidden}
        assert sum(map(read.count, numbers)) > 8  # some came again as neighbours


def test_tags_are_cached_and_a_pre_tagged_file_gives_the_same_run(pretrain, tmp_path, monkeypatch):
    flags = "--batch-size 9 --no-dropout"
    pretrain("mss", flags, "first")
    monkeypatch.setitem(span_taggers._entries, "patterns", None)
    pretrain("mss", flags, "cached")
    sentences = [(row["id"], row["text"].partition(" It")[0]) for row in DATED]
    rows = [
        {"doc_id": key, "sent_text": text, "linguistic_ent": [[text[13:16], "CARDINAL", 13, 16]]}
        for key, text in sentences
    ]
    pretrain("mss", f"{flags} --tagged {tiny.write_rows(tmp_path / 'tagged.jsonl', rows)}", "file")
    first, cached, file = (logged(tmp_path / name, "train/loss")[1] for name in ("first", "cached", "file"))
    assert first == cached == pytest.approx(file, rel=1e-4)


def test_the_default_tagger_joins_a_models_entities_with_dates_and_numbers(tmp_path):
    texts = ["The fox lives since 3 May 1999", "owl"]
    found = span_taggers.get("ner")(tiny.token_classifier(tmp_path), torch.device("cpu"))(texts)
    assert {"fox", "3 May 1999"} <= {texts[0][start:end] for start, end in found[0]}
    assert found[1] == [(0, 3)]


def test_the_share_of_masked_words_is_reached_and_not_exceeded():
    spans = [[2 * n, 2 * n + 1] for n in range(20)]
    assert [len(choose_spans("a " * 20, spans, share, np.random.default_rng(0))) for share in (0, 0.15, 1)] == [
        1,
        3,
        20,
    ]
