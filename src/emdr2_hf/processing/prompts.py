"""A question and its passages as a prompt, for readers that take them all in one text."""

from collections.abc import Callable, Sequence

from emdr2_hf.outputs import NO_PASSAGE, Passage

ANSWER_CUE = "\nAnswer:"  # for a model without a chat template


def prompt_text(template: str, question: str, passages: Sequence[Passage], literal: Callable[[str], str] = str) -> str:
    """The passages are numbered from 1. Without any, it is the question alone. `literal` guards the user's texts."""
    numbered = [
        f"[{number}] " + "\n".join(filter(None, [literal(passage.title), literal(passage.text)]))
        for number, passage in enumerate(passages, 1)
        if passage is not NO_PASSAGE
    ]
    return (
        template.format(question=literal(question), passages="\n\n".join(numbered)) if numbered else literal(question)
    )
