"""A web page that answers questions, with Gradio's own route for that."""

import asyncio
from html import escape
from typing import Any

import gradio
from fastapi import FastAPI
from pydantic import ValidationError

from emdr2_hf.errors import InputError
from emdr2_hf.modeling.confidence import declines_only_at_its_top_k
from emdr2_hf.outputs import Answer
from emdr2_hf.serving.batching import WAITING, Batcher, BusyError, Job
from emdr2_hf.serving.markup import STYLE, answer_html
from emdr2_hf.serving.schemas import question_schema


def with_page(app: FastAPI, batcher: Batcher, most: int) -> FastAPI:
    """The page takes every path that `app` has no route for. `most` is the limit on K."""
    schema = question_schema(0, most)

    async def checked(question: Any, top_k: Any) -> Answer:
        try:
            asked = schema(question=question, top_k=top_k)
            answer: Answer = await asyncio.wrap_future(batcher.submit(Job("answer", asked.question, asked.top_k)))
            return answer
        except ValidationError as error:
            fault = error.errors()[0]
            message = f"{fault['loc'][0]}: {fault['msg'].removeprefix('Value error, ')}"
        except (InputError, ConnectionError, BusyError) as error:
            message = str(error)
        raise gradio.Error(escape(message, quote=False), print_exception=False)

    async def api(question: str, top_k: int | None = None) -> dict[str, Any]:
        return (await checked(question, top_k)).to_dict()

    async def show(question: str, top_k: int) -> str:
        return answer_html(
            await checked(question, None if declines_only_at_its_top_k(batcher.current().config) else top_k)
        )

    def slider() -> gradio.Slider:
        """For the model of the moment. A threshold on the confidence holds for one K."""
        top_k, fixed = batcher.current().config.top_k, declines_only_at_its_top_k(batcher.current().config)
        return gradio.Slider(min(1, top_k), most, top_k, step=1, label="Passages to read", scale=2, visible=not fixed)

    with gradio.Blocks(title="EMDR2", analytics_enabled=False) as page:
        with gradio.Row(equal_height=True):
            box = gradio.Textbox(label="Question", scale=4, autofocus=True, max_lines=1, elem_id="question")
            depth = slider()
        button, result = gradio.Button("Answer", variant="primary"), gradio.HTML(elem_id="result")
        gradio.on([box.submit, button.click], show, [box, depth], result, api_visibility="undocumented")
        page.load(slider, outputs=depth, api_visibility="private", show_progress="hidden")
        gradio.api(api, api_name="answer", concurrency_limit=None)
    page.queue(max_size=WAITING, default_concurrency_limit=None)
    theme = gradio.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # no web fonts
    mounted: FastAPI = gradio.mount_gradio_app(app, page, "/", theme=theme, css=STYLE, ssr_mode=False, show_error=False)
    return mounted
