"""Time and memory of `load_passages` on 50,000 and 500,000 synthetic passages of 100 words, each in a new process."""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from emdr2_hf import load_passages
from measure import hardware, measure, table

TEXT = "A few plain words. " * 25
FORMS = {
    "tsv": ("id\ttext\ttitle\n", lambda row: f"{row}\t{TEXT}\tTitle\n", ""),
    "jsonl": ("", lambda row: json.dumps({"id": row, "text": TEXT}) + "\n", ""),
    "json": ("[", lambda row: "," * bool(row) + json.dumps({"id": row, "text": TEXT}), "]"),
}


def load(path: Path) -> str:
    cost = measure(lambda: len(load_passages(path)))
    return f"{cost.seconds:.1f} s, {cost.added_bytes / 1e6:.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=[50_000, 500_000])
    counts, rows = parser.parse_args().counts, []
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with pool, tempfile.TemporaryDirectory() as scratch:
        for name, (head, line, tail) in FORMS.items():
            rows.append([name])
            for count in counts:
                with (path := Path(scratch) / f"passages.{name}").open("w") as file:
                    file.write(head)
                    file.writelines(map(line, range(count)))
                    file.write(tail)
                rows[-1].append(pool.submit(load, path).result())
    print(f"{hardware()}\n\n{table(['Time, memory added', *(f'{count:,}' for count in counts)], rows)}")


if __name__ == "__main__":
    main()
