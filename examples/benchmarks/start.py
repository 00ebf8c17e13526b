"""The seconds that `emdr2 ask` takes with a tiny model, beside those of importing transformers' classes."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from emdr2_hf import EMDR2ForOpenQA
from growth import tiny_model
from measure import hardware, table

IMPORTS = "from transformers import AutoTokenizer, BertModel, T5ForConditionalGeneration"


def seconds(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    return time.perf_counter() - started


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="further saved models, with their indexes")
    parser.add_argument("--turns", type=int, default=3)
    flags = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        model = EMDR2ForOpenQA.from_pretrained(tiny := tiny_model(Path(scratch)))
        model.index_passages(["The duty manager approves refunds.", "We open at nine."])
        model.save_pretrained(tiny)
        models = {"a tiny model": tiny} | {Path(folder).name: folder for folder in flags.models}
        commands = {"The imports alone": ["-c", IMPORTS]}
        for name, folder in models.items():
            commands[f"ask, with {name}"] = ["-m", "emdr2_hf", "ask", folder, "Who approves refunds?"]
        turns = [[seconds(command) for command in commands.values()] for _ in range(flags.turns)]
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    lines = [[name, f"{own:.1f}", f"{own / medians[0]:.2f}"] for name, own in zip(commands, medians, strict=True)]
    print(f"{hardware()}\n\n{table(['', 'Seconds', 'Over the imports'], lines)}")


if __name__ == "__main__":
    main()
