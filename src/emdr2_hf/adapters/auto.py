"""transformers' `AutoModel` for our configs."""

import pkgutil
from typing import Any

from transformers.models.auto.modeling_auto import AutoModel

from emdr2_hf.modeling import configuration


class _ModelOnDemand:
    """Stands for a model's class until it is used. This module may be imported while transformers' base class is."""

    def __init__(self, config_class: type, place: str) -> None:
        self.config_class = config_class
        self._place = place

    def __getattr__(self, name: str) -> Any:
        return getattr(pkgutil.resolve_name(f"emdr2_hf.modeling.{self._place}"), name)


_MODELS = {
    configuration.EMDR2Config: "open_qa:EMDR2ForOpenQA",
    configuration.EMDR2RetrieverConfig: "retriever:EMDR2Retriever",
    configuration.EMDR2FiDReaderConfig: "reader:EMDR2FiDReader",
    configuration.EMDR2SpanReaderConfig: "span_reader:EMDR2SpanReader",
}
for _config_class, _place in _MODELS.items():
    AutoModel.register(_config_class, _ModelOnDemand(_config_class, _place), exist_ok=True)
