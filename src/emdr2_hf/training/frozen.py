"""What a frozen part has computed for a question and a passage is kept for the run's later epochs and evaluations."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers import PreTrainedModel

from emdr2_hf.index.resources import available_ram
from emdr2_hf.modeling.fast.encoding import remembering
from emdr2_hf.training.arguments import RunArguments
from emdr2_hf.training.tasks.base import Trainable, retriever_in

_MOST_BYTES, _SHARE_OF_RAM = 1e9, 0.1  # for each part


@contextmanager
def remembering_frozen_parts(model: Trainable, args: RunArguments, repeats: bool, processes: int) -> Iterator[None]:
    """The reader's states are large, so they are kept only if the run `repeats` its questions.

    A frozen passage tower needs nothing here, since the index holds its vectors.
    """
    parts = [retriever_in(model).reranker] if not args.trains("reranker") else []
    if repeats and args.reads and not (args.trains("reader") or model.reader.config.decoder_only):
        backbone: PreTrainedModel = model.reader.seq2seq
        parts.append(backbone.get_encoder())
    with ExitStack() as stack:
        for part in (part for part in parts if part is not None):
            stack.enter_context(remembering(part, min(_MOST_BYTES, _SHARE_OF_RAM * available_ram() / processes)))
        yield
