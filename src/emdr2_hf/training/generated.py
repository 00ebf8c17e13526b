"""A run's own generated questions."""

import json
from dataclasses import replace

from emdr2_hf.data.questions import read_questions
from emdr2_hf.data.tables import build_dataset
from emdr2_hf.errors import InputError
from emdr2_hf.evaluation.files import write_whole
from emdr2_hf.index.build import build_index
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.other_readers import named_reader
from emdr2_hf.persistence.fingerprint import passage_encoder
from emdr2_hf.synthesis.questions import as_writer, questions_for
from emdr2_hf.training.inputs import Inputs
from emdr2_hf.training.ranks import Ranks, asked_precision
from emdr2_hf.training.workspace import Workspace


def with_generated_questions(inputs: Inputs, workspace: Workspace, ranks: Ranks) -> Inputs:
    """They join any real training questions, which show them their style."""
    args, model, questions = inputs.args, inputs.model, dict(inputs.questions)
    if not (inputs.has_corpus and isinstance(model, EMDR2ForOpenQA)):
        raise InputError("Generating questions needs passages to search. Give --passages, or a model with an index.")

    def write() -> None:
        if workspace.generated.exists() and workspace.has_trained():  # the reader that chose them has changed since
            return
        model.run_on(ranks.accelerator.device, asked_precision(args))
        generator = named_reader(args.generator, args.generator_endpoint, args.request, args.max_requests)
        writer, real = as_writer(generator, model, args.asked_answer_length), questions.get("train")
        index = inputs.index or build_index(inputs.corpus(), passage_encoder(model.retriever), **inputs.index_kind)
        rows = questions_for(index, model, writer, args.generate_questions, real, args.seed, args.cache_dir)
        write_whole(workspace.generated, (json.dumps(row, ensure_ascii=False) + "\n" for row in rows))

    ranks.on_main(write)
    made = read_questions(workspace.generated, None)
    if "train" in questions:
        made = build_dataset("the training questions", [*questions["train"], *made])
    return replace(inputs, questions={"train": made} | {k: v for k, v in questions.items() if k != "train"})
