"""The memory that a run will need, and saving some where it would not fit."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import numpy as np
import torch
from transformers import PreTrainedModel

from emdr2_hf.configuration import vector_width
from emdr2_hf.devices import free_card_memory, has_own_memory
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.index.resources import available_ram, size_text
from emdr2_hf.interfaces import length_limits, span_reader_of
from emdr2_hf.modeling.fast.chunks import budget_of
from emdr2_hf.processing.lengths import sampled_lengths
from emdr2_hf.training.guards import micro_batch_size
from emdr2_hf.training.inputs import Inputs
from emdr2_hf.training.ranks import Ranks
from emdr2_hf.training.tasks.base import retriever_in

_QUESTION_TOKENS = 16
_LIBRARIES = 0.9e9  # what Python, torch and the tokenizers hold of a CPU's memory
# The peak is that of the longest batch, and the allocator cannot reuse all that other batches have freed.
_SLACK = 1.4
_HELD_ALREADY = ("libraries", "weights")
_USED_OF_A_GPU = 0.7  # by a pass whose size the run chooses; the estimate leaves out the decoder


def memory_needs(inputs: Inputs, corpus: Corpus | None, processes: int, teacher_bytes: int = 0) -> dict[str, float]:
    """Bytes that a process needs on its device, by use, in fp32."""
    args, model = inputs.args, inputs.model
    needs = {"libraries": _LIBRARIES} if model.device.type == "cpu" else {}
    needs["weights"] = sum(p.nbytes for p in model.parameters()) + teacher_bytes
    needs["gradients and optimiser"] = sum(3 * p.nbytes for p in model.parameters() if p.requires_grad)
    needs["activations"] = _SLACK * activation_bytes(inputs, _passage_tokens(inputs, corpus), processes)
    if corpus is not None and (args.reads or set(inputs.questions) - {"train"}):
        width = vector_width(retriever_in(model).config)
        needs["index"] = len(corpus) * width * np.dtype(inputs.index_kind["dtype"]).itemsize / processes
    return needs


def describe_memory(needs: dict[str, float]) -> str:
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in needs.items())
    return f"about {size_text(sum(needs.values()))} ({parts})"


@contextmanager
def within_memory(inputs: Inputs, corpus: Corpus | None, ranks: Ranks, teacher_bytes: int) -> Iterator[None]:
    """Say what the run needs. If that is too much, turn `low_memory` on for now, unless the caller said not to."""
    config, device = inputs.model.config, ranks.accelerator.device

    def estimate() -> tuple[dict[str, float], bool]:
        needs = ranks.on_main(lambda: memory_needs(inputs, corpus, ranks.count, teacher_bytes))
        more = sum(size for name, size in needs.items() if name not in _HELD_ALREADY)
        return needs, all(ranks.gather(more <= _free_bytes(device)))

    if has_own_memory(device) and inputs.args.reads and not inputs.args.micro_batch_size:
        room = _USED_OF_A_GPU * min(ranks.gather(_free_bytes(device)))
        inputs.args.micro_batch_size = ranks.on_main(lambda: largest_pass(inputs, corpus, ranks.count, room))
    needs, fits = estimate()
    chosen = not (fits or config.low_memory or "low_memory" in inputs.args.model_settings)
    try:
        if chosen:
            ranks.log(f"The run would need {size_text(sum(needs.values()))}, so it uses --low-memory, which is slower.")
            config.low_memory = True
            needs, fits = estimate()
        ranks.log(f"Memory per process: {describe_memory(needs)}.")
        if not fits:
            remedy = "Lower" if config.low_memory else "Add --low-memory, or lower"
            ranks.warn(f"That may be more than there is. {remedy} --micro-batch-size or --top-k.")
        yield
    finally:
        if chosen:
            config.low_memory = False


def largest_pass(inputs: Inputs, corpus: Corpus | None, processes: int, room: float) -> int:
    """The most questions for which so many free bytes suffice, by their passages' tokens. At least one."""
    needs, args = memory_needs(inputs, corpus, processes), inputs.args
    share = -(-args.batch_size // processes)
    each = needs.pop("activations") / min(share, micro_batch_size(args, inputs.model.config))
    room -= sum(size for name, size in needs.items() if name not in _HELD_ALREADY)
    return int(min(share, max(1, room // max(1, each))))


def _free_bytes(device: torch.device) -> float:
    if has_own_memory(device):
        return free_card_memory(device)
    return available_ram() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def activation_bytes(inputs: Inputs, tokens: dict[str, float], processes: int) -> float:
    """What a pass keeps for backward. `tokens` is a passage's length for "retriever" and "reader"."""
    args, model = inputs.args, inputs.model
    retriever, questions = retriever_in(model), -(-args.batch_size // processes)
    if args.reads:
        questions = min(questions, micro_batch_size(args, model.config))
        read, ranked = (questions * max(1, model.config.top_k, pool) for pool in (0, model.config.pool_size))
    else:
        read = ranked = questions * (1 + args.hard_negatives * (args.task == "dpr"))
    encoders = {"retriever": (retriever.passage_tower, args.trains("passage_tower"))}
    if args.reads:
        backbone: PreTrainedModel = model.reader.seq2seq
        reading = backbone.base_model if model.reader.config.decoder_only else backbone.get_encoder()
        encoders["reader"] = reading, args.trains("reader")
    encoders |= {"reranker": (retriever.reranker, True)} if args.trains("reranker") else {}
    if (span_reader := span_reader_of(model)) and args.trains("span_reader"):
        encoders["span_reader"] = span_reader.extractor, True
    activations, budget = 0.0, budget_of(model.device)
    for name, (encoder, trained) in encoders.items():
        config, length = encoder.config, tokens.get(name.removeprefix("span_"), tokens["retriever"])
        passages = read if name.endswith("reader") else ranked
        linear = sum(layer.out_features for layer in encoder.modules() if isinstance(layer, torch.nn.Linear))
        attention = config.num_hidden_layers * config.num_attention_heads * length * args.dropout
        kept = 4 * (2 * linear + 2.25 * attention) * trained  # per token: about two values for each one computed
        if name == "span_reader":
            kept *= min(1.0, (args.span_reader_layers or math.inf) / config.num_hidden_layers)
        chunk = budget.states / budget.lean / config.hidden_size if retriever.config.low_memory else math.inf
        at_once = min(passages * length, chunk)
        activations += kept * at_once + 12 * config.hidden_size * passages * length * (name == "reader")
    return activations


def _passage_tokens(inputs: Inputs, corpus: Corpus | None) -> dict[str, float]:
    """A passage's mean length for each encoder; without a corpus, half of what the encoder takes."""
    tokens = {
        part.name: fmean(min(n, part.passage_limit) for n in sampled_lengths(corpus.table, part, 200))
        if corpus
        else part.passage_limit / 2
        for part in length_limits(inputs.model)
    }
    if inputs.args.reads:
        config, model_reader = inputs.model.config, inputs.model.reader.processor
        tokens["reader"] = model_reader.max_length if config.neighbor_padding else tokens["reader"] + _QUESTION_TOKENS
    return tokens
