"""Answers a second from `emdr2 serve`, for one client and for several. It starts a server of its own on loopback."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from emdr2_hf import load_questions
from measure import hardware, table


def compare(url: str, questions: list[str], clients: list[int]) -> str:
    lines, first = [], None
    with httpx.Client(base_url=url, timeout=None, trust_env=False) as client:

        def ask(question: str) -> tuple[str, float]:
            started = time.perf_counter()
            reply = client.post("/answer", json={"question": question}).raise_for_status()
            return reply.json()["answer"], time.perf_counter() - started

        ask(questions[0])
        for count in clients:
            with ThreadPoolExecutor(count) as threads:
                started = time.perf_counter()
                texts, waits = zip(*threads.map(ask, questions), strict=True)
                rate = len(questions) / (time.perf_counter() - started)
            first = first or texts
            same = sum(a == b for a, b in zip(texts, first, strict=True))
            lines.append([count, f"{rate:.2f}", f"{statistics.median(waits):.2f}", f"{same} of {len(texts)}"])
    return table(["Clients", "Answers a second", "Median wait, s", "Same as the first row's"], lines)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model with its index")
    parser.add_argument("--questions", required=True)
    parser.add_argument("--count", type=int, default=48)
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 16])
    flags = parser.parse_args(argv)
    questions = load_questions(flags.questions)[: flags.count]["question"]
    command = [sys.executable, "-m", "emdr2_hf", "serve", flags.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"EMDR2_API_KEY": ""}) as server:
        try:
            for line in server.stderr:
                if found := re.match(r"Serving on (\S+)", line):
                    print(f"{hardware()}\n\n{compare(found[1], questions, flags.clients)}")
                    return
                sys.stderr.write(line)
        finally:
            server.terminate()
    sys.exit("The server did not start.")


if __name__ == "__main__":
    main()
