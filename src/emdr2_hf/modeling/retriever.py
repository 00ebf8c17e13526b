"""The retriever: a question tower, a passage tower, further terms, and perhaps a re-ranker."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional
from transformers import (
    AutoModelForSequenceClassification,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    initialization,
)
from transformers.utils import ModelOutput

from emdr2_hf.backbones.chunks import Texts, unpacked
from emdr2_hf.backbones.dropout import cheap_dropout
from emdr2_hf.backbones.layers import add_lora, poolers, projection
from emdr2_hf.backbones.loading import part_options, sort_keywords
from emdr2_hf.core.devices import encoding, inference, on_device
from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.validation import require_known
from emdr2_hf.core.words import counted
from emdr2_hf.modeling.base import EMDR2PreTrainedModel
from emdr2_hf.modeling.configuration import EMDR2RetrieverConfig, vector_width
from emdr2_hf.modeling.loading import assemble_retriever, attach_reranker, new_tower
from emdr2_hf.modeling.parts import noting_a_cast, require_consistent
from emdr2_hf.processing.inputs import Batch, Example, PassageLike, as_passages, passage_groups, text_list
from emdr2_hf.processing.tokens import RetrieverProcessor, TextEncoder, Tokens, pair_batch, retriever_batch, term_input
from emdr2_hf.ranking.terms import (
    Dense,
    Lexical,
    Reranker,
    add_weight_parameters,
    plain_weights,
    terms_of,
    total_score,
    weights_of,
)
from emdr2_hf.storage.files import StrPath


@dataclass
class RetrieverOutput(ModelOutput):
    """Scores [questions, K], question vectors [questions, width] and passage vectors [questions, K, width].

    `first_stage_scores` leave out the re-ranker's term, if there is one, and give the weights no gradient.
    """

    scores: Tensor | None = None
    question_embeddings: Tensor | None = None
    passage_embeddings: Tensor | None = None
    first_stage_scores: Tensor | None = None


_TEXTS_AT_ONCE = 512
_PAIR_INPUTS = [f"passage_pair_{name}" for name in ("input_ids", "attention_mask", "token_type_ids")]


class EMDR2Retriever(EMDR2PreTrainedModel):
    """Scores a passage for a question by the inner product of their vectors, plus any further weighted terms."""

    config_class = EMDR2RetrieverConfig
    base_model_prefix = "retriever"
    main_input_name = "question_input_ids"
    _keys_to_ignore_on_load_unexpected = (r"^reader\.", r"^span_reader\.", r"mixture$", r"term_factors\.")

    def __init__(self, config: EMDR2RetrieverConfig, *, _towers: Sequence[PreTrainedModel] = ()) -> None:
        require_consistent(config)
        super().__init__(config)
        self.processor = RetrieverProcessor(self.config)
        towers = _towers or [
            new_tower(sub, config.projections) for sub in (config.question_encoder, config.passage_encoder) if sub
        ]
        self.question_encoder = towers[0]
        if not config.shared_towers:  # a shared tower is one module: an alias could not be saved
            self.passage_encoder = towers[1]
        self.reranker = config.cross_encoder and AutoModelForSequenceClassification.from_config(
            config.cross_encoder, trust_remote_code=False
        )
        self.term_factors = torch.nn.ParameterDict()
        add_weight_parameters(self, towers[0].device)
        self.post_init()
        for tower in towers:
            add_lora(tower, config.retriever_lora_rank)
        if self.reranker:
            add_lora(self.reranker, config.reranker_lora_rank)

    @classmethod
    def from_backbones(
        cls, retriever: StrPath | Sequence[StrPath], *, reranker: StrPath | None = None, **keywords: Any
    ) -> Self:
        """Start from pre-trained weights.

        Args:
            retriever: an encoder, a (question, passage) pair of encoders, or a saved retriever.
            reranker: a cross-encoder, whose logit becomes a further term for the best `rerank_top_k` passages.
            **keywords: settings of the config, and transformers' loading options.

        Returns:
            The retriever, in evaluation mode.

        Example:
            >>> retriever = EMDR2Retriever.from_backbones("sentence-transformers/all-MiniLM-L6-v2")
        """
        settings, options = sort_keywords(keywords, EMDR2RetrieverConfig.settings)
        model = assemble_retriever(cls, retriever, settings | part_options(options, "retriever"))
        if reranker:
            attach_reranker(model, reranker, part_options(options, "reranker"))
        return model

    def forward(
        self,
        question_input_ids: Tensor,
        question_attention_mask: Tensor,
        passage_input_ids: Tensor | None = None,
        passage_attention_mask: Tensor | None = None,
        passage_token_type_ids: Tensor | None = None,
        passage_embeddings: Tensor | None = None,
        **further: Tensor,
    ) -> RetrieverOutput:
        """Score each question's K passages, with gradients.

        Args:
            question_input_ids: [questions, length].
            question_attention_mask: [questions, length].
            passage_input_ids: [questions, K, length].
            passage_attention_mask: [questions, K, length]. A passage whose mask is all zero is absent, and scores -inf.
            passage_token_type_ids: [questions, K, length], if the tokenizer gives them.
            passage_embeddings: [questions, K, width], in place of the passages' tokens.
            **further: what `prepare` adds: each other term as the search found it, such as `passage_term_bm25`,
                and the re-ranker's tokens, whose names begin with `passage_pair_`. A missing term counts as 0.

        Returns:
            The `scores`, `question_embeddings` and `passage_embeddings`.

        Example:
            >>> inputs = model.retriever.prepare("Who approves refunds?", ["The duty manager does."])
            >>> scores = model.retriever(**inputs).scores
        """
        questions = self._embed(self.question_tower, question_input_ids, question_attention_mask)
        if passage_embeddings is None:
            if passage_input_ids is None or passage_attention_mask is None:
                raise InputError("Give passage_input_ids with passage_attention_mask, or passage_embeddings.")
            passage_embeddings = self._embed(
                self.passage_tower, passage_input_ids, passage_attention_mask, passage_token_type_ids
            )
        weights = weights_of(self)
        values = {name: further.pop(term_input(name)) for name in weights if term_input(name) in further}
        # The inner product, written so that autocast does not lower its precision.
        values[Dense.name] = (passage_embeddings.float() * questions[:, None]).sum(-1)
        if further:
            values[Reranker.name] = self._pair_scores(further, values.get(Reranker.name))
        scores = total_score(values, weights)
        first_stage = self._first_stage_scores(values, weights) if Reranker.name in values else None
        if passage_attention_mask is not None:
            scores = scores.masked_fill(~passage_attention_mask.bool().any(-1), -math.inf)
        return RetrieverOutput(scores, questions, passage_embeddings, first_stage)

    def prepare(self, questions: str | Iterable[str], passages: Sequence[Any]) -> dict[str, Tensor]:
        """Tokenise questions and their passages.

        Args:
            questions: one question or several.
            passages: a list of strings, dicts or `Passage`s for all the questions, or one such list for each.

        Returns:
            The inputs of `forward`, on the model's device.

        Example:
            >>> inputs = model.retriever.prepare("Who approves refunds?", ["The duty manager does."])
        """
        texts = text_list("question", questions)
        examples = list(map(Example, texts, passage_groups(passages, len(texts))))
        return on_device(retriever_batch(self.processor, examples), self.device)

    def embed_questions(self, questions: str | Iterable[str]) -> Tensor:
        """Embed questions, without dropout or gradients.

        Args:
            questions: one question or several.

        Returns:
            fp32 vectors, [questions, width].

        Example:
            >>> vectors = model.retriever.embed_questions(["Who approves refunds?"])
        """
        tokens = self.processor.question_tokens(text_list("question", questions))
        limit = self.processor.passage_limit
        cut = sum(len(row["input_ids"]) >= limit for row in tokens)
        if cut:
            share = counted(cut, "question fills", "questions fill")
            warn(f"{share} the retriever's {limit} tokens, and any more are cut off.")
        return self._embed_tokens(self.question_tower, self.processor.questions, tokens)

    def embed_passages(self, passages: Iterable[PassageLike]) -> Tensor:
        """Embed passages, without dropout or gradients.

        Args:
            passages: strings, `Passage`s, or dicts with a `text` and perhaps a `title`.

        Returns:
            fp32 vectors, [passages, width].

        Example:
            >>> vectors = model.retriever.embed_passages([{"title": "Refunds", "text": "Ask the duty manager."}])
        """
        listed = as_passages(passages)
        tokens = self.processor.passage_tokens([p.title for p in listed], [p.text for p in listed])
        return self._embed_tokens(self.passage_tower, self.processor.passages, tokens)

    def rerank(self, questions: str | Iterable[str], passages: Sequence[Any]) -> Tensor:
        """Score passages by the re-ranker alone, without dropout or gradients.

        Args:
            questions: one question or several.
            passages: as in `prepare`.

        Returns:
            Its raw logits in fp32, [questions, K]; -inf where a question has no k-th passage.

        Example:
            >>> retriever = EMDR2ForOpenQA.from_preset("small").retriever
            >>> logits = retriever.rerank("Who approves refunds?", ["The duty manager does.", "We open at nine."])
        """
        if self.reranker is None:
            raise InputError("This retriever has no re-ranker. Give reranker=... to from_backbones or from_pretrained.")
        texts = text_list("question", questions)
        batch = pair_batch(self.processor, list(map(Example, texts, passage_groups(passages, len(texts)))))
        with inference(self):
            return self._pair_scores(on_device(batch, self.device), -math.inf)

    def separate_towers(self) -> None:
        """Give a shared pair a tower each, so that one can be frozen. Scores and indexes stay valid."""
        if self.config.shared_towers:
            self.passage_encoder = copy.deepcopy(self.question_encoder)
            self.config.passage_encoder = self.passage_encoder.config
            self.config.shared_towers = False

    @property
    def question_tower(self) -> PreTrainedModel:
        """The question encoder."""
        return self.question_encoder

    @property
    def passage_tower(self) -> PreTrainedModel:
        """The passage encoder: the same module as `question_tower` while the towers are shared."""
        return self.question_encoder if self.config.shared_towers else self.passage_encoder

    @property
    def question_tokenizer(self) -> PreTrainedTokenizerBase:
        """The question encoder's."""
        return self.processor.questions.tokenizer

    @property
    def passage_tokenizer(self) -> PreTrainedTokenizerBase:
        """The passage encoder's."""
        return self.processor.passages.tokenizer

    @property
    def score_weights(self) -> Tensor:
        """With `lexical`, the weights of the inner product and of BM25 in a passage's score."""
        if not self.config.lexical:
            raise InputError('This retriever has no BM25. Give lexical="bm25" to from_backbones or from_pretrained.')
        weights = weights_of(self)
        return torch.stack([weights[Dense.name], weights[Lexical.name]])

    @property
    def term_weights(self) -> dict[str, float]:
        """The weight of each term in a passage's score, as it is now. The names are those of `Passage.scores`."""
        return plain_weights(self)

    def _first_stage_scores(self, values: dict[str, Tensor], weights: dict[str, Tensor]) -> Tensor:
        """So that the towers learn to rank by themselves. The weights are learned for the whole sum alone."""
        fixed = {term.name: weights[term.name].detach() for term in terms_of(self.config) if not term.reranks}
        return total_score(values, fixed)

    def _pair_scores(self, pairs: dict[str, Tensor], absent: Tensor | float | None) -> Tensor:
        """The re-ranker's logits for token tensors [questions, K, length], and `absent` where there is no pair."""
        for name in pairs:
            require_known("input", name, _PAIR_INPUTS if self.reranker else ())
        inputs = {name.removeprefix("passage_pair_"): tensor for name, tensor in pairs.items()}
        logits = self._encode(self.reranker, self._score_chunk, inputs, 1)[..., 0]
        return logits if absent is None else logits.where(inputs["attention_mask"].bool().any(-1), absent)

    def _embed(
        self, tower: PreTrainedModel, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        inputs = {name: tensor for name, tensor in given.items() if tensor is not None}
        return self._encode(tower, self._embed_chunk, inputs, vector_width(self.config))

    def _encode(self, module: PreTrainedModel, run: Callable[..., Tensor], inputs: Batch, width: int) -> Tensor:
        """Vectors [..., width] for token tensors [..., length]; zeros for absent texts."""
        encoder = functools.partial(run, module)
        texts = Texts(lambda: encoder, inputs, module.config.hidden_size, low_memory=self.config.low_memory)
        with encoding(self.device, self.run_precision or self.config.precision):
            vectors = texts.encode() if texts.lengths.any() else torch.zeros(0, width)
        return unpacked(vectors.to(texts.device), texts.lengths.reshape(inputs["input_ids"].shape[:-1]) > 0)

    def _score_chunk(self, reranker: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
        with cheap_dropout(reranker, inputs["input_ids"].device):
            logits: Tensor = reranker(**inputs).logits
        return logits[:, :1].float()

    def _embed_chunk(self, tower: PreTrainedModel, inputs: dict[str, Tensor]) -> Tensor:
        with cheap_dropout(tower, inputs["input_ids"].device):
            states = tower(**inputs).last_hidden_state
        # A copy, since a view of the first token would keep every token's state alive.
        vectors = poolers.get(self.config.pooling)(states.float(), inputs["attention_mask"]).clone()
        layers = projection(tower)
        if layers:
            vectors = layers(vectors.to(tower.dtype)).float()
        return functional.normalize(vectors, dim=-1) if self.config.normalize else vectors

    def _embed_tokens(self, tower: PreTrainedModel, encoder: TextEncoder, tokens: list[Tokens]) -> Tensor:
        parts = [torch.empty(0, vector_width(self.config), device=self.device)]
        with inference(self):
            for start in range(0, len(tokens), _TEXTS_AT_ONCE):
                batch = on_device(encoder.pad([tokens[start : start + _TEXTS_AT_ONCE]]), self.device)
                parts.append(self._embed(tower, **batch)[0])
        return torch.cat(parts)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with noting_a_cast(self, fn):  # `to`, `half` and their like all come here
            super()._apply(fn, recurse)
        return self

    def _init_weights(self, module: torch.nn.Module) -> None:
        if module in (self, self.term_factors):
            for factor in module.parameters(recurse=False):
                initialization.zeros_(factor)
