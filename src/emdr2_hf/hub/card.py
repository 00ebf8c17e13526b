"""Model cards."""

import json
import re
from collections.abc import Iterable

import xxhash
from huggingface_hub import EvalResult, ModelCardData

_PASSAGE = "Refunds are approved by the duty manager."
_USES = {
    "EMDR2ForOpenQA": f"""if model.index is None:  # passages are uploaded only on request
    model.index_passages(["{_PASSAGE}"])
print(model.answer("Who approves refunds?").text)""",
    "EMDR2Retriever": f"""passages = model.embed_passages(["{_PASSAGE}"])
print(model.embed_questions("Who approves refunds?") @ passages.T)""",
    "EMDR2FiDReader": f"""inputs = model.prepare("Who approves refunds?", ["{_PASSAGE}"])
print(model.tokenizer.batch_decode(model.generate(**inputs), skip_special_tokens=True))""",
    "EMDR2SpanReader": f"""inputs = model.tokenizer("Who approves refunds?", "{_PASSAGE}", return_tensors="pt")
print(model(**inputs).start_logits)""",
}
_CREDITS = dict.fromkeys(
    ("deepset/roberta-base-squad2", "deepset/tinyroberta-squad2"),
    "Its span reader was made by deepset, and is used under CC BY 4.0 (creativecommons.org/licenses/by/4.0).",
)
_PROJECTS: dict[str | None, str] = {
    "emdr2": "EMDR2 (Sachan et al. 2021, github.com/DevSinghSachan/emdr2)",
    "rag": "RAG (Lewis et al. 2020, arxiv.org/abs/2005.11401)",
    "fid": "Fusion-in-Decoder (Izacard and Grave 2021, github.com/facebookresearch/FiD)",
}


def model_card(
    class_name: str,
    name: str,
    base_models: Iterable[str],
    converted_from: Iterable[str | None],
    sections: str = "",
    results: list[EvalResult] | None = None,
) -> str:
    """The text of a README.md, with the Hub's metadata. `name` is the model's repository or folder."""
    bases = list(dict.fromkeys(filter(None, base_models)))
    metadata = ModelCardData(
        library_name="emdr2_hf",
        base_model=bases or None,
        tags=["emdr2", "open-domain-qa", "retrieval"],
        model_name=re.sub(r"[^\w.-]", "-", name.rpartition("/")[2]) if results else None,
        eval_results=results or None,
    )
    origin = f" It was built from {' and '.join(map(as_code, bases))}." if bases else ""
    origin += "".join(
        f" It began as a checkpoint of {credit}, whose licence carries over."
        for credit in filter(None, map(_PROJECTS.get, dict.fromkeys(converted_from)))
    )
    origin += "".join(f" {_CREDITS[base]}" for base in bases if base in _CREDITS)
    return f"""---
{metadata.to_yaml()}
---

# {class_name}

A model for open-domain question answering with the `emdr2_hf` package.{origin}

```python
from emdr2_hf import {class_name}

model = {class_name}.from_pretrained({json.dumps(name)})
{_USES.get(class_name, "")}
```
{sections}
## Limits

A model answers even when no passage helps, unless it has a threshold. Any figures above, and any
confidence, hold for those passages and that kind of question only. The licences and biases of the base models carry
over.
"""


def renamed(card: str, name: str) -> str:
    """A card whose snippet loads the model from another place."""
    return re.sub(r'(?m)^(model = EMDR2\w+\.from_pretrained\()".*"\)$', lambda m: f"{m[1]}{json.dumps(name)})", card)


def signed(card: bytes) -> bytes:
    """A card with a digest of its text in a comment, by which a later push sees whether someone has edited it."""
    text = unsigned(card)
    return text + f"\n<!-- emdr2_hf {xxhash.xxh3_64_hexdigest(text)} -->\n".encode()


def unsigned(card: bytes) -> bytes:
    return re.sub(rb"\n<!-- emdr2_hf [0-9a-f]{16} -->\n", b"", card)


def as_code(text: str) -> str:
    """Markdown that shows any text as it is, also in a table."""
    return "`" + re.sub(r"[`\s]+", " ", text).replace("|", "\\|") + "`"
