"""One optimiser step on a global batch."""

import math
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA, given_scores
from emdr2_hf.modeling.processing import IGNORED_LABEL
from emdr2_hf.training.arguments import TrainingArguments
from emdr2_hf.training.ranks import sum_gradients

_PASSAGES_PER_PASS = 32


class Stepper:
    """Freezes what the run leaves frozen, and updates the rest."""

    def __init__(self, model: EMDR2ForOpenQA, args: TrainingArguments, accelerator: Accelerator) -> None:
        self._model, self._args, self._accelerator = model, args, accelerator
        if args.trains("question_tower") != args.trains("passage_tower"):
            model.retriever.separate_towers()
        retriever = model.retriever
        parts = {
            "reader": model.reader,
            "question_tower": retriever.question_tower,
            "passage_tower": retriever.passage_tower,
        }
        for name, part in parts.items():
            part.requires_grad_(args.trains(name))
        self._trained = [part for name, part in parts.items() if args.trains(name)]
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [
            {"params": members, "part": name, "weight_decay": args.weight_decay if decays else 0.0}
            for name, part in (("retriever", retriever), ("reader", model.reader))
            for decays in (True, False)
            if (members := [p for p in part.parameters() if p.requires_grad and (p.ndim > 1) == decays])
        ]
        # The fused update makes no temporary copies of the weights.
        fused = accelerator.device.type in ("cpu", "cuda")
        self._optimizer = accelerator.prepare(torch.optim.AdamW(groups, fused=fused))

    def __call__(self, step: int, questions: list[str], answers: list[str], rate_factor: float) -> dict[str, float]:
        """Train on this process's share of the batch, and return the values to log. Skips a non-finite update."""
        args, accelerator = self._args, self._accelerator
        torch.manual_seed(int(np.random.default_rng([args.seed, 3, step, accelerator.process_index]).integers(2**62)))
        losses = self._accumulate(questions, answers)
        sum_gradients(accelerator, self._parameters)
        norm = accelerator.clip_grad_norm_(self._parameters, args.max_grad_norm or math.inf)
        reader_loss, retriever_loss, grad_norm = torch.cat([accelerator.reduce(losses, "sum"), norm.view(1)]).tolist()
        rates = {}
        for group in self._optimizer.param_groups:
            group["lr"] = rates[f"{group['part']}_learning_rate"] = rate_factor * args.peak_rate(group["part"])
        if math.isfinite(grad_norm) or accelerator.scaler is not None:  # fp16's scaler skips, and adapts, by itself
            self._optimizer.step()
        self._optimizer.zero_grad()
        totals = {"loss": reader_loss + retriever_loss, "reader_loss": reader_loss, "retriever_loss": retriever_loss}
        return totals | {"grad_norm": grad_norm} | rates

    def _accumulate(self, questions: list[str], answers: list[str]) -> Tensor:
        model, accelerator = self._model, self._accelerator
        tokens = int((model.reader._labels(answers) != IGNORED_LABEL).sum())
        share = slice(accelerator.process_index, None, accelerator.num_processes)
        own_questions, own_answers = questions[share], answers[share]
        size = self._args.micro_batch_size or max(1, _PASSAGES_PER_PASS // model.config.top_k)
        losses = torch.zeros(2, device=accelerator.device)
        for part in self._trained:
            part.train(self._args.dropout)
        for start in range(0, len(own_questions), size):
            with accelerator.autocast():
                batch = self._prepare(own_questions[start : start + size], own_answers[start : start + size])
                output = model(**batch, num_questions=len(questions), num_answer_tokens=tokens)
            accelerator.backward(output.loss)
            losses += torch.stack([output.reader_loss, output.retriever_loss]).detach()
        model.eval()
        return losses

    def _prepare(self, questions: list[str], answers: list[str]) -> dict[str, Any]:
        """`model.prepare`, less the inputs of frozen towers, whose results the search has already given."""
        model, args = self._model, self._args
        vectors = model._require_index()._vectors
        if args.trains("passage_tower") or (args.trains_retriever and vectors is None):
            return model.prepare(questions, answers)
        groups, rows = model._search(questions, None)
        if args.trains_retriever and vectors is not None:
            stored = pad_sequence([torch.from_numpy(vectors.array[hits]) for hits in rows], batch_first=True)
            retrieval = model.retriever._question_inputs(questions) | {"passage_embeddings": stored}
        else:
            retrieval = {"passage_scores": given_scores(groups)}
        return model.reader.prepare(questions, groups, answers) | model._on_device(retrieval)
