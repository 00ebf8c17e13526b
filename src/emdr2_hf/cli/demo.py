"""Index, train, save, reload and answer, on a small fictional corpus."""

import argparse
import tempfile
from pathlib import Path

import emdr2_hf
from emdr2_hf.evaluation.display import answer_text

DATA = Path(__file__).parent.parent / "demo"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output-dir", type=Path, help="keep the model here (default: a temporary folder)")
    parser.add_argument("--retriever", help="an encoder, in place of the preset's")
    parser.add_argument("--reader", help="a seq2seq model, in place of the preset's")


def run(flags: argparse.Namespace) -> None:
    print("The demo's islands are fictional, and its passages and questions are model-written.")
    print("It shows the steps of a run; with so few test questions, its scores say little about other data.\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder = flags.output_dir or Path(scratch)
        named = {name: value for name in ("retriever", "reader") if (value := getattr(flags, name))}
        # Whoever names backbones may have no others.
        model = emdr2_hf.EMDR2ForOpenQA.from_preset("small", **named, **{"reranker": None} if named else {})
        args = emdr2_hf.EMDR2TrainingArguments(
            passages=str(DATA / "passages.jsonl"),
            train_questions=str(DATA / "train.jsonl"),
            test_questions=str(DATA / "test.jsonl"),
            output_dir=str(folder),
            epochs=3,
            dropout=False,
        )
        emdr2_hf.EMDR2Trainer(model, args).train()
        print("\nReloading the saved model, and asking it questions that it did not train on:\n")
        model = emdr2_hf.EMDR2ForOpenQA.from_pretrained(folder)
        questions = list(emdr2_hf.load_questions(DATA / "test.jsonl")["question"])[::13]
        for question, answer in zip(questions, model.answer(questions), strict=True):
            print(answer_text(question, answer))
    if flags.output_dir is None:
        print("The folder was temporary. To keep the model: emdr2 demo --output-dir FOLDER")
