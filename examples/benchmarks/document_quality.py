"""How well a folder of documents is read and split, judged by the best passage for each question.

The questions are a CSV file with the columns `question`, `answer` and `document`, the relative path of the page that
answers. With --as-text, the pages are read as if they were .txt files, which shows what their structure adds.
"""

import argparse
import csv
import re
import shutil
import tempfile
from pathlib import Path

from emdr2_hf import EMDR2ForOpenQA, Passage
from measure import hardware, table

# The settings that each row changes, from the row before.
ROWS = {"the preset": {}, "without its re-ranker": {"rerank_top_k": 0}}


def holds_answer(passage: Passage, answer: str) -> bool:
    """Whether its text has at least 80% of the answer's words."""
    wanted, present = (re.findall(r"\w+", text.lower()) for text in (answer, passage.text))
    return sum(word in present for word in wanted) >= 0.8 * len(wanted)


def copy_as_text(documents: Path, folder: Path) -> Path:
    shutil.copytree(
        documents, folder, dirs_exist_ok=True, copy_function=lambda old, new: shutil.copy(old, f"{new}.txt")
    )
    return folder


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", type=Path)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", help="a saved model, in place of the small preset")
    parser.add_argument("--as-text", action="store_true", help="for Markdown and other formats that are text")
    flags = parser.parse_args(argv)
    with flags.questions.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    model = EMDR2ForOpenQA.from_pretrained(flags.model, index=False) if flags.model else EMDR2ForOpenQA.from_preset()
    with tempfile.TemporaryDirectory() as folder:
        index = model.index_passages(copy_as_text(flags.documents, Path(folder)) if flags.as_text else flags.documents)
    suffix, lines = ".txt" * flags.as_text, []
    for label, changes in ROWS.items():
        model.config.update(changes)
        found = list(zip(model.retrieve([row["question"] for row in rows], 1), rows, strict=True))
        pages = sum(best.metadata["doc_id"] == row["document"] + suffix for (best,), row in found)
        lines.append([label, pages, sum(holds_answer(best, row["answer"]) for (best,), row in found)])
    print(f"{hardware()}; {len(index):,} passages\n")
    print(table([f"Of {len(rows)} questions", "Right page first", "Top passage holds the answer"], lines))


if __name__ == "__main__":
    main()
