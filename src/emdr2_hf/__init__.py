"""Open-domain question answering with a jointly trained retriever and reader (EMDR2).

The public interface is `__all__` here and in `emdr2_hf.metrics`, and the two retrievers in `emdr2_hf.adapters`. Every
other module is internal. A name's module is imported when the name is first used.
"""

import importlib
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.metadata import version as _version
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from emdr2_hf import metrics as metrics
    from emdr2_hf.backbones.layers import poolers as poolers
    from emdr2_hf.cli.flags import parse_training_flags as parse_training_flags
    from emdr2_hf.cli.trials import check_machine as check_machine
    from emdr2_hf.conversion.export import export_model as export_model
    from emdr2_hf.conversion.original import convert_emdr2 as convert_emdr2
    from emdr2_hf.conversion.rag_and_fid import convert_fid as convert_fid
    from emdr2_hf.conversion.rag_and_fid import convert_rag as convert_rag
    from emdr2_hf.core.errors import IndexMismatchError as IndexMismatchError
    from emdr2_hf.core.errors import InputError as InputError
    from emdr2_hf.core.outputs import Answer as Answer
    from emdr2_hf.core.outputs import Passage as Passage
    from emdr2_hf.core.outputs import Quote as Quote
    from emdr2_hf.data.documents.readers import document_readers as document_readers
    from emdr2_hf.data.passages import load_passages as load_passages
    from emdr2_hf.data.questions import load_questions as load_questions
    from emdr2_hf.evaluation.calibration import CalibrationReport as CalibrationReport
    from emdr2_hf.evaluation.calibration import calibrate as calibrate
    from emdr2_hf.evaluation.evaluate import evaluate_model as evaluate_model
    from emdr2_hf.evaluation.report import EvaluationReport as EvaluationReport
    from emdr2_hf.index.search import search_backends as search_backends
    from emdr2_hf.index.store import PassageIndex as PassageIndex
    from emdr2_hf.modeling.configuration import EMDR2Config as EMDR2Config
    from emdr2_hf.modeling.configuration import EMDR2FiDReaderConfig as EMDR2FiDReaderConfig
    from emdr2_hf.modeling.configuration import EMDR2RetrieverConfig as EMDR2RetrieverConfig
    from emdr2_hf.modeling.configuration import EMDR2SpanReaderConfig as EMDR2SpanReaderConfig
    from emdr2_hf.modeling.objectives import ObjectiveInput as ObjectiveInput
    from emdr2_hf.modeling.objectives import objectives as objectives
    from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA as EMDR2ForOpenQA
    from emdr2_hf.modeling.reader import EMDR2FiDReader as EMDR2FiDReader
    from emdr2_hf.modeling.retriever import EMDR2Retriever as EMDR2Retriever
    from emdr2_hf.modeling.span_reader import EMDR2SpanReader as EMDR2SpanReader
    from emdr2_hf.processing.inputs import Example as Example
    from emdr2_hf.ranking.terms import ScorerInput as ScorerInput
    from emdr2_hf.ranking.terms import scorers as scorers
    from emdr2_hf.readers.base import Reader as Reader
    from emdr2_hf.readers.base import Reading as Reading
    from emdr2_hf.readers.endpoint import EndpointReader as EndpointReader
    from emdr2_hf.readers.generation import Decoded as Decoded
    from emdr2_hf.readers.generation import DecodingInput as DecodingInput
    from emdr2_hf.readers.generation import decoders as decoders
    from emdr2_hf.serving.server import review_feedback as review_feedback
    from emdr2_hf.serving.server import serve_model as serve_model
    from emdr2_hf.training.arguments import EMDR2TrainingArguments as EMDR2TrainingArguments
    from emdr2_hf.training.callbacks import EarlyStoppingCallback as EarlyStoppingCallback
    from emdr2_hf.training.drafting import generate_questions as generate_questions
    from emdr2_hf.training.learning import Lesson as Lesson
    from emdr2_hf.training.learning import learn as learn
    from emdr2_hf.training.learning import restore_previous as restore_previous
    from emdr2_hf.training.pretraining import span_taggers as span_taggers
    from emdr2_hf.training.results import TrainingResults as TrainingResults
    from emdr2_hf.training.trainer import EMDR2Trainer as EMDR2Trainer

_NAMES = {
    "backbones.layers": ["poolers"],
    "cli.flags": ["parse_training_flags"],
    "cli.trials": ["check_machine"],
    "conversion.export": ["export_model"],
    "conversion.original": ["convert_emdr2"],
    "conversion.rag_and_fid": ["convert_fid", "convert_rag"],
    "core.errors": ["IndexMismatchError", "InputError"],
    "core.outputs": ["Answer", "Passage", "Quote"],
    "data.documents.readers": ["document_readers"],
    "data.passages": ["load_passages"],
    "data.questions": ["load_questions"],
    "evaluation.calibration": ["CalibrationReport", "calibrate"],
    "evaluation.evaluate": ["evaluate_model"],
    "evaluation.report": ["EvaluationReport"],
    "index.search": ["search_backends"],
    "index.store": ["PassageIndex"],
    "modeling.configuration": ["EMDR2Config", "EMDR2FiDReaderConfig", "EMDR2RetrieverConfig", "EMDR2SpanReaderConfig"],
    "modeling.objectives": ["ObjectiveInput", "objectives"],
    "modeling.open_qa": ["EMDR2ForOpenQA"],
    "modeling.reader": ["EMDR2FiDReader"],
    "modeling.retriever": ["EMDR2Retriever"],
    "modeling.span_reader": ["EMDR2SpanReader"],
    "processing.inputs": ["Example"],
    "ranking.terms": ["ScorerInput", "scorers"],
    "readers.base": ["Reader", "Reading"],
    "readers.endpoint": ["EndpointReader"],
    "readers.generation": ["Decoded", "DecodingInput", "decoders"],
    "serving.server": ["review_feedback", "serve_model"],
    "training.arguments": ["EMDR2TrainingArguments"],
    "training.callbacks": ["EarlyStoppingCallback"],
    "training.drafting": ["generate_questions"],
    "training.learning": ["Lesson", "learn", "restore_previous"],
    "training.pretraining": ["span_taggers"],
    "training.results": ["TrainingResults"],
    "training.trainer": ["EMDR2Trainer"],
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = sorted([*_MODULES, "metrics"])
__version__ = _version("emdr2_hf")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES.get(name, name)}")
    return getattr(module, name) if name in _MODULES else module


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


class _ImportAfter(MetaPathFinder):
    """Imports our module as soon as theirs has been imported, so that we need not import theirs to register with it."""

    def __init__(self, theirs: str, ours: str) -> None:
        self._theirs = theirs
        self._ours = ours

    def install(self) -> None:
        if self._theirs in sys.modules:
            importlib.import_module(self._ours)
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._theirs:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                self._follow(spec.loader)
                return spec
        return None

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def execute_and_follow(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._theirs:
                importlib.import_module(self._ours)

        loader.exec_module = execute_and_follow


_ImportAfter("transformers.models.auto.configuration_auto", "emdr2_hf.modeling.configuration").install()
_ImportAfter("transformers.models.auto.modeling_auto", "emdr2_hf.adapters.auto").install()
_ImportAfter("transformers.pipelines", "emdr2_hf.adapters.pipeline").install()
