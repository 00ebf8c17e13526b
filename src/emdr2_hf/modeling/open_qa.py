"""The retriever and the reader as one model."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self, overload

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from emdr2_hf._files import StrPath
from emdr2_hf.components.objectives import ObjectiveInput, objectives
from emdr2_hf.errors import InputError, require_count
from emdr2_hf.modeling.configuration import EMDR2Config, require_mass
from emdr2_hf.modeling.indexed import IndexedModel
from emdr2_hf.modeling.processing import IGNORED_LABEL, passage_groups, text_list
from emdr2_hf.modeling.reader import EMDR2FiDReader, token_log_probs
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.outputs import Answer, OpenQAOutput, Passage

TopK = int | Sequence[int] | None
_PASSAGES_AT_ONCE = 128


class EMDR2ForOpenQA(IndexedModel):
    """Answers questions from an index of passages, and learns to retrieve and to read from answers alone."""

    config_class = EMDR2Config
    reader: EMDR2FiDReader

    def __init__(self, config: EMDR2Config, *, _parts: tuple[EMDR2Retriever, EMDR2FiDReader] | None = None) -> None:
        config._check(objective=False)  # a model that only answers does not need its objective's plug-in
        super().__init__(config)
        self.retriever, self.reader = _parts or (
            EMDR2Retriever._from_config(config.retriever),
            EMDR2FiDReader._from_config(config.reader),
        )
        self.post_init()

    @classmethod
    def from_backbones(cls, retriever: StrPath | Sequence[StrPath], reader: StrPath, **keywords: Any) -> Self:
        """Start from an encoder, or a (question, passage) pair of encoders, and a seq2seq model.

        Further keywords set the config, and an unknown one is an error.
        """
        settings, options = cls._split_keywords(keywords)
        objectives.get(settings.get("objective", "emdr2"))

        def own(part: Any) -> dict[str, Any]:
            return options | {key: value for key, value in settings.items() if key in part.config_class.settings}

        parts = (
            EMDR2Retriever.from_backbones(retriever, **own(EMDR2Retriever)),
            EMDR2FiDReader.from_backbones(reader, **own(EMDR2FiDReader)),
        )
        return cls(EMDR2Config(retriever=parts[0].config, reader=parts[1].config, **settings), _parts=parts).eval()

    @property
    def generation_config(self) -> GenerationConfig:
        """The reader's defaults for `generate` and `answer`, saved with the model."""
        return self.reader.generation_config

    @generation_config.setter
    def generation_config(self, value: GenerationConfig) -> None:
        self.reader.generation_config = value

    @overload
    def retrieve(self, questions: str, top_k: TopK = None) -> list[Passage]: ...
    @overload
    def retrieve(self, questions: Iterable[str], top_k: TopK = None) -> list[list[Passage]]: ...

    def retrieve(self, questions: str | Iterable[str], top_k: TopK = None) -> Any:
        """The best passages for a question, best first, or for each of a list. `top_k` may differ per question."""
        groups, _ = self._search(text_list("question", questions), top_k)
        return groups[0] if isinstance(questions, str) else groups

    @overload
    def answer(self, questions: str, top_k: TopK = None, **options: Any) -> Answer: ...
    @overload
    def answer(self, questions: Iterable[str], top_k: TopK = None, **options: Any) -> list[Answer]: ...

    def answer(  # type: ignore[misc]
        self,
        questions: str | Iterable[str],
        top_k: TopK = None,
        *,
        passages: Sequence[Any] | None = None,
        passage_mass: float | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Answer a question, or each of a list.

        Args:
            top_k: how many passages to retrieve, for all questions or for each.
            passages: read these and not the index: strings, dicts or `Passage`s, or a list of them per question.
            passage_mass: below 1, read only the best passages that hold this share of the retriever's probability.
            batch_size: questions read at once.
            options: those of transformers' `generate`, such as `num_beams` or `do_sample`.
        """
        texts = text_list("question", questions)
        mass = self.config.passage_mass if passage_mass is None else passage_mass
        require_mass(mass)
        if not texts:
            return []
        groups = [self._most_probable(group, mass) for group in self._gather(texts, top_k, passages)]
        size = max(1, _PASSAGES_AT_ONCE // max(map(len, groups))) if batch_size is None else batch_size
        require_count("batch_size", size)
        answers = []
        for start in range(0, len(texts), size):
            part = groups[start : start + size]
            batch = self.reader.prepare(texts[start : start + size], part)
            found = self.reader._answer(batch, self._log_prior(given_scores(part), batch["attention_mask"]), **options)
            answers += [Answer(text=t, score=s, passages=list(g)) for (t, s), g in zip(found, part, strict=True)]
        return answers[0] if isinstance(questions, str) else answers

    def prepare(
        self,
        questions: str | Iterable[str],
        answers: str | Iterable[str] | None = None,
        top_k: TopK = None,
        *,
        passages: Sequence[Any] | None = None,
    ) -> dict[str, Tensor]:
        """Retrieve and tokenise: the inputs of `generate` or, with one answer per question, of `forward`."""
        texts = text_list("question", questions)
        if not texts:
            raise InputError("prepare() needs at least one question.")
        groups = self._gather(texts, top_k, passages)
        batch = self.reader.prepare(texts, groups, answers)
        if answers is None:
            return batch | self._on_device({"passage_scores": given_scores(groups)})
        return batch | self.retriever.prepare(texts, groups)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor | None = None,
        passage_scores: Tensor | None = None,
        num_questions: int | None = None,
        num_answer_tokens: int | None = None,
        **retriever_inputs: Tensor,
    ) -> OpenQAOutput:
        """The losses for a batch from `prepare`.

        The retriever scores the passages again, with gradients. With `passage_scores` in place of its inputs it
        does not run, and its loss is 0. When the batch is part of a larger one, give that one's `num_questions`
        and `num_answer_tokens`, and the parts' losses add up to its loss.
        """
        objective = objectives.get(self.config.objective)
        log_prior = self._retrieval_log_probs(attention_mask, passage_scores, retriever_inputs)
        if labels is None:
            raise InputError("forward needs labels: give prepare() the answers. To answer, call generate or answer.")
        evidence = self.reader._encode(input_ids, attention_mask, log_prior)
        answer_mask = labels != IGNORED_LABEL
        tokens = answer_mask.sum() if num_answer_tokens is None else num_answer_tokens

        logits, likelihoods = None, None
        reader_loss = retriever_loss = log_prior.new_zeros(())
        trains_reader = "passage_likelihoods_with_grad" in objective.needs
        if retriever_inputs or trains_reader:
            if trains_reader or "passage_likelihoods" in objective.needs:
                with torch.set_grad_enabled(trains_reader and torch.is_grad_enabled()):
                    likelihoods = self.reader._passage_log_likelihoods(evidence, labels)
            batch = ObjectiveInput(
                retrieval_log_probs=log_prior,
                passage_mask=attention_mask.bool().any(-1),
                answer_mask=answer_mask,
                _token_log_probs=likelihoods,
                _num_questions=len(labels) if num_questions is None else num_questions,
                _num_answer_tokens=tokens,
            )
            retriever_loss = objective.function(batch)
        if "fused_loss" in objective.needs:
            logits = self.reader._fused_logits(evidence, labels)
            reader_loss = -token_log_probs(logits, labels).sum() / tokens
        return OpenQAOutput(
            loss=reader_loss + retriever_loss,
            reader_loss=reader_loss,
            retriever_loss=retriever_loss,
            logits=logits,
            retrieval_log_probs=log_prior,
        )

    def generate(
        self, input_ids: Tensor, attention_mask: Tensor, passage_scores: Tensor | None = None, **options: Any
    ) -> Any:
        """Token ids of the answers for a batch from `prepare`. Options are those of transformers' `generate`."""
        retriever_inputs = {k: options.pop(k) for k in list(options) if k.startswith(("question_", "passage_"))}
        with self._inference():
            log_prior = self._retrieval_log_probs(attention_mask, passage_scores, retriever_inputs)
        return self.reader.generate(input_ids, attention_mask, log_prior, **options)

    def _search(self, questions: list[str], top_k: TopK) -> tuple[list[list[Passage]], list[list[int]]]:
        """Each question's passages, and their rows in the index."""
        index, depths = (
            self._require_index(),
            self._depths(self.config.top_k if top_k is None else top_k, len(questions)),
        )
        hits = index._search_rows(self.retriever.embed_questions(questions), max(depths, default=1))
        hits = [(rows[:k], scores[:k]) for (rows, scores), k in zip(hits, depths, strict=True)]
        return [index._fetch(*hit) for hit in hits], [rows for rows, _ in hits]

    def _gather(self, questions: list[str], top_k: TopK, passages: Sequence[Any] | None) -> list[list[Passage]]:
        if passages is None:
            groups, _ = self._search(questions, top_k)
            if not all(groups):
                raise InputError("The approximate index found no passage for a question. Raise its nprobe.")
            return groups
        groups = passage_groups(passages, len(questions))
        if top_k is None:
            return groups
        return [group[:k] for group, k in zip(groups, self._depths(top_k, len(questions)), strict=True)]

    @staticmethod
    def _depths(top_k: Any, questions: int) -> list[int]:
        depths = list(top_k) if isinstance(top_k, Iterable) and not isinstance(top_k, str) else [top_k] * questions
        if len(depths) != questions:
            raise InputError(f"Got {questions} questions but {len(depths)} values of top_k.")
        for depth in depths:
            require_count("top_k", depth)
        return [int(depth) for depth in depths]

    def _log_prior(self, scores: Tensor, attention_mask: Tensor) -> Tensor:
        logits = scores.to(attention_mask.device).float() / self.config.retriever_temperature
        return logits.masked_fill(~attention_mask.bool().any(-1), -math.inf).log_softmax(-1)

    def _retrieval_log_probs(self, mask: Tensor, scores: Tensor | None, retriever_inputs: dict[str, Tensor]) -> Tensor:
        if retriever_inputs:
            scores = self.retriever(**retriever_inputs).scores
        return self._log_prior(mask.new_zeros(mask.shape[:2]) if scores is None else scores, mask)

    def _most_probable(self, passages: list[Passage], mass: float) -> list[Passage]:
        """The fewest passages that hold `mass` of the retriever's probability, in their order."""
        if mass >= 1 or passages[0].score is None:
            return passages
        logits = given_scores([passages])[0].double() / self.config.retriever_temperature
        ranked = logits.softmax(0).sort(descending=True, stable=True)
        needed = ranked.indices[ranked.values.cumsum(0) - ranked.values < mass]
        return [passages[row] for row in sorted(needed.tolist())]

    def _base_models(self) -> list[str]:
        return self.retriever._base_models() + self.reader._base_models()

    def _extra_patterns(self) -> list[str]:
        return [*self.retriever._extra_patterns(), *self.reader._extra_patterns()]

    def _load_extras(self, folder: Path) -> None:
        self.retriever._load_extras(folder)
        self.reader._load_extras(folder)

    def _save_extras(
        self, folder: Path, with_index: bool | None = None, warn_stale: bool = True, **extras: Any
    ) -> None:
        self.config._check(objective=False)
        self.retriever._save_extras(folder)
        self.reader._save_extras(folder)
        super()._save_extras(folder, with_index, warn_stale)


def given_scores(groups: list[list[Passage]]) -> Tensor:
    """The passages' own scores, [questions, K]. Passages without scores get equal ones, hence a uniform prior."""
    for group in groups:
        scores = [passage.score for passage in group if passage.score is not None]
        if len(scores) not in (0, len(group)) or not all(map(math.isfinite, scores)):
            raise InputError("Give a finite score for all of a question's passages, or for none.")
    return pad_sequence([torch.tensor([p.score or 0.0 for p in group]) for group in groups], batch_first=True)
