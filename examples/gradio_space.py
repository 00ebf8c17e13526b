"""A model behind Gradio, as the app.py of a Hugging Face Space. It needs `pip install gradio`.

Set the variable MODEL to the folder or repository of a model with an index. All who reach it can read the passages.
"""

import os

import gradio

from emdr2_hf import EMDR2ForOpenQA, InputError

model = EMDR2ForOpenQA.from_pretrained(os.environ["MODEL"])


def ask(question: str) -> tuple[str, str]:
    try:
        answer = model.answer(question)
    except InputError as error:
        return str(error), ""
    evidence = "\n\n".join(f"{quote.text}\n{quote.location}" for quote in answer.evidence)
    return answer.text or "Not found in the documents.", evidence


outputs = [gradio.Textbox(label="Answer"), gradio.Textbox(label="Evidence", lines=4)]
demo = gradio.Interface(ask, gradio.Textbox(label="Question"), outputs, flagging_mode="never", analytics_enabled=False)
demo.launch()
