"""What a run says before it starts."""

import os
from statistics import fmean

import numpy as np
import psutil
import torch

from emdr2_hf._words import counted
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.resources import available_ram, size_text
from emdr2_hf.modeling.devices import pick_precision
from emdr2_hf.modeling.lengths import sampled_counts
from emdr2_hf.training.checks import problems
from emdr2_hf.training.guards import memory_estimate
from emdr2_hf.training.inputs import Inputs
from emdr2_hf.training.plan import Plan
from emdr2_hf.training.tasks.base import Task

_QUESTION_TOKENS = 16


def announce(inputs: Inputs, corpus: Corpus | None, task: Task, plan: Plan) -> None:
    args, model, ranks = inputs.args, inputs.model, task.ranks
    device = ranks.accelerator.device
    index = f" and {counted(len(corpus), 'passage')}" if corpus else ""
    reading = ""
    if args.reads:
        refreshes = counted(plan.refreshes(args), "index refresh", "index refreshes")
        reading = f", {counted(model.config.top_k, 'passage')} each, {refreshes}"
    ranks.print(
        f"Training on {counted(len(task.examples), 'example')}{index}: "
        f"{counted(plan.steps, 'step')} of {args.batch_size}{reading}, "
        f"on {ranks.count} x {device.type} in {pick_precision(device, model._run_precision)}."
    )
    needs = memory_needs(inputs, corpus, ranks.count)
    ranks.print(f"Memory per process: {describe_memory(needs)}.")
    if sum(needs.values()) > (torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else available_ram()):
        ranks.warn("That may be more than there is. Add --low-memory, or lower --micro-batch-size or --top-k.")
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ  # which `accelerate launch` sets
    one_thread = device.type == "cpu" and ranks.count * torch.get_num_threads() == 1
    if launched and one_thread and (psutil.cpu_count(logical=False) or 1) > 1:
        ranks.warn("Training uses one CPU core. Give `accelerate launch` the flag --cpu to use all of them.")
    for problem in problems(inputs.questions, corpus, model) if args.task == "qa" else ():
        ranks.warn(problem)


def memory_needs(inputs: Inputs, corpus: Corpus | None, processes: int) -> dict[str, float]:
    args, model = inputs.args, inputs.model
    needs = memory_estimate(model, args, _passage_tokens(inputs, corpus), processes)
    if corpus is not None and (args.reads or set(inputs.questions) - {"train"}):
        width = getattr(model, "retriever", model)._width
        needs["index"] = len(corpus) * width * np.dtype(inputs.index_kind["dtype"]).itemsize / processes
    return needs


def _passage_tokens(inputs: Inputs, corpus: Corpus | None) -> dict[str, float]:
    """A passage's mean length for each encoder; without a corpus, half of what the encoder takes."""
    tokens = {
        gauge.name: fmean(min(n, gauge.limit) for n in sampled_counts(corpus.table, gauge, 200))
        if corpus
        else gauge.limit / 2
        for gauge in inputs.gauges
    }
    if inputs.args.reads:
        config = inputs.model.config
        tokens["reader"] = config.reader_max_length if config.neighbor_padding else tokens["reader"] + _QUESTION_TOKENS
    return tokens


def describe_memory(needs: dict[str, float]) -> str:
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in needs.items())
    return f"about {size_text(sum(needs.values()))} ({parts})"
