"""Model cards."""

from collections.abc import Iterable

from huggingface_hub import ModelCardData


def model_card(class_name: str, base_models: Iterable[str], sections: str = "") -> str:
    """The text of a README.md for a saved model, with the Hub's metadata."""
    bases = list(dict.fromkeys(filter(None, base_models)))
    metadata = ModelCardData(
        library_name="emdr2_hf", base_model=bases or None, tags=["emdr2", "open-domain-qa", "retrieval"]
    )
    origin = f" It was built from {' and '.join(f'`{name}`' for name in bases)}." if bases else ""
    return f"""---
{metadata.to_yaml()}
---

# {class_name}

A model for open-domain question answering with the `emdr2_hf` package.{origin}

```python
from emdr2_hf import {class_name}

model = {class_name}.from_pretrained("<this folder or repository>")
```
{sections}"""
