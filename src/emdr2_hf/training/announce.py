"""What a run says before it starts."""

import os
from statistics import fmean

import numpy as np
import psutil
import torch

from emdr2_hf._words import counted
from emdr2_hf.configuration import vector_width
from emdr2_hf.devices import pick_precision
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.resources import available_ram, size_text
from emdr2_hf.interfaces import parts_of
from emdr2_hf.processing.lengths import sampled_lengths
from emdr2_hf.training.checks import problems
from emdr2_hf.training.guards import memory_estimate
from emdr2_hf.training.inputs import Inputs
from emdr2_hf.training.plan import Plan
from emdr2_hf.training.tasks.base import Task, retriever_in

_QUESTION_TOKENS = 16


def announce(inputs: Inputs, corpus: Corpus | None, task: Task, plan: Plan) -> None:
    args, model, ranks = inputs.args, inputs.model, task.ranks
    device = ranks.accelerator.device
    index = f" and {counted(len(corpus), 'passage')}" if corpus else ""
    reading = ""
    if args.reads:
        refreshes = counted(plan.refreshes(args), "index refresh", "index refreshes")
        reading = f", {counted(model.config.top_k, 'passage')} each, {refreshes}"
    ranks.log(
        f"Training on {counted(len(task.examples), 'example')}{index}: "
        f"{counted(plan.steps, 'step')} of {args.batch_size}{reading}, "
        f"on {ranks.count} x {device.type} in {pick_precision(device, model.run_precision)}."
    )
    needs = memory_needs(inputs, corpus, ranks.count)
    ranks.log(f"Memory per process: {describe_memory(needs)}.")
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
        width = vector_width(retriever_in(model).config)
        needs["index"] = len(corpus) * width * np.dtype(inputs.index_kind["dtype"]).itemsize / processes
    return needs


def _passage_tokens(inputs: Inputs, corpus: Corpus | None) -> dict[str, float]:
    """A passage's mean length for each encoder; without a corpus, half of what the encoder takes."""
    tokens = {
        part.name: fmean(min(n, part.passage_limit) for n in sampled_lengths(corpus.table, part, 200))
        if corpus
        else part.passage_limit / 2
        for part in (part.processor for part in parts_of(inputs.model))
    }
    if inputs.args.reads:
        config, model_reader = inputs.model.config, inputs.model.reader.processor
        tokens["reader"] = model_reader.max_length if config.neighbor_padding else tokens["reader"] + _QUESTION_TOKENS
    return tokens


def describe_memory(needs: dict[str, float]) -> str:
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in needs.items())
    return f"about {size_text(sum(needs.values()))} ({parts})"
