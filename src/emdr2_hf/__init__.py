"""Open-domain question answering with a jointly trained retriever and reader (EMDR2).

The public interface is `__all__` here and in `emdr2_hf.metrics`. Every other module is internal.
"""

from importlib.metadata import version as _version

from emdr2_hf import metrics
from emdr2_hf.components.decoders import Decoded, DecodingInput, decoders
from emdr2_hf.components.objectives import ObjectiveInput, objectives
from emdr2_hf.components.poolers import poolers
from emdr2_hf.components.taggers import span_taggers
from emdr2_hf.data.passages import load_passages
from emdr2_hf.data.questions import load_questions
from emdr2_hf.errors import IndexMismatchError, InputError
from emdr2_hf.index.passage_index import PassageIndex
from emdr2_hf.index.search import search_backends
from emdr2_hf.modeling.auto import register_auto_classes as _register_auto_classes
from emdr2_hf.modeling.configuration import EMDR2Config, EMDR2FiDReaderConfig, EMDR2RetrieverConfig
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.modeling.reader import EMDR2FiDReader
from emdr2_hf.modeling.retriever import EMDR2Retriever
from emdr2_hf.outputs import Answer, Passage
from emdr2_hf.serving.pipeline import register_pipeline as _register_pipeline

__version__ = _version("emdr2_hf")
__all__ = [
    "Answer",
    "Decoded",
    "DecodingInput",
    "EMDR2Config",
    "EMDR2FiDReader",
    "EMDR2FiDReaderConfig",
    "EMDR2ForOpenQA",
    "EMDR2Retriever",
    "EMDR2RetrieverConfig",
    "IndexMismatchError",
    "InputError",
    "ObjectiveInput",
    "Passage",
    "PassageIndex",
    "decoders",
    "load_passages",
    "load_questions",
    "metrics",
    "objectives",
    "poolers",
    "search_backends",
    "span_taggers",
]

_register_auto_classes()
_register_pipeline()
