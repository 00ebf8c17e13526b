"""Telling a thinking model's reasoning from its answer."""

import re

# What opens and what closes the reasoning: in Qwen and DeepSeek, Magistral, Seed, Kimi, Gemma and gpt-oss.
_TAGS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "◁think▷": "◁/think▷",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
}


def without_reasoning(reply: str, unfinished: bool = False) -> str:
    """The end of a reply that follows its reasoning. It is empty if the reasoning never ends.

    A chat template may open the reasoning in the prompt, so a closing tag alone counts too. `unfinished` says that
    the reply began in this way and was cut off: without a closing tag, all of it is then reasoning.
    """
    for opening, closing in _TAGS.items():
        tagged = _without_mentions(reply, opening, closing)
        if closing in tagged:
            return without_reasoning(reply[tagged.rindex(closing) + len(closing) :])
        if any(line.lstrip().startswith(opening) for line in tagged.splitlines()):
            return ""
    return "" if unfinished else reply


def closes_only(reply: str) -> bool:
    """Whether a reply ends a reasoning that its prompt has opened."""
    return any(closing in reply and opening not in reply for opening, closing in _TAGS.items())


def closing_for(prompt: str) -> str:
    """What would end the reasoning that a prompt opens at its end. It is empty if the prompt opens none."""
    for opening, closing in _TAGS.items():
        if prompt.rstrip().endswith(opening):
            return f"\n{closing}\n\n"
    return ""


def _without_mentions(reply: str, opening: str, closing: str) -> str:
    """With blanks where a sentence only speaks of the tags, as in "It goes between <think> and </think>"."""
    mention = rf"(?<=\S) *{re.escape(opening)}.{{0,20}}?{re.escape(closing)}"
    return re.sub(mention, lambda found: " " * len(found[0]), reply)
