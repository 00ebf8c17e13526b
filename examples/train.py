"""Fine-tune on your own files. Copy this script, and change how the model, the data or the callbacks are made.

It takes the flags of `emdr2 train`, and runs alone or under `accelerate launch` and `torchrun`:

    python examples/train.py --passages handbook/ --train-questions questions.csv --output-dir run
"""

import logging
import sys

import transformers

from emdr2_hf import EMDR2ForOpenQA, EMDR2Trainer, EMDR2TrainingArguments, InputError, parse_training_flags


def load_model(args: EMDR2TrainingArguments) -> EMDR2ForOpenQA:
    transformers.set_seed(args.seed)  # LoRA's adapters begin at random
    if args.model:
        return EMDR2ForOpenQA.from_pretrained(
            args.model,
            index=False if args.passages or args.index else None,  # the trainer will index or attach those
            accept_index_mismatch=args.accept_index_mismatch,
            reranker=args.reranker,
            **args.model_settings,  # flags such as --top-k and --lexical
        )
    named = {name: value for name in ("retriever", "reranker", "reader") if (value := getattr(args, name))}
    if args.span_reader:
        named["span_reader"] = None if args.span_reader == "none" else args.span_reader
    if args.retriever and args.reader and not args.preset:
        return EMDR2ForOpenQA.from_backbones(**named, **args.model_settings)
    return EMDR2ForOpenQA.from_preset(args.preset or "small", **named, **args.model_settings)


def main() -> None:
    args = parse_training_flags()
    trainer = EMDR2Trainer(
        model=load_model(args),
        args=args,
        # In place of a file, each of these can be a list of dicts, a DataFrame or a Dataset.
        train_dataset=args.train_questions,
        eval_dataset=args.eval_questions,
        test_dataset=args.test_questions,
        callbacks=[],  # such as EarlyStoppingCallback(3)
    )
    trainer.train()  # resumes if --output-dir holds an unfinished run, and saves the best model there


if __name__ == "__main__":
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("emdr2_hf").setLevel(logging.INFO)  # the plan, each evaluation and the closing table
    try:
        main()
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
