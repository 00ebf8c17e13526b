"""Text as the encoders' token ids."""

import re
import threading
from collections.abc import Callable, Hashable, Sequence
from itertools import compress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from emdr2_hf.backbones.loading import position_limit
from emdr2_hf.core.errors import InputError
from emdr2_hf.core.outputs import Passage, is_reranked
from emdr2_hf.core.settings import PAIR
from emdr2_hf.core.words import uniform_question, with_file_name
from emdr2_hf.processing.inputs import Batch, Example, WithSpecialTokens, padded_rows
from emdr2_hf.ranking.terms import Dense, reranks

# Text to token ids. A passage is tokenised once, not again for every question that retrieves it.


IGNORED_LABEL = -100
Tokens = dict[str, np.ndarray]
Key = TypeVar("Key", bound=Hashable)

_CACHED_PASSAGES, _CACHED_QUESTIONS = 50_000, 2_000
# A fast tokenizer changes its own truncation setting when called, and fails if another thread is inside it.
_LOCK = threading.RLock()


def as_asked(question: str, uniform: bool) -> str:
    """A question as a model gets it. A masked sentence of our own making stays as it is."""
    return uniform_question(question) if uniform and not isinstance(question, WithSpecialTokens) else question


class Cache:
    def __init__(self, size: int) -> None:
        self._size = size
        self._values = dict[Hashable, Any]()

    def get(self, keys: list[Key], compute: Callable[[list[Key]], list[Any]]) -> list[Any]:
        """`compute(keys)`, run only on the keys not seen before. A key must cover every setting that matters."""
        with _LOCK:
            if len(self._values) > self._size:
                self._values.clear()
            new = [key for key in dict.fromkeys(keys) if key not in self._values]
            if new:
                self._values.update(zip(new, compute(new), strict=True))
            return [self._values[key] for key in keys]


class TextEncoder:
    """A tokenizer that threads can share, with a cache for passages and one for recent questions and answers."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.cache = Cache(_CACHED_PASSAGES)
        self.recent = Cache(_CACHED_QUESTIONS)
        added = (str(token) for token in tokenizer.added_tokens_decoder.values() if token.special)
        self.special = sorted({*tokenizer.all_special_tokens, *added}, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, self.special)) or '(?!)'})")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tokenizer,)

    def literal(self, text: str) -> str:
        """A user's text, with a space put into whatever would be read as a special token, such as `</s>`.

        A tokenizer's `split_special_tokens` would break the template's tokens too, and T5's ignores it.
        """
        return (
            text if isinstance(text, WithSpecialTokens) else self._special.sub(lambda m: f"{m[0][0]} {m[0][1:]}", text)
        )

    def fill(self, template: str, **fields: str) -> str:
        return template.format(**{name: self.literal(text) for name, text in fields.items()})

    def lower(self, text: str) -> str:
        """In lower case, but for its special tokens."""
        parts = self._special.split(text)
        return "".join(part if n % 2 else self.literal(part.lower()) for n, part in enumerate(parts))

    def __call__(self, *texts: list[str], **options: Any) -> list[Tokens]:
        with _LOCK:
            batch = self.tokenizer(*texts, return_attention_mask=False, verbose=False, **options)
        return [
            {name: np.array(ids, np.int32) for name, ids in zip(batch, row, strict=True)}
            for row in zip(*batch.values(), strict=True)
        ]

    def windows(self, question: str, text: str, length: int, overlap: int) -> list[Tokens]:
        """The question paired with each stretch of the text that fits. The text's tokens have their `offsets` in it."""
        text = self._special.sub(lambda found: f" {found[0][1:]}", text)  # as `literal`, but nothing moves
        with _LOCK:
            batch = self.tokenizer(
                [question],
                [text],
                truncation="only_second",
                max_length=length,
                stride=overlap,
                return_overflowing_tokens=True,
                return_offsets_mapping=True,
                return_attention_mask=False,
            )
        inputs = [name for name in ("input_ids", "token_type_ids") if name in batch]
        windows = []
        for row, offsets in enumerate(batch["offset_mapping"]):
            in_text = np.array([sequence == 1 for sequence in batch.sequence_ids(row)])
            tokens = {name: np.array(batch[name][row], np.int32) for name in inputs}
            windows.append(tokens | {"offsets": np.array(offsets) * in_text[:, None]})
        return windows

    def pad(self, groups: Sequence[Sequence[Tokens]], prefix: str = "") -> dict[str, Tensor]:
        """Tensors of [groups, largest group, longest text]. An absent text has an all-zero attention mask."""
        shape = (len(groups), max(map(len, groups)), max(len(row["input_ids"]) for group in groups for row in group))
        names = dict.fromkeys(name for group in groups for row in group for name in row)
        arrays = {name: np.zeros(shape, np.int64) for name in (*names, "attention_mask")}
        arrays["input_ids"].fill(self.tokenizer.pad_token_id or 0)
        for i, group in enumerate(groups):
            for j, row in enumerate(group):
                arrays["attention_mask"][i, j, : len(row["input_ids"])] = 1
                for name, values in row.items():
                    arrays[name][i, j, : len(values)] = values
        return {prefix + name: torch.from_numpy(array) for name, array in arrays.items()}


class Processor:
    """Turns text into one part's inputs. `encoders` holds its tokenizers by the folders that they are saved in."""

    name: str

    def __init__(self) -> None:
        self.encoders: dict[str, TextEncoder] = {}

    @property
    def folders(self) -> list[str]:
        raise NotImplementedError

    @property
    def passage_limit(self) -> int:
        """The most tokens that a passage should have."""
        raise NotImplementedError

    def passage_lengths(self, titles: list[str], texts: list[str]) -> list[int]:
        """The tokens that passages would take if none were cut."""
        raise NotImplementedError

    def encoder(self, folder: str) -> TextEncoder:
        if not self.encoders:
            raise InputError("This model has no tokenizer. Make it with from_backbones or from_pretrained.")
        return self.encoders.get(folder) or self.encoders[self.folders[0]]  # shared towers load one tokenizer


# The retriever's token ids.


class RetrieverProcessor(Processor):
    name = "retriever"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def folders(self) -> list[str]:
        used = {"question": True, "passage": not self.config.shared_towers, "reranker": self.config.cross_encoder}
        return [f"{name}_tokenizer" for name, present in used.items() if present]

    @property
    def pairs(self) -> TextEncoder:
        return self.encoder("reranker_tokenizer")

    @property
    def questions(self) -> TextEncoder:
        return self.encoder("question_tokenizer")

    @property
    def passages(self) -> TextEncoder:
        return self.encoder("passage_tokenizer")

    @property
    def passage_limit(self) -> int:
        return self.config.retriever_max_length

    def passage_lengths(self, titles: list[str], texts: list[str]) -> list[int]:
        return [len(row["input_ids"]) for row in self.passage_tokens(titles, texts, cut=False)]

    def question_tokens(self, questions: list[str]) -> list[Tokens]:
        encoder, config = self.questions, self.config
        settings = (config.lowercase, config.retriever_max_length)
        keys = [(config.question_prefix + encoder.literal(self._asked(text)), settings) for text in questions]
        rows = encoder.recent.get(keys, lambda new: self._tokens(encoder, [text for text, _ in new]))
        return [{"input_ids": row["input_ids"]} for row in rows]

    def passage_tokens(self, titles: list[str], texts: list[str], cut: bool = True) -> list[Tokens]:
        encoder, prefix, template = self.passages, self.config.passage_prefix, self.config.passage_format
        if template == PAIR:
            columns = [[prefix + encoder.literal(title) for title in titles], list(map(encoder.literal, texts))]
        else:
            pairs = zip(titles, texts, strict=True)
            columns = [[prefix + encoder.fill(template if a.strip() else "{text}", title=a, text=b) for a, b in pairs]]
        return self._tokens(encoder, *columns, cut=cut) if texts else []

    def cached_passage_tokens(self, passages: list[Passage]) -> list[Tokens]:
        """For the hits of a batch, which come again. Indexing sees each passage once, and keeps none."""
        config = self.config
        settings = (config.passage_format, config.passage_prefix, config.lowercase, config.retriever_max_length)
        keys = [(passage.title, passage.text, settings) for passage in passages]
        return self.passages.cache.get(keys, lambda new: self.passage_tokens([k[0] for k in new], [k[1] for k in new]))

    def pair_tokens(self, question: str, passages: list[Passage]) -> list[Tokens]:
        """The re-ranker's inputs. One that is too long is cut in the passage."""
        encoder, limit = self.pairs, self.config.reranker_max_length
        question = self._asked(question)

        def tokenize(keys: list[tuple[str, str, int]]) -> list[Tokens]:
            fault = self.no_room_in_pair(question)
            if fault:
                raise InputError(f"A question {fault}.")
            asked = [encoder.literal(question)] * len(keys)
            texts = [encoder.literal(text) for _, text, _ in keys]
            return encoder(asked, texts, truncation="only_second", max_length=limit)

        return encoder.recent.get([(question, self._pair_text(passage), limit) for passage in passages], tokenize)

    def no_room_in_pair(self, question: str) -> str | None:
        """What keeps the re-ranker from reading a question, if anything."""
        (tokens,) = self.pairs([self.pairs.literal(question)], ["a"])
        limit = self.config.reranker_max_length
        length = len(tokens["input_ids"])
        if length > limit:
            return f"takes {length:,} tokens, which leaves no room for a passage (reranker_max_length is {limit})"
        return None

    def _asked(self, question: str) -> str:
        return as_asked(question, self.config.uniform_questions)

    def _pair_text(self, passage: Passage) -> str:
        title = passage.title
        if self.config.search_file_names:
            title = with_file_name(title, passage.metadata.get("file"))
        return f"{title}. {passage.text}" if title.strip() else passage.text

    def _tokens(self, encoder: TextEncoder, *columns: list[str], cut: bool = True) -> list[Tokens]:
        cased = [list(map(encoder.lower, column)) for column in columns] if self.config.lowercase else columns
        return encoder(*cased, truncation=cut, max_length=self.config.retriever_max_length if cut else None)


# An extractive reader's token ids: a question beside each window of a text.


_WINDOW = 384  # tokens, as such models are trained with


class SpanProcessor(Processor):
    name = "span_reader"

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def folders(self) -> list[str]:
        return ["span_tokenizer"]

    @property
    def text(self) -> TextEncoder:
        return self.encoder("span_tokenizer")

    def windows(self, question: str, text: str) -> list[Tokens]:
        """Each has its `offsets` in the text. They overlap by a third, and a very long question keeps its end."""
        encoder = self.text
        length = min(_WINDOW, position_limit(self.config.extractor))
        question = encoder.literal(question)
        (asked,) = encoder([question], add_special_tokens=False, return_offsets_mapping=True)
        if len(asked["input_ids"]) > length // 4:
            question = question[asked["offset_mapping"][-(length // 4)][0] :]
        return encoder.windows(question, text, length, overlap=length // 3)


ABSENT_TEXT = {"input_ids": np.zeros(0, np.int32)}


def term_input(name: str) -> str:
    """The keyword by which `forward` gets a term that the search has computed."""
    return f"passage_term_{name}"


def retriever_batch(retriever: RetrieverProcessor, examples: list[Example], reranked: bool = True) -> Batch:
    """Without `reranked`, the re-ranker's term stays what the search found, as suits a frozen one."""
    asked = retriever.question_tokens([example.query or example.question for example in examples])
    batch = {name: tensor[0] for name, tensor in retriever.questions.pad([asked], "question_").items()}
    vectors = [torch.from_numpy(example.vectors) for example in examples if example.vectors is not None]
    if vectors:
        batch["passage_embeddings"] = pad_sequence(vectors, batch_first=True)
    else:
        tokens = [retriever.cached_passage_tokens(example.passages) for example in examples]
        batch |= retriever.passages.pad(tokens, "passage_")
    searched = dict.fromkeys(name for example in examples for name in example.terms)
    searched.pop(Dense.name, None)  # `forward` computes it again, with gradients
    for name in searched:
        batch[term_input(name)] = padded_rows([example.terms.get(name) or [0.0] for example in examples])
    if reranked and reranks(retriever.config):
        batch |= pair_batch(retriever, examples)
    return batch


def pair_batch(retriever: RetrieverProcessor, examples: list[Example]) -> Batch:
    """The re-ranker's inputs. A hit that the search did not re-rank is absent."""
    rows = []
    for example in examples:
        wanted = [not example.terms or is_reranked(passage) for passage in example.passages]
        pairs = iter(retriever.pair_tokens(example.query or example.question, list(compress(example.passages, wanted))))
        rows.append([next(pairs) if present else ABSENT_TEXT for present in wanted])
    return retriever.pairs.pad(rows, "passage_pair_")
