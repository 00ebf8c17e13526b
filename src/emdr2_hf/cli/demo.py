"""Answer from a folder of fictional documents with citations, then train, save, reload and answer again."""

import argparse
import tempfile
from pathlib import Path

import emdr2_hf
from emdr2_hf.readers.wording import answer_text

DATA = Path(__file__).with_name("demo_data")
UNANSWERABLE = "How many people live on Lorrick?"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output-dir", type=Path, help="keep the model here (default: a temporary folder)")
    parser.add_argument("--retriever", help="an encoder, in place of the preset's")
    parser.add_argument("--reader", help="a seq2seq model, in place of the preset's")


def run(flags: argparse.Namespace) -> None:
    print("The demo's islands are fictional, and its documents and questions are model-written.")
    print("It shows the steps of a run; with so few test questions, its scores say little about other data.\n")
    named = {name: value for name in ("retriever", "reader") if (value := getattr(flags, name))}
    # Whoever names backbones may have no others.
    left_out = dict.fromkeys(("reranker", "span_reader")) if named else {}
    model = emdr2_hf.EMDR2ForOpenQA.from_preset("small", **named, **left_out)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            model.index_passages(write_documents(Path(scratch, "islands")))
            ask(model, "The untrained model answers from a folder of Markdown files:")
            folder = flags.output_dir or Path(scratch, "model")
            args = emdr2_hf.EMDR2TrainingArguments(str(folder), epochs=2, holdout=24, eval_steps=0, dropout=False)
            emdr2_hf.EMDR2Trainer(model, args, DATA / "train.jsonl", test_dataset=DATA / "test.jsonl").train()
            ask(emdr2_hf.EMDR2ForOpenQA.from_pretrained(folder), "\nThe saved model, which did not train on these:")
    finally:
        if flags.output_dir is None:
            print("The folder was temporary, and nothing is kept. To keep the model: emdr2 demo --output-dir FOLDER")


def write_documents(folder: Path) -> Path:
    """A page for each island, with a section for each of its passages."""
    pages: dict[str, str] = {}
    for row in emdr2_hf.load_passages(DATA / "passages.jsonl"):
        island, topic = row["title"], row["id"].rpartition("-")[2].title()
        pages[island] = pages.get(island, f"# {island}\n") + f"\n## {topic}\n\n{row['text']}\n"
    folder.mkdir()
    for island, text in pages.items():
        (folder / f"{island.lower()}.md").write_text(text, encoding="utf-8")
    return folder


def ask(model: "emdr2_hf.EMDR2ForOpenQA", heading: str) -> None:
    print(f"{heading}\n")
    questions = [*list(emdr2_hf.load_questions(DATA / "test.jsonl")["question"])[::13], UNANSWERABLE]
    for question, answer in zip(questions, model.answer(questions), strict=True):
        print(answer_text(question, answer))
