"""Open-domain question answering with a jointly trained retriever and reader (EMDR2).

The public interface is `__all__` here and in `emdr2_hf.metrics`, and the two classes in `emdr2_hf.adapters`. Every
other module is internal. A name's module is imported when the name is first used.
"""

import importlib
from importlib.metadata import version as _version
from typing import TYPE_CHECKING, Any

from emdr2_hf._imports import import_after as _import_after

if TYPE_CHECKING:
    from emdr2_hf import metrics as metrics
    from emdr2_hf.components.decoders import Decoded as Decoded
    from emdr2_hf.components.decoders import DecodingInput as DecodingInput
    from emdr2_hf.components.decoders import decoders as decoders
    from emdr2_hf.components.objectives import ObjectiveInput as ObjectiveInput
    from emdr2_hf.components.objectives import objectives as objectives
    from emdr2_hf.components.poolers import poolers as poolers
    from emdr2_hf.components.scorers import ScorerInput as ScorerInput
    from emdr2_hf.components.scorers import scorers as scorers
    from emdr2_hf.components.taggers import span_taggers as span_taggers
    from emdr2_hf.configuration import EMDR2Config as EMDR2Config
    from emdr2_hf.configuration import EMDR2FiDReaderConfig as EMDR2FiDReaderConfig
    from emdr2_hf.configuration import EMDR2RetrieverConfig as EMDR2RetrieverConfig
    from emdr2_hf.configuration import EMDR2SpanReaderConfig as EMDR2SpanReaderConfig
    from emdr2_hf.conversion.fid import convert_fid as convert_fid
    from emdr2_hf.conversion.original import convert_emdr2 as convert_emdr2
    from emdr2_hf.conversion.rag import convert_rag as convert_rag
    from emdr2_hf.data.documents.readers import document_readers as document_readers
    from emdr2_hf.data.passages import load_passages as load_passages
    from emdr2_hf.data.questions import load_questions as load_questions
    from emdr2_hf.doctor.trials import check_machine as check_machine
    from emdr2_hf.errors import IndexMismatchError as IndexMismatchError
    from emdr2_hf.errors import InputError as InputError
    from emdr2_hf.evaluation.calibration import CalibrationReport as CalibrationReport
    from emdr2_hf.evaluation.calibration import calibrate as calibrate
    from emdr2_hf.evaluation.evaluate import evaluate_model as evaluate_model
    from emdr2_hf.evaluation.report import EvaluationReport as EvaluationReport
    from emdr2_hf.index.passage_index import PassageIndex as PassageIndex
    from emdr2_hf.index.search import search_backends as search_backends
    from emdr2_hf.learning.lessons import learn as learn
    from emdr2_hf.learning.replacing import restore_previous as restore_previous
    from emdr2_hf.learning.verdict import Lesson as Lesson
    from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA as EMDR2ForOpenQA
    from emdr2_hf.modeling.reader import EMDR2FiDReader as EMDR2FiDReader
    from emdr2_hf.modeling.retriever import EMDR2Retriever as EMDR2Retriever
    from emdr2_hf.modeling.span_reader import EMDR2SpanReader as EMDR2SpanReader
    from emdr2_hf.outputs import Answer as Answer
    from emdr2_hf.outputs import Passage as Passage
    from emdr2_hf.outputs import Quote as Quote
    from emdr2_hf.processing.batches import Example as Example
    from emdr2_hf.readers.base import Reader as Reader
    from emdr2_hf.readers.base import Reading as Reading
    from emdr2_hf.readers.endpoint import EndpointReader as EndpointReader
    from emdr2_hf.serving.export import export_model as export_model
    from emdr2_hf.serving.review.server import review_feedback as review_feedback
    from emdr2_hf.serving.server import serve_model as serve_model
    from emdr2_hf.synthesis.questions import generate_questions as generate_questions
    from emdr2_hf.training.arguments import EMDR2TrainingArguments as EMDR2TrainingArguments
    from emdr2_hf.training.callbacks import EarlyStoppingCallback as EarlyStoppingCallback
    from emdr2_hf.training.recipes import parse_training_flags as parse_training_flags
    from emdr2_hf.training.results import TrainingResults as TrainingResults
    from emdr2_hf.training.trainer import EMDR2Trainer as EMDR2Trainer

_NAMES = {
    "components.decoders": ["Decoded", "DecodingInput", "decoders"],
    "components.objectives": ["ObjectiveInput", "objectives"],
    "components.poolers": ["poolers"],
    "components.scorers": ["ScorerInput", "scorers"],
    "components.taggers": ["span_taggers"],
    "configuration": ["EMDR2Config", "EMDR2FiDReaderConfig", "EMDR2RetrieverConfig", "EMDR2SpanReaderConfig"],
    "conversion.fid": ["convert_fid"],
    "conversion.original": ["convert_emdr2"],
    "conversion.rag": ["convert_rag"],
    "data.documents.readers": ["document_readers"],
    "data.passages": ["load_passages"],
    "data.questions": ["load_questions"],
    "doctor.trials": ["check_machine"],
    "errors": ["IndexMismatchError", "InputError"],
    "evaluation.calibration": ["CalibrationReport", "calibrate"],
    "evaluation.evaluate": ["evaluate_model"],
    "evaluation.report": ["EvaluationReport"],
    "index.passage_index": ["PassageIndex"],
    "index.search": ["search_backends"],
    "learning.lessons": ["learn"],
    "learning.replacing": ["restore_previous"],
    "learning.verdict": ["Lesson"],
    "modeling.open_qa": ["EMDR2ForOpenQA"],
    "modeling.reader": ["EMDR2FiDReader"],
    "modeling.retriever": ["EMDR2Retriever"],
    "modeling.span_reader": ["EMDR2SpanReader"],
    "outputs": ["Answer", "Passage", "Quote"],
    "processing.batches": ["Example"],
    "readers.base": ["Reader", "Reading"],
    "readers.endpoint": ["EndpointReader"],
    "serving.export": ["export_model"],
    "serving.review.server": ["review_feedback"],
    "serving.server": ["serve_model"],
    "synthesis.questions": ["generate_questions"],
    "training.arguments": ["EMDR2TrainingArguments"],
    "training.callbacks": ["EarlyStoppingCallback"],
    "training.recipes": ["parse_training_flags"],
    "training.results": ["TrainingResults"],
    "training.trainer": ["EMDR2Trainer"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted([*_MODULES, "metrics"])
__version__ = _version("emdr2_hf")

# These two register the configs, and through them the models, with the Auto classes, and the "open-qa" pipeline.
_import_after("transformers.models.auto.configuration_auto", "emdr2_hf.configuration")
_import_after("transformers.pipelines", "emdr2_hf.serving.pipeline")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES.get(name, name)}")
    return getattr(module, name) if name in _MODULES else module


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
