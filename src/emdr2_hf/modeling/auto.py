"""Makes `AutoConfig` and `AutoModel` open saved models once the package is imported, with no remote code."""

from transformers import AutoConfig, AutoModel

from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.modeling.retriever import EMDR2Retriever


def register_auto_classes() -> None:
    for model_class in (EMDR2Retriever, EMDR2FiDReader, EMDR2ForOpenQA):
        AutoConfig.register(model_class.config_class.model_type, model_class.config_class, exist_ok=True)
        AutoModel.register(model_class.config_class, model_class, exist_ok=True)
