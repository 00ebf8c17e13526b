"""The retriever and the reader as one model."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self, overload

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from emdr2_hf._files import StrPath
from emdr2_hf._words import counted
from emdr2_hf.components.objectives import ObjectiveInput, objectives
from emdr2_hf.data.questions import load_questions
from emdr2_hf.errors import InputError, require_count
from emdr2_hf.modeling.answers import make_answers
from emdr2_hf.modeling.backbones import part_options
from emdr2_hf.modeling.configuration import EMDR2Config, require_mass, require_min_score, require_top_k
from emdr2_hf.modeling.devices import without_gradients
from emdr2_hf.modeling.evidence import token_log_probs
from emdr2_hf.modeling.indexed import IndexedModel
from emdr2_hf.modeling.lengths import Gauge, gauges, report_cut, report_long_answers
from emdr2_hf.modeling.processing import IGNORED_LABEL, passage_groups, text_list
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.modeling.reader_inputs import NO_PASSAGE
from emdr2_hf.modeling.retrieval import Hits, Retrieval
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.outputs import Answer, OpenQAOutput, Passage

TopK = int | Sequence[int] | None
Where = Mapping[str, Any] | None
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
        # transformers looks for these anywhere in a weight's name: T5's "wo" would keep BERT's word_embeddings in fp32.
        self._keep_in_fp32_modules = {
            f"{name}.*{pattern}" for name, part in self.named_children() for pattern in part._keep_in_fp32_modules or ()
        }

    @classmethod
    def from_backbones(cls, retriever: StrPath | Sequence[StrPath], reader: StrPath, **keywords: Any) -> Self:
        """Start from an encoder, or a (question, passage) pair of encoders, and a seq2seq model.

        Further keywords set the config, and an unknown one is an error. The loading options of transformers, such as
        `revision`, `subfolder` and `device_map`, apply to every backbone. To tell the parts apart, give a dict such
        as `{"retriever": "v2", "reader": "main"}`.
        """
        settings, options = cls._split_keywords(keywords)
        objectives.get(settings.get("objective", "emdr2"))

        def own(part: Any) -> dict[str, Any]:
            return part_options(options, part.base_model_prefix) | {
                key: value for key, value in settings.items() if key in part.config_class.settings
            }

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
    def retrieve(self, questions: str, top_k: TopK = None, *, where: Where = None) -> list[Passage]: ...  # type: ignore[overload-overlap]
    @overload
    def retrieve(self, questions: Iterable[str], top_k: TopK = None, *, where: Where = None) -> list[list[Passage]]: ...

    def retrieve(self, questions: str | Iterable[str], top_k: TopK = None, *, where: Where = None) -> Any:
        """The best passages for a question, best first, or for each of a list.

        `top_k` may differ per question. `where` maps columns of the passages to the value, or values, to keep.
        """
        texts, retrieval = text_list("question", questions), self._retrieval()
        groups = [retrieval.passages(hits) for hits in retrieval.find(texts, self._depths(top_k, len(texts)), where)]
        return groups[0] if isinstance(questions, str) else groups

    @overload
    def answer(self, questions: str, top_k: TopK = None, **options: Any) -> Answer: ...
    @overload
    def answer(self, questions: Iterable[str], top_k: TopK = None, **options: Any) -> list[Answer]: ...

    def answer(
        self,
        questions: str | Iterable[str],
        top_k: TopK = None,
        *,
        passages: Sequence[Any] | None = None,
        where: Where = None,
        passage_mass: float | None = None,
        min_score: float | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> Any:
        """Answer a question, or each of a list.

        Args:
            top_k: how many passages to retrieve, for all questions or for each. 0 answers closed-book.
            passages: read these and not the index: strings, dicts or `Passage`s, or a list of them per question.
            where: retrieve only the passages whose columns have these values.
            passage_mass: below 1, read only the best passages that hold this share of the retriever's probability.
            min_score: decline, with `text=None`, when the answer's log-probability is lower.
            batch_size: questions read at once.
            options: `decoding`, and those of transformers' `generate`, such as `num_beams` or `do_sample`.
        """
        texts = text_list("question", questions)
        mass = self.config.passage_mass if passage_mass is None else passage_mass
        floor = self.config.min_score if min_score is None else min_score
        require_mass(mass)
        require_min_score(floor)
        if not texts:
            return []
        groups = [self._most_probable(group, mass) for group in self._gather(texts, top_k, passages, where)[0]]
        size = max(1, _PASSAGES_AT_ONCE // max(map(len, groups))) if batch_size is None else batch_size
        require_count("batch_size", size)
        if passages is not None:  # those of an index were reported when it was built
            report_cut(self.reader, texts, groups)
        answers = []
        for start in range(0, len(texts), size):
            part = groups[start : start + size]
            batch = self.reader._on_device(self.reader._inputs(texts[start : start + size], part))
            log_prior = self._log_prior(given_scores(part), batch["attention_mask"])
            decoded = self.reader._decode(batch["input_ids"], batch["attention_mask"], log_prior, **options)
            answers += make_answers(decoded, part, self.reader.tokenizer, floor)
        return answers[0] if isinstance(questions, str) else answers

    def prepare(
        self,
        questions: str | Iterable[str] | list[Mapping[str, Any]],
        answers: str | Iterable[str] | None = None,
        top_k: TopK = None,
        *,
        passages: Sequence[Any] | None = None,
        where: Where = None,
    ) -> dict[str, Tensor]:
        """Retrieve and tokenise: the inputs of `generate` or, with one answer per question, of `forward`.

        As a data loader's collator it takes a list of rows, as `load_questions` does, and gives tensors on the CPU.
        A row's answer is its `target`, or else its first one.
        """
        if answers is None and isinstance(questions, list) and questions and isinstance(questions[0], Mapping):
            rows = load_questions(questions).to_list()
            gold = [row.get("target") or row["answers"][0] for row in rows]
            batch = self.prepare([row["question"] for row in rows], gold, top_k, passages=passages, where=where)
            return {name: tensor.cpu() for name, tensor in batch.items()}
        texts = text_list("question", questions)
        if not texts:
            raise InputError("prepare() needs at least one question.")
        groups, hits = self._gather(texts, top_k, passages, where)
        if answers is not None:
            answers = text_list("answer", answers)
            report_long_answers(self.reader, answers)
        scored = answers is not None and not all(group[0] is NO_PASSAGE for group in groups)
        batch = self._reader_batch(texts, groups, answers, scored)
        if passages is not None:
            report_cut(self.reader, texts, groups)
        if not scored:
            return batch | self._on_device({"passage_scores": given_scores(groups)})
        return batch | self.retriever.prepare(texts, groups) | self._lexical_inputs(hits)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor | None = None,
        passage_scores: Tensor | None = None,
        single_input_ids: Tensor | None = None,
        single_attention_mask: Tensor | None = None,
        num_questions: int | None = None,
        num_answer_tokens: int | None = None,
        **retriever_inputs: Tensor,
    ) -> OpenQAOutput:
        """The losses for a batch from `prepare`.

        The retriever scores the passages again, with gradients. With `passage_scores` in place of its inputs it
        does not run, and its loss is 0. The `single_` inputs, if given, are what each passage is judged by alone.
        When the batch is part of a larger one, give that one's `num_questions` and `num_answer_tokens`, and the
        parts' losses add up to its loss.
        """
        objective = objectives.get(self.config.objective)
        log_prior = self._retrieval_log_probs(attention_mask, passage_scores, retriever_inputs)
        if labels is None:
            raise InputError("forward needs labels: give prepare() the answers. To answer, call generate or answer.")
        ids, answer_mask = self.reader._decoder_inputs(labels), labels != IGNORED_LABEL
        tokens = answer_mask.sum() if num_answer_tokens is None else num_answer_tokens
        trains_reader = "passage_likelihoods_with_grad" in objective.needs
        judges = bool(retriever_inputs) or trains_reader

        logits = likelihoods = attention = None
        with self.reader._computing():
            evidence = self.reader._encode(input_ids, attention_mask, log_prior)
            if trains_reader or (judges and "passage_likelihoods" in objective.needs):
                with nullcontext() if trains_reader else without_gradients():
                    alone = evidence
                    if single_input_ids is not None:
                        alone = self.reader._encode(single_input_ids, single_attention_mask, None)
                    likelihoods = alone.passage_log_likelihoods(ids, labels)
            if judges and "attention_logits" in objective.needs:
                with self.reader._inference():
                    attention = evidence.attention_logits(ids[:, :1])
            if "fused_loss" in objective.needs:
                logits = evidence.logits(ids)

        reader_loss = retriever_loss = log_prior.new_zeros(())
        if judges:
            batch = ObjectiveInput(
                retrieval_log_probs=log_prior,
                passage_mask=attention_mask.bool().any(-1),
                answer_mask=answer_mask,
                _token_log_probs=likelihoods,
                _attention_logits=attention,
                _num_questions=len(labels) if num_questions is None else num_questions,
                _num_answer_tokens=tokens,
            )
            retriever_loss = objective.function(batch)
        if logits is not None:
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
        """Token ids of the answers for a batch from `prepare`. Options are `decoding` and those of `generate`."""
        retriever_inputs = {k: options.pop(k) for k in list(options) if k.startswith(("question_", "passage_"))}
        options = {key: value for key, value in options.items() if not key.startswith("single_")}
        with self._inference():
            log_prior = self._retrieval_log_probs(attention_mask, passage_scores, retriever_inputs)
        return self.reader.generate(input_ids, attention_mask, log_prior, **options)

    def _retrieval(self) -> Retrieval:
        return Retrieval(self.retriever, self._require_index(), self.config.neighbor_padding)

    def _gather(
        self, questions: list[str], top_k: TopK, passages: Sequence[Any] | None, where: Where
    ) -> tuple[list[list[Passage]], list[Hits]]:
        """What each question reads, and the hits behind that if it came from the index."""
        depths = self._depths(top_k, len(questions))
        if passages is not None:
            if where is not None:
                raise InputError("where filters the index, so it cannot be combined with passages.")
            groups = passage_groups(passages, len(questions))
            cut = [group if top_k is None else group[:k] for group, k in zip(groups, depths, strict=True)]
            return [group or [NO_PASSAGE] for group in cut], []
        if not any(depths):
            return [[NO_PASSAGE]] * len(questions), []
        retrieval = self._retrieval()
        hits = retrieval.find(questions, depths, where)
        if any(depth and not found.rows for depth, found in zip(depths, hits, strict=True)):
            raise InputError(f"No passage matches {where}." if where else "The index found nothing. Raise its nprobe.")
        return [retrieval.passages(found) or [NO_PASSAGE] for found in hits], hits

    def _reader_batch(
        self, questions: list[str], groups: list[list[Passage]], answers: Any, scored: bool = True
    ) -> dict[str, Tensor]:
        """`scored` says that the objective will judge each passage, which the paper does without its neighbours."""
        batch = self.reader.prepare(questions, groups, answers)
        if not scored or self.config.neighbors_in_likelihoods or not any(any(p._neighbors) for g in groups for p in g):
            return batch
        if not {"fused_loss", "passage_likelihoods"} <= set(objectives.get(self.config.objective).needs):
            return batch
        bare = self.reader._inputs(questions, groups, neighbors=False)
        return batch | self.reader._on_device({f"single_{name}": tensor for name, tensor in bare.items()})

    def _lexical_inputs(self, hits: list[Hits]) -> dict[str, Tensor]:
        if not (self.config.lexical and hits):
            return {}
        scores = pad_sequence([torch.tensor(found.lexical or [0.0]) for found in hits], batch_first=True)
        return self._on_device({"passage_lexical_scores": scores})

    def _depths(self, top_k: Any, questions: int) -> list[int]:
        top_k = self.config.top_k if top_k is None else top_k
        depths = list(top_k) if isinstance(top_k, Iterable) and not isinstance(top_k, str) else [top_k] * questions
        if len(depths) != questions:
            raise InputError(f"Got {counted(questions, 'question')} but {counted(len(depths), 'value')} of top_k.")
        for depth in depths:
            require_top_k(depth)
        return [int(depth) for depth in depths]

    def _gauges(self) -> list[Gauge]:
        return gauges(self.retriever, self.reader)

    def _log_prior(self, scores: Tensor, attention_mask: Tensor) -> Tensor:
        logits = scores.to(attention_mask.device).float() / self.retriever._temperature
        return logits.masked_fill(~attention_mask.bool().any(-1), -math.inf).log_softmax(-1)

    def _retrieval_log_probs(self, mask: Tensor, scores: Tensor | None, retriever_inputs: dict[str, Tensor]) -> Tensor:
        if retriever_inputs:
            scores = self.retriever(**retriever_inputs).scores
        return self._log_prior(mask.new_zeros(mask.shape[:2]) if scores is None else scores, mask)

    def _most_probable(self, passages: list[Passage], mass: float) -> list[Passage]:
        """The fewest passages that hold `mass` of the retriever's probability, in their order."""
        if mass >= 1 or passages[0].score is None:
            return passages
        logits = given_scores([passages])[0].double() / self.retriever._temperature
        ranked = logits.softmax(0).sort(descending=True, stable=True)
        needed = ranked.indices[ranked.values.cumsum(0) - ranked.values < mass]
        return [passages[row] for row in sorted(needed.tolist())]

    def _base_models(self) -> list[str]:
        return self.retriever._base_models() + self.reader._base_models()

    def _adaptable(self) -> dict[str, list[Any]]:
        return self.retriever._adaptable() | self.reader._adaptable()

    def _load_extras(self, folder: Path) -> None:
        self.retriever._load_extras(folder)
        self.reader._load_extras(folder)

    def _save_extras(self, folder: Path) -> None:
        self.config._check(objective=False)
        self.retriever._save_extras(folder)
        self.reader._save_extras(folder)


def given_scores(groups: list[list[Passage]]) -> Tensor:
    """The passages' own scores, [questions, K]. Passages without scores get equal ones, hence a uniform prior."""
    for group in groups:
        scores = [passage.score for passage in group if passage.score is not None]
        if len(scores) not in (0, len(group)) or not all(map(math.isfinite, scores)):
            raise InputError("Give a finite score for all of a question's passages, or for none.")
    return pad_sequence([torch.tensor([p.score or 0.0 for p in group]) for group in groups], batch_first=True)
