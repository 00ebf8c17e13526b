"""Faults in the data that would waste a run. `emdr2 check` and training both report them."""

from collections import Counter
from collections.abc import Mapping

from datasets import Dataset

from emdr2_hf.evaluation.relevance import SEARCHED_PASSAGES, answers_in, corpus_texts
from emdr2_hf.index.corpus import Corpus
from emdr2_hf.metrics.text import normal_words, spaced_tokens
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.processing.reader_inputs import ReaderProcessor
from emdr2_hf.readers.languages import language_advice


def problems(questions: Mapping[str, Dataset], corpus: Corpus | None, model: EMDR2ForOpenQA) -> list[str]:
    """`questions` may hold "train", "eval" and "test"."""
    searched = corpus if corpus is None or len(corpus) <= SEARCHED_PASSAGES else None
    found = [] if searched is None else _passage_problems(searched)
    if corpus is not None and (advice := language_advice(corpus, model.config.reader_language)):
        found.append(advice)
    if questions:
        found += _question_problems(questions, searched, model)
    if searched is not corpus:
        found.append(f"With over {SEARCHED_PASSAGES:,} passages, repeats and absent answers were not looked for.")
    return found


def _question_problems(questions: Mapping[str, Dataset], corpus: Corpus | None, model: EMDR2ForOpenQA) -> list[str]:
    columns = {name: rows.select_columns(["question", "answers", "place"])[:] for name, rows in questions.items()}
    keys = {name: [" ".join(normal_words(text)) for text in rows["question"]] for name, rows in columns.items()}
    found = answers_in(corpus, [a for rows in columns.values() for gold in rows["answers"] for a in gold])
    lines = []
    for name, rows in columns.items():
        counts, trained = Counter(keys[name]), set(keys.get("train", ()) if name != "train" else ())
        targets = questions[name]["target"][:] if "target" in questions[name].column_names else [None] * len(keys[name])
        written = [[target] if target else gold for target, gold in zip(targets, rows["answers"], strict=True)]
        lengths, unwritable = _spelling(model.reader.processor, {answer for gold in written for answer in gold})
        limit = model.config.max_answer_length
        asked, room = model.retriever.processor.question_tokens(rows["question"]), model.config.retriever_max_length
        faults = {
            f"fill the retriever's {room} tokens, so it may not see their end": [
                len(q["input_ids"]) >= room for q in asked
            ],
            "are asked more than once": [counts[key] > 1 for key in keys[name]],
            "are also training questions, which inflates their scores": [key in trained for key in keys[name]],
            "have no answer that occurs in the passages": [
                found is not None and not any(spaced_tokens(a) in found for a in gold) for gold in rows["answers"]
            ],
            f"have only answers longer than max_answer_length, {limit} tokens": [
                min(lengths[answer] for answer in gold) > limit for gold in written
            ],
            "have only answers with characters that the reader cannot write": [set(g) <= unwritable for g in written],
        }
        for fault, flags in faults.items():
            if count := sum(flags):
                first, place = (rows[column][flags.index(True)] for column in ("question", "place"))
                lines.append(
                    f"{count:,} of the {len(flags):,} {name} questions {fault}, such as {first!r:.100} ({place})."
                )
    return lines


def _passage_problems(corpus: Corpus) -> list[str]:
    counts = Counter(hash(text) for text in corpus_texts(corpus))
    repeats = counts.total() - len(counts)
    return [f"{repeats:,} of the {len(corpus):,} passages repeat the text of another."] if repeats else []


def _spelling(reader: ReaderProcessor, answers: set[str]) -> tuple[dict[str, int], set[str]]:
    """Each answer's number of tokens, and the answers that need the unknown token."""
    ids, unknown = dict(zip(answers, reader.answer_ids(list(answers)), strict=True)), reader.text.tokenizer.unk_token_id
    unwritable = {answer for answer, row in ids.items() if unknown is not None and unknown in row}
    return {answer: len(row) for answer, row in ids.items()}, unwritable
