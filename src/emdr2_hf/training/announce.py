"""What a run says before it starts."""

import os

import psutil
import torch

from emdr2_hf._words import counted
from emdr2_hf.devices import pick_precision
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.training.checks import problems
from emdr2_hf.training.inputs import Inputs
from emdr2_hf.training.plan import Plan
from emdr2_hf.training.tasks.base import Task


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
    launched = "ACCELERATE_MIXED_PRECISION" in os.environ  # which `accelerate launch` sets
    one_thread = device.type == "cpu" and ranks.count * torch.get_num_threads() == 1
    if launched and one_thread and (psutil.cpu_count(logical=False) or 1) > 1:
        ranks.warn("Training uses one CPU core. Give `accelerate launch` the flag --cpu to use all of them.")
    for problem in problems(inputs.questions, corpus, model) if args.task == "qa" else ():
        ranks.warn(problem)
