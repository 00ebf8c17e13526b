"""The demo: a real training run, small enough for a laptop."""

import tempfile
from pathlib import Path

from emdr2_hf.data.questions import load_questions
from emdr2_hf.evaluation.display import answer_text
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.training.arguments import TrainingArguments
from emdr2_hf.training.run import run_training

RETRIEVER = "sentence-transformers/all-MiniLM-L6-v2"
READER = "google/flan-t5-small"
DATA = Path(__file__).parent


def run_demo(retriever: str, reader: str, output_dir: Path | None) -> None:
    print("The demo's islands are fictional, and its passages and questions are model-written.")
    print("It shows the steps of a run; with so few test questions, its scores say little about other data.\n")
    with tempfile.TemporaryDirectory() as scratch:
        folder = output_dir or Path(scratch)
        args = TrainingArguments(
            retriever=[retriever],
            reader=reader,
            passages=str(DATA / "passages.jsonl"),
            train_questions=str(DATA / "train.jsonl"),
            test_questions=str(DATA / "test.jsonl"),
            output_dir=str(folder),
            epochs=3,
            refresh_steps=10,
            dropout=False,
        )
        run_training(args, {"top_k": 6})
        print("\nReloading the saved model, and asking it questions that it did not train on:\n")
        model = EMDR2ForOpenQA.from_pretrained(folder)
        questions = list(load_questions(DATA / "test.jsonl")["question"])[::13]
        for question, answer in zip(questions, model.answer(questions), strict=True):
            print(answer_text(question, answer))
    if output_dir is None:
        print("The folder was temporary. To keep the model: emdr2 demo --output-dir FOLDER")
