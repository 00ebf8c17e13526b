"""The dense retriever: a question tower and a passage tower."""

import copy
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from transformers import initialization

from emdr2_hf._files import StrPath
from emdr2_hf._words import counted
from emdr2_hf.components.poolers import poolers
from emdr2_hf.errors import InputError
from emdr2_hf.index.build import PassageEncoder
from emdr2_hf.modeling import backbones, processing
from emdr2_hf.modeling.base import require_tokenizer
from emdr2_hf.modeling.chunks import encode_in_chunks, mask_lengths
from emdr2_hf.modeling.configuration import EMDR2RetrieverConfig, position_limit
from emdr2_hf.modeling.dropout import cheap_dropout
from emdr2_hf.modeling.fingerprint import text_fingerprint, weights_digest
from emdr2_hf.modeling.lora import add_lora
from emdr2_hf.modeling.processing import PassageLike, TextEncoder, Tokens
from emdr2_hf.modeling.projection import add_projection, load_projection, projection
from emdr2_hf.modeling.saving import SavedModel, load_text_encoder
from emdr2_hf.modeling.sentence_models import SentenceModel, read_sentence_model
from emdr2_hf.outputs import Passage, RetrieverOutput

_TEXTS_AT_ONCE = 512
_DENSE_WEIGHT = 0.25  # over the temperature: for unit vectors, hybrid retrieval starts at BM25 + 5 x cosine


class EMDR2Retriever(SavedModel):
    """Scores a passage for a question by the inner product of their vectors."""

    config_class = EMDR2RetrieverConfig
    base_model_prefix = "retriever"
    main_input_name = "question_input_ids"
    _keys_to_ignore_on_load_unexpected = (r"^reader\.", r"mixture$")

    def __init__(self, config: EMDR2RetrieverConfig, *, _towers: Sequence[Any] = ()) -> None:
        config._check()
        super().__init__(config)
        towers = _towers or [
            _new_tower(sub, config.projections) for sub in (config.question_encoder, config.passage_encoder) if sub
        ]
        self.question_encoder = towers[0]
        if not config.shared_towers:  # a shared tower is one module: an alias could not be saved
            self.passage_encoder = towers[1]
        if config.lexical:
            # The logarithms of the factors by which training has changed the dense and the lexical weight.
            self.mixture = torch.nn.Parameter(torch.zeros(2, dtype=torch.float32, device=towers[0].device))
        self._question_text: TextEncoder | None = None
        self._passage_text: TextEncoder | None = None
        self._digest_before_cast: dict[str, str] = {}
        self.post_init()
        for tower in towers:
            add_lora(tower, config.retriever_lora_rank)

    @classmethod
    def from_backbones(cls, retriever: StrPath | Sequence[StrPath], **keywords: Any) -> Self:
        """Start from an encoder, a (question, passage) pair of them or a saved retriever. Keywords set the config."""
        settings, options = cls._split_keywords(keywords)
        names = [os.fspath(name) for name in ([retriever] if isinstance(retriever, str | os.PathLike) else retriever)]
        if len(names) not in (1, 2) or (len(names) == 2 and settings.get("shared_towers")):
            raise InputError("Name one encoder, or a question encoder and a passage encoder that are not shared.")
        each = backbones.encoder_options(options, len(names))
        if len(names) == 1 and backbones.is_saved_model(names[0], **each[0]):
            return cls._from_saved(names[0], settings, each[0])
        # The weights are cast after loading, so that an index of the same encoder in fp32 is known to fit.
        dtype = None if options.get("dtype") == "auto" else options.get("dtype")
        loaded = [_load_tower(n, o | {"dtype": "float32"} if dtype else o) for n, o in zip(names, each, strict=True)]
        towers, tokenizers, extras = map(list, zip(*loaded, strict=True))
        if (
            towers[0].config.hidden_size != towers[-1].config.hidden_size
            or extras[0].projections != extras[-1].projections
        ):
            raise InputError(
                f"{names[0]} and {names[-1]} give vectors of different widths, or differ in their Dense modules."
            )
        own = {"shared_towers": False, "retriever_max_length": 256} | extras[-1].settings
        own["retriever_max_length"] = min(own["retriever_max_length"], *(position_limit(t.config) for t in towers))
        own["shared_towers"] &= len(names) == 1
        settings = own | settings
        width = extras[0].projections[-1]["width"] if extras[0].projections else towers[0].config.hidden_size
        settings.setdefault("retriever_temperature", 0.05 if settings.get("normalize") else math.sqrt(width))
        if not settings["shared_towers"] and len(towers) == 1:
            towers.append(copy.deepcopy(towers[0]))
        config = EMDR2RetrieverConfig(
            question_encoder=towers[0].config,
            passage_encoder=towers[1].config if len(towers) == 2 else None,
            projections=extras[0].projections or None,
            **backbones.origins(list(zip(names, each, strict=True))),
            **settings,
        )
        model = cls(config, _towers=towers)
        for tower, extra in zip(towers, (extras[0], extras[-1]), strict=False):
            load_projection(tower, extra.weights)  # only now, since post_init draws new ones
        model._question_text, model._passage_text = TextEncoder(tokenizers[0]), TextEncoder(tokenizers[-1])
        if dtype:
            model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
        return model.eval()._warn_on_fp16()

    @property
    def question_tower(self) -> Any:
        return self.question_encoder

    @property
    def passage_tower(self) -> Any:
        """The passage encoder: the same module as `question_tower` while the towers are shared."""
        return self.question_encoder if self.config.shared_towers else self.passage_encoder

    @property
    def question_tokenizer(self) -> Any:
        return require_tokenizer(self._question_text).tokenizer

    @property
    def passage_tokenizer(self) -> Any:
        return require_tokenizer(self._passage_text).tokenizer

    @property
    def score_weights(self) -> Tensor:
        """With `lexical`, the weights of the inner product and of BM25 in a passage's score."""
        if not hasattr(self, "mixture"):
            raise InputError('This retriever is dense only. Give lexical="bm25" to from_backbones or from_pretrained.')
        factors = self.mixture.float().exp()
        return torch.stack([factors[0] * _DENSE_WEIGHT / self.config.retriever_temperature, factors[1]])

    @property
    def _width(self) -> int:
        """Of the vectors."""
        layers = self.config.projections
        return int(layers[-1]["width"] if layers else self.passage_tower.config.hidden_size)

    @property
    def _temperature(self) -> float:
        """What a score is divided by to give the softmax's logit. A hybrid score is the logit itself."""
        return 1.0 if self.config.lexical else float(self.config.retriever_temperature)

    def separate_towers(self) -> None:
        """Give a shared pair a tower each, so that one can be frozen. Scores and indexes stay valid."""
        if self.config.shared_towers:
            self.passage_encoder = copy.deepcopy(self.question_encoder)
            self.config.passage_encoder = self.passage_encoder.config
            self.config.shared_towers = False

    def embed_questions(self, questions: str | Iterable[str]) -> Tensor:
        """fp32 vectors [questions, width], without dropout or gradients."""
        tokens = self._question_tokens(processing.text_list("question", questions))
        limit = self.config.retriever_max_length
        if cut := sum(len(row["input_ids"]) >= limit for row in tokens):
            warnings.warn(
                f"{counted(cut, 'question fills', 'questions fill')} the retriever's {limit} tokens, "
                "and any more are cut off.",
                stacklevel=2,
            )
        return self._embed_tokens(self.question_tower, require_tokenizer(self._question_text), tokens)

    def embed_passages(self, passages: Iterable[PassageLike]) -> Tensor:
        """fp32 vectors [passages, width] for strings, dicts or `Passage`s, without dropout or gradients."""
        listed = processing.as_passages(passages)
        return self._embed_texts([p.title for p in listed], [p.text for p in listed])

    def prepare(self, questions: str | Iterable[str], passages: Sequence[Any]) -> dict[str, Tensor]:
        """The inputs of `forward`, for a list of passages per question."""
        questions = processing.text_list("question", questions)
        groups = processing.passage_groups(passages, len(questions))
        return self._on_device(self._question_inputs(questions) | self._passage_inputs(groups))

    def forward(
        self,
        question_input_ids: Tensor,
        question_attention_mask: Tensor,
        passage_input_ids: Tensor | None = None,
        passage_attention_mask: Tensor | None = None,
        passage_token_type_ids: Tensor | None = None,
        passage_embeddings: Tensor | None = None,
        passage_lexical_scores: Tensor | None = None,
    ) -> RetrieverOutput:
        """Score each question's K passages, given as tokens [questions, K, length] or as vectors.

        A passage whose attention mask is all zero is absent, and scores -inf. With `lexical`, the score also
        weighs `passage_lexical_scores` [questions, K], which are 0 if not given.
        """
        questions = self._embed(
            self.question_tower, input_ids=question_input_ids, attention_mask=question_attention_mask
        )
        if passage_embeddings is None:
            if passage_input_ids is None or passage_attention_mask is None:
                raise InputError("Give passage_input_ids with passage_attention_mask, or passage_embeddings.")
            passage_embeddings = self._embed(
                self.passage_tower,
                input_ids=passage_input_ids,
                attention_mask=passage_attention_mask,
                token_type_ids=passage_token_type_ids,
            )
        # Not a matrix product, which autocast would lower.
        scores = (passage_embeddings.float() * questions[:, None]).sum(-1)
        if self.config.lexical:
            dense, lexical = self.score_weights
            scores = dense * scores + lexical * (0 if passage_lexical_scores is None else passage_lexical_scores)
        if passage_attention_mask is not None:
            scores = scores.masked_fill(~passage_attention_mask.bool().any(-1), -math.inf)
        return RetrieverOutput(scores=scores, question_embeddings=questions, passage_embeddings=passage_embeddings)

    def _embed(self, tower: Any, **given: Tensor | None) -> Tensor:
        """Vectors [..., width] for token tensors [..., length]; zeros for absent texts."""
        shape = given["input_ids"].shape[:-1]  # type: ignore[union-attr]
        inputs = {name: tensor.flatten(0, -2) for name, tensor in given.items() if tensor is not None}
        lengths = mask_lengths(inputs["attention_mask"])
        encode = functools.partial(self._embed_chunk, tower)
        with self._computing():
            vectors = encode_in_chunks(encode, inputs, lengths, tower.config.hidden_size, self.config.low_memory)
        absent = torch.zeros(self._width, device=inputs["input_ids"].device)
        return torch.stack([vectors.get(row, absent) for row in range(len(lengths))]).view(*shape, -1)

    def _embed_chunk(self, tower: Any, inputs: dict[str, Tensor]) -> Tensor:
        with cheap_dropout(tower, inputs["input_ids"].device):
            states = tower(**inputs).last_hidden_state
        # A copy, since a view of the first token would keep every token's state alive.
        vectors = poolers.get(self.config.pooling)(states.float(), inputs["attention_mask"]).clone()
        if layers := projection(tower):
            vectors = layers(vectors.to(tower.dtype)).float()
        return functional.normalize(vectors, dim=-1) if self.config.normalize else vectors

    def _embed_tokens(self, tower: Any, encoder: TextEncoder, tokens: list[Tokens]) -> Tensor:
        parts = [torch.empty(0, self._width, device=self.device)]
        with self._inference():
            for start in range(0, len(tokens), _TEXTS_AT_ONCE):
                batch = self._on_device(encoder.pad([tokens[start : start + _TEXTS_AT_ONCE]]))
                parts.append(self._embed(tower, **batch)[0])
        return torch.cat(parts)

    def _embed_texts(self, titles: list[str], texts: list[str]) -> Tensor:
        encoder = require_tokenizer(self._passage_text)
        tokens = processing.retriever_passage_tokens(encoder, self.config, titles, texts) if texts else []
        return self._embed_tokens(self.passage_tower, encoder, tokens)

    def _question_tokens(self, questions: list[str]) -> list[Tokens]:
        encoder = require_tokenizer(self._question_text)
        texts = [self.config.question_prefix + encoder.literal(question) for question in questions]
        rows = processing.retriever_tokens(encoder, self.config, texts) if texts else []
        return [{"input_ids": row["input_ids"]} for row in rows]

    def _question_inputs(self, questions: list[str]) -> dict[str, Tensor]:
        padded = require_tokenizer(self._question_text).pad([self._question_tokens(questions)], "question_")
        return {name: tensor[0] for name, tensor in padded.items()}

    def _passage_inputs(self, groups: list[list[Passage]]) -> dict[str, Tensor]:
        encoder, config = require_tokenizer(self._passage_text), self.config
        settings = (config.passage_format, config.passage_prefix, config.lowercase, config.retriever_max_length)

        def tokenize(keys: list[tuple[str, str, Any]]) -> list[Tokens]:
            return processing.retriever_passage_tokens(encoder, config, [k[0] for k in keys], [k[1] for k in keys])

        rows = [encoder.remembered([(p.title, p.text, settings) for p in group], tokenize) for group in groups]
        return encoder.pad(rows, "passage_")

    def _fingerprint(self, *, as_loaded: bool = True) -> dict[str, Any]:
        """What the passage vectors depend on. `as_loaded` looks through a cast of the weights."""
        digest = weights_digest(self.passage_tower)
        weights = self._digest_before_cast.get(digest, digest) if as_loaded else digest
        return {"weights": weights} | text_fingerprint(require_tokenizer(self._passage_text), self.config)

    def _differences(self, fingerprint: dict[str, Any]) -> list[str]:
        """In what the encoder with that fingerprint differs from this one. A cast of the weights is no difference."""
        own = self._fingerprint(as_loaded=False)
        if fingerprint.get("weights") == self._digest_before_cast.get(own["weights"], ""):
            del own["weights"]
        return [key for key, value in own.items() if fingerprint.get(key) != value]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and their like all come here. After a cast, the indexes of the weights before it still fit."""
        weight = next(self.passage_tower.parameters())
        probe = fn(weight.new_empty(0))
        casts = probe.dtype != weight.dtype and not (weight.is_meta or probe.is_meta)
        before = weights_digest(self.passage_tower) if casts else None
        super()._apply(fn, recurse)
        if before:
            self._digest_before_cast[weights_digest(self.passage_tower)] = self._digest_before_cast.get(before, before)
        return self

    def _passage_encoder(self) -> PassageEncoder:
        return PassageEncoder(
            embed=lambda titles, texts: self._embed_texts(titles, texts).cpu().numpy(),
            width=self._width,
            fingerprint=self._fingerprint(),
        )

    def _init_weights(self, module: torch.nn.Module) -> None:
        if module is self and self.config.lexical:
            initialization.zeros_(self.mixture)

    def _adaptable(self) -> dict[str, list[Any]]:
        return {"retriever_lora_rank": list(dict.fromkeys([self.question_tower, self.passage_tower]))}

    def _load_extras(self, folder: Path) -> None:
        self._question_text = self._passage_text = load_text_encoder(folder / "question_tokenizer")
        if not self.config.shared_towers:
            self._passage_text = load_text_encoder(folder / "passage_tokenizer")
        saved = self.config.passage_tower_digest
        if saved and f"torch.{saved.partition(':')[0]}" != str(self.passage_tower.dtype):
            self._digest_before_cast = {weights_digest(self.passage_tower): saved}

    def _save_extras(self, folder: Path) -> None:
        self.config._check()
        self.config.dtype = self.dtype
        self.config.passage_tower_digest = weights_digest(self.passage_tower)
        self.question_tokenizer.save_pretrained(folder / "question_tokenizer")
        if not self.config.shared_towers:
            self.passage_tokenizer.save_pretrained(folder / "passage_tokenizer")


def _new_tower(config: Any, projections: list[dict[str, Any]] | None) -> Any:
    auto, arguments = backbones.encoder_class(config)
    tower = auto.from_config(config, trust_remote_code=False, **arguments)
    add_projection(tower, projections)
    return tower


def _load_tower(name: str, options: dict[str, Any]) -> tuple[Any, Any, SentenceModel]:
    tower, tokenizer = backbones.load_encoder(name, **options)
    sentence_model = read_sentence_model(name, tokenizer, options)
    add_projection(tower, sentence_model.projections)
    return tower, tokenizer, sentence_model
