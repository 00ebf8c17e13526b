"""Answers a second from `emdr2 serve`, and its peak memory. It starts servers of its own on loopback."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx

from emdr2_hf import load_questions
from measure import hardware, peak_of_process, table

SERVERS = {"As saved": [], "Without stopping early": ["--no-stop-early", "--rerank-margin", "1000"]}


@contextmanager
def serving(model: str, flags: list[str]) -> Iterator[tuple[str, int]]:
    """Gives its address and its process's id."""
    command = [sys.executable, "-m", "emdr2_hf", "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"EMDR2_API_KEY": ""}) as server:
        try:
            for line in server.stderr:
                if found := re.match(r"Serving on (\S+)", line):
                    yield found[1], server.pid
                    return
                sys.stderr.write(line)
        finally:
            server.terminate()
    sys.exit("The server did not start.")


def rate_and_wait(url: str, questions: list[str], clients: int) -> list[str]:
    with httpx.Client(base_url=url, timeout=None, trust_env=False) as client, ThreadPoolExecutor(clients) as threads:

        def ask(question: str) -> float:
            started = time.perf_counter()
            client.post("/answer", json={"question": question}).raise_for_status()
            return time.perf_counter() - started

        started = time.perf_counter()
        waits = list(threads.map(ask, questions))
        return [f"{len(questions) / (time.perf_counter() - started):.2f}", f"{statistics.median(waits):.2f}"]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model with its index")
    parser.add_argument("--questions", required=True)
    parser.add_argument("--count", type=int, default=96)
    parser.add_argument("--clients", type=int, default=16)
    flags, lines = parser.parse_args(argv), []
    questions = list(dict.fromkeys(load_questions(flags.questions)["question"]))[: flags.count]
    for name, options in SERVERS.items():
        with serving(flags.model, options) as (url, process):
            first, again = (rate_and_wait(url, questions, flags.clients) for _ in range(2))
            lines.append([name, *first, again[0], f"{peak_of_process(process) / 1e9:.2f}"])
    header = [f"{flags.clients} clients", "Answers a second", "Median wait, s", "Asked again, a second", "Peak, GB"]
    print(f"{hardware()}\n\n{table(header, lines)}")


if __name__ == "__main__":
    main()
