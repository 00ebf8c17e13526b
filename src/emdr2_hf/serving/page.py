"""A web page that answers questions, with Gradio's HTTP API."""

from html import escape
from typing import Any

from emdr2_hf.errors import InputError, import_extra
from emdr2_hf.evaluation.display import remarks, terms_text
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA, answering_with
from emdr2_hf.modeling.readers.local import AnyReader
from emdr2_hf.outputs import Answer, Passage

_MOST_PASSAGES = 100
_CAUTION = "No score is calibrated, so check the sources."
_STYLE = """
.said { font-size: 1.5em; font-weight: 600; }
.note, .bar { color: var(--body-text-color-subdued); font-size: .9em; }
.source { border-top: 1px solid var(--border-color-primary); margin-top: .8em; padding-top: .6em; }
.source p { white-space: pre-wrap; overflow-wrap: anywhere; }
.bar { margin-right: 1.5em; white-space: nowrap; }
.bar progress { width: 9em; margin: 0 .4em; accent-color: var(--color-accent); vertical-align: middle; }
"""


def serve_model(
    model: EMDR2ForOpenQA, host: str = "127.0.0.1", port: int | None = None, *, reader: AnyReader | None = None
) -> None:
    """Answer questions on a web page and over HTTP, until interrupted. This needs the `serve` extra.

    Args:
        model: one that has an index.
        host: anyone who reaches it can read the passages.
        port: by default the first free one from 7860.
        reader: one to answer in place of the model's own.

    Example:
        >>> serve_model(model, port=7860)  # doctest: +SKIP
    """
    gradio = import_extra("gradio", "serve")
    model = answering_with(model, reader)
    model.answer("Does it work?")  # a missing index shows now, and not on the page
    default = top_k = model.config.top_k
    most = max(_MOST_PASSAGES, top_k)

    def checked(question: str, top_k: int) -> Answer:
        try:
            if isinstance(top_k, int) and top_k > most:
                raise InputError(f"This server reads at most {most} passages.")
            if not isinstance(question, str):
                raise InputError("The question must be one string.")
            return model.answer(question, top_k)
        except (InputError, ConnectionError) as error:
            raise gradio.Error(escape(str(error), quote=False), print_exception=False) from None

    def api(question: str, top_k: int = default) -> dict[str, Any]:
        return checked(question, top_k).to_dict()

    with gradio.Blocks(title="EMDR2", analytics_enabled=False) as page:
        with gradio.Row(equal_height=True):
            box = gradio.Textbox(label="Question", scale=4, autofocus=True, max_lines=1, elem_id="question")
            depth = gradio.Slider(min(1, top_k), most, top_k, step=1, label="Passages to read", scale=2)
        button, result = gradio.Button("Answer", variant="primary"), gradio.HTML(elem_id="result")
        shared = {"concurrency_id": "model", "concurrency_limit": 1}
        show = lambda question, top_k: answer_html(checked(question, top_k))  # noqa: E731
        gradio.on([box.submit, button.click], show, [box, depth], result, api_visibility="undocumented", **shared)
        gradio.api(api, api_name="answer", **shared)
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # no web fonts
    page.launch(server_name=host, server_port=port, share=False, theme=theme, css=_STYLE, ssr_mode=False)


def answer_html(answer: Answer) -> str:
    said = "No answer is likely enough." if answer.text is None else answer.text
    scores = [passage.score or 0.0 for passage in answer.passages]
    low, high = min([0.0, *scores]), max([0.0, *scores])
    return (
        f'<div class="said">{escape(said)}</div>'
        f'<div class="note">{remarks(answer).capitalize()}{". " * bool(remarks(answer))}{_CAUTION}</div>'
    ) + "".join(_source(p, (score - low) / (high - low or 1)) for p, score in zip(answer.passages, scores, strict=True))


def _source(passage: Passage, score_share: float) -> str:
    text, position = "", 0
    for start, end in passage.answer_offsets:
        text += f"{escape(passage.text[position:start])}<mark>{escape(passage.text[start:end])}</mark>"
        position = end
    bars = _bar("Retrieval score", score_share, f"{passage.score or 0:.2f}")
    if passage.reliance is not None:
        bars += _bar("Reader's reliance", passage.reliance, f"{passage.reliance:.0%}")
    if len(passage.scores) > 1:
        bars += f'<span class="note">{escape(terms_text(passage))}</span>'
    return (
        f'<div class="source"><b>{escape(passage.title)}</b> '
        f'<span class="note">{escape(passage.location or passage.id)}</span>'
        f"<div>{bars}</div><p>{text}{escape(passage.text[position:])}</p></div>"
    )


def _bar(label: str, share: float, value: str) -> str:
    return f'<label class="bar">{label}<progress value="{share:.3f}"></progress>{value}</label> '
