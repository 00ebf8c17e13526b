"""SQuAD as a small open-domain task: each sentence is a passage, and no question says which one it is about."""

import json
import random
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from emdr2_hf import metrics
from emdr2_hf.data.splitting import sentence_spans
from emdr2_hf.storage.files import write_whole

PARAGRAPHS_PER_ARTICLE = 10
Rows = list[dict[str, Any]]


def write_task(folder: Path, train: Path, dev: Path, train_count: int, dev_count: int) -> dict[str, int]:
    """Write passages.jsonl, pairs.jsonl (adjacent sentences, for ICT), train.jsonl and dev.jsonl. Returns their sizes.

    Paragraphs are taken until they have twice the questions that are wanted, and a random half is kept.
    """
    files: dict[str, Rows] = {"passages": [], "pairs": []}
    for name, source, count in (("train", train, train_count), ("dev", dev, dev_count)):
        questions: Rows = []
        for title, sentences, asked in _paragraphs(source):
            if len(questions) >= 2 * count:
                break
            files["passages"] += [{"title": title, "text": text} for text in sentences]
            files["pairs"] += [{"title": title, "text": " ".join(pair)} for pair in pairwise(sentences)]
            questions += [row for row in asked if any(metrics.has_answer(text, row["answers"]) for text in sentences)]
        files[name] = random.Random(0).sample(questions, min(count, len(questions)))
    for name, rows in files.items():
        write_whole(folder / f"{name}.jsonl", (json.dumps(row) + "\n" for row in rows))
    return {name: len(rows) for name, rows in files.items()}


def _paragraphs(source: Path) -> Iterator[tuple[str, list[str], Rows]]:
    for article in json.loads(source.read_text(encoding="utf-8"))["data"]:
        for paragraph in islice(article["paragraphs"], PARAGRAPHS_PER_ARTICLE):
            text = paragraph["context"]
            asked = [
                {"question": qa["question"], "answers": [answer["text"] for answer in qa["answers"]]}
                for qa in paragraph["qas"]
            ]
            yield article["title"].replace("_", " "), [text[start:end] for start, end in sentence_spans(text)], asked
