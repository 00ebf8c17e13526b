"""What keeps a run from being wasted: small passes, and watches while it goes."""

from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from emdr2_hf._words import counted
from emdr2_hf.errors import InputError
from emdr2_hf.index.manifest import Manifest
from emdr2_hf.settings import OpenQASettings
from emdr2_hf.training.arguments import RunArguments
from emdr2_hf.training.ranks import Ranks

_PASSAGES_PER_PASS = 32
_WINDOW, _SMALLEST_WINDOW = 64, 12  # questions
_COLLAPSED = 0.9


def micro_batch_size(args: RunArguments, config: OpenQASettings) -> int:
    return args.micro_batch_size or max(1, _PASSAGES_PER_PASS // max(1, config.top_k, config.pool_size))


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
