"""The memory that a run needs, and how it stays within what there is."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

import numpy as np
import torch
from transformers import PreTrainedModel

from emdr2_hf.backbones.chunks import budget_of
from emdr2_hf.core.devices import free_card_memory, has_own_memory
from emdr2_hf.core.errors import InputError
from emdr2_hf.index.build import available_ram, size_text
from emdr2_hf.modeling.configuration import vector_width
from emdr2_hf.modeling.parts import length_limits, span_reader_of
from emdr2_hf.processing.lengths import sampled_lengths
from emdr2_hf.training.run import Run
from emdr2_hf.training.tasks import micro_batch_size

_QUESTION_TOKENS = 16
_LIBRARIES = 0.9e9  # what Python, torch and the tokenizers hold of a CPU's memory
# The peak is that of the longest batch, and the allocator cannot reuse all that other batches have freed.
_SLACK = 1.4
_HELD_ALREADY = ("libraries", "weights")
_USED_OF_A_GPU = 0.7  # by a pass whose size the run chooses; the estimate leaves out the decoder


def memory_needs(run: Run, processes: int, teacher_bytes: int = 0) -> dict[str, float]:
    """Bytes that a process needs on its device, by use, in fp32."""
    weights = list(run.model.parameters())
    needs = {"libraries": _LIBRARIES} if run.model.device.type == "cpu" else {}
    needs["weights"] = sum(weight.nbytes for weight in weights) + teacher_bytes
    needs["gradients and optimiser"] = sum(3 * weight.nbytes for weight in weights if weight.requires_grad)
    needs["activations"] = _SLACK * _activation_bytes(run, processes)
    if run.corpus is not None and (run.args.reads or set(run.questions) - {"train"}):
        each = vector_width(run.retriever.config) * np.dtype(run.index_kind["dtype"]).itemsize
        needs["index"] = len(run.corpus) * each / processes
    return needs


@contextmanager
def within_memory(run: Run, teacher_bytes: int) -> Iterator[None]:
    """Say what the run needs. If that is too much, turn `low_memory` on for now, unless the caller said not to."""
    args, config, ranks = run.args, run.model.config, run.ranks
    device = ranks.accelerator.device

    def estimate() -> tuple[dict[str, float], bool]:
        needs = ranks.on_main(lambda: memory_needs(run, ranks.count, teacher_bytes))
        return needs, all(ranks.gather(_not_held_yet(needs) <= _free_bytes(device)))

    if has_own_memory(device) and args.reads and not args.micro_batch_size:
        room = _USED_OF_A_GPU * min(ranks.gather(_free_bytes(device)))
        args.micro_batch_size = ranks.on_main(lambda: largest_pass(run, ranks.count, room))
    needs, fits = estimate()
    chosen = not (fits or config.low_memory or "low_memory" in args.model_settings)
    try:
        if chosen:
            ranks.log(f"The run would need {size_text(sum(needs.values()))}, so it uses --low-memory, which is slower.")
            config.low_memory = True
            needs, fits = estimate()
        ranks.log(f"Memory per process: {memory_text(needs)}.")
        if not fits:
            remedy = "Lower" if config.low_memory else "Add --low-memory, or lower"
            ranks.warn(f"That may be more than there is. {remedy} --micro-batch-size or --top-k.")
        yield
    finally:
        if chosen:
            config.low_memory = False


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError, ChildProcessError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and not any(
            words in str(error) for words in ("can't allocate memory", "out of memory")
        ):
            raise
        raise InputError(
            "Out of memory. Add --low-memory or set --micro-batch-size 1: these change no result, and the run resumes "
            "with them. Or lower --top-k or --reader-max-length, or use --index-dtype float16 or more processes. "
            f"({str(error).partition(chr(10))[0]})"
        ) from error


def largest_pass(run: Run, processes: int, room: float) -> int:
    """The most questions for which so many free bytes suffice, by their passages' tokens. At least one."""
    needs = memory_needs(run, processes)
    share = math.ceil(run.args.batch_size / processes)
    each = needs.pop("activations") / min(share, micro_batch_size(run))
    return int(min(share, max(1, (room - _not_held_yet(needs)) // max(1, each))))


def _not_held_yet(needs: dict[str, float]) -> float:
    return sum(size for name, size in needs.items() if name not in _HELD_ALREADY)


def memory_text(needs: dict[str, float]) -> str:
    parts = ", ".join(f"{name} {size_text(size)}" for name, size in needs.items())
    return f"about {size_text(sum(needs.values()))} ({parts})"


def _free_bytes(device: torch.device) -> float:
    if has_own_memory(device):
        return free_card_memory(device)
    return available_ram() / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _activation_bytes(run: Run, processes: int) -> float:
    """What a pass keeps for backward."""
    args, model, retriever = run.args, run.model, run.retriever
    tokens = _passage_tokens(run)
    questions = math.ceil(args.batch_size / processes)
    if args.reads:
        questions = min(questions, micro_batch_size(run))
        read = questions * max(1, model.config.top_k)
        ranked = max(read, questions * model.config.pool_size)
    else:
        read = ranked = questions * (1 + args.hard_negatives) if args.task == "dpr" else questions

    total = 0.0
    if run.trains("passage_tower"):
        total += _kept_by(retriever.passage_tower, ranked, tokens["retriever"], run)
    if run.trains("reranker"):
        total += _kept_by(retriever.reranker, ranked, tokens["retriever"], run)
    if args.reads:
        backbone: PreTrainedModel = model.reader.seq2seq
        encoder = backbone.base_model if model.reader.config.decoder_only else backbone.get_encoder()
        total += 12 * encoder.config.hidden_size * read * tokens["reader"]  # the states that the decoder attends to
        if run.trains("reader"):
            total += _kept_by(encoder, read, tokens["reader"], run)
    span_reader = span_reader_of(model)
    if span_reader and run.trains("span_reader"):
        share = min(1.0, (args.span_reader_layers or math.inf) / span_reader.extractor.config.num_hidden_layers)
        total += share * _kept_by(span_reader.extractor, read, tokens["reader"], run)
    return total


def _kept_by(encoder: PreTrainedModel, passages: int, length: float, run: Run) -> float:
    """About two values for each one that it computes, for the tokens that it holds at once."""
    config = encoder.config
    linear = sum(layer.out_features for layer in encoder.modules() if isinstance(layer, torch.nn.Linear))
    attention = config.num_hidden_layers * config.num_attention_heads * length if run.args.dropout else 0
    at_once = passages * length
    if run.retriever.config.low_memory:
        budget = budget_of(run.model.device)
        at_once = min(at_once, budget.states / budget.lean / config.hidden_size)
    return float(4 * (2 * linear + 2.25 * attention) * at_once)


def _passage_tokens(run: Run) -> dict[str, float]:
    """A passage's mean length for "retriever" and "reader"; without a corpus, half of what each takes."""
    tokens = {}
    for part in length_limits(run.model):
        lengths = sampled_lengths(run.corpus.table, part, 200) if run.corpus else [part.passage_limit / 2]
        tokens[part.name] = fmean(min(length, part.passage_limit) for length in lengths)
    if run.args.reads and run.model.config.neighbor_padding:
        tokens["reader"] = run.model.reader.processor.max_length
    elif run.args.reads:
        tokens["reader"] += _QUESTION_TOKENS
    return tokens
