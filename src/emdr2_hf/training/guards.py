"""What keeps a run from being wasted: a memory estimate before it, and watches during it."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from emdr2_hf._words import counted
from emdr2_hf.errors import InputError
from emdr2_hf.index.manifest import Manifest
from emdr2_hf.settings import OpenQASettings
from emdr2_hf.training.arguments import RunArguments
from emdr2_hf.training.ranks import Ranks
from emdr2_hf.training.tasks.base import Trainable, retriever_in

_PASSAGES_PER_PASS = 32
_WINDOW, _SMALLEST_WINDOW = 64, 12  # questions
_COLLAPSED = 0.9


def micro_batch_size(args: RunArguments, config: OpenQASettings) -> int:
    return args.micro_batch_size or max(1, _PASSAGES_PER_PASS // max(1, config.top_k, config.pool_size))


def memory_estimate(model: Trainable, args: RunArguments, tokens: dict[str, float], processes: int) -> dict[str, float]:
    """Bytes that a process needs, by use, in fp32. `tokens` is a passage's length for "retriever" and "reader"."""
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
    activations = 0.0
    for name, (encoder, trained) in encoders.items():
        config, length = encoder.config, tokens.get(name, tokens["retriever"])
        passages = read if name == "reader" else ranked
        linear = sum(layer.out_features for layer in encoder.modules() if isinstance(layer, torch.nn.Linear))
        attention = config.num_hidden_layers * config.num_attention_heads * length * args.dropout
        kept = 4 * (2 * linear + 2.25 * attention) * trained  # per token: about two values for each one computed
        at_once = (
            min(passages * length, 2**19 / config.hidden_size) if retriever.config.low_memory else passages * length
        )
        activations += kept * at_once + 12 * config.hidden_size * passages * length * (name == "reader")
    weights = sum(p.nbytes * (4 if p.requires_grad else 1) for p in model.parameters())
    return {"weights and optimiser": weights, "activations": activations}


class CollapseWatch:
    """Warns, once, when nearly all recent hits are the same few passages, whatever the question.

    A collapsed retriever has other favourites in each new index. So a refresh ends the window, which is judged and
    begun again, unless it is still too short to judge.
    """

    def __init__(self, questions: int, ranks: Ranks) -> None:
        self._recent: deque[list[int]] = deque(maxlen=max(_SMALLEST_WINDOW, min(_WINDOW, questions)))
        self._ranks, self._warned = ranks, questions < _SMALLEST_WINDOW
        self._index: Manifest | None = None

    def note(self, hits: list[list[int]], index: Manifest) -> None:
        if index != self._index and len(self._recent) >= _SMALLEST_WINDOW:
            self._judge(index.count)
            self._recent.clear()
        self._index = index
        self._recent.extend(hits)
        if len(self._recent) == self._recent.maxlen:
            self._judge(index.count)

    def _judge(self, passages: int) -> None:
        few = 2 * max(map(len, self._recent))
        if self._warned or not few or passages < 2 * few:
            return
        counts = Counter(row for rows in self._recent for row in rows)
        top = counts.most_common(few)
        if (share := sum(count for _, count in top) / counts.total()) >= _COLLAPSED:
            self._warned = True
            self._ranks.warn(
                f"Retrieval has collapsed: {counted(len(top), 'passage makes', 'passages make')} up {share:.0%} "
                f"of the hits for the last {len(self._recent)} questions. Lower --retriever-learning-rate, "
                "refresh more often, or start from a pre-trained retriever (emdr2 pretrain ict)."
            )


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
