"""The end of a run: calibrating on its held-out questions."""

from datasets import Dataset

from emdr2_hf.configuration import neighbor_rule
from emdr2_hf.evaluation.calibration import NotCalibratedError, cautions, fit_calibration
from emdr2_hf.index.store import IndexStore
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA
from emdr2_hf.persistence.calibrations import Calibration
from emdr2_hf.retrieval.search import Retrieval
from emdr2_hf.settings import MIN_F1
from emdr2_hf.training.ranks import Ranks

_MOST = 1000  # questions; a handful of weights gains little from more


def calibrate_trained(
    model: EMDR2ForOpenQA, index: IndexStore, questions: Dataset, earlier: Calibration | None, ranks: Ranks
) -> list[str]:
    """Called by all the processes. Returns what the run's results should say of it."""
    questions = questions.select(range(0, len(questions), -(-len(questions) // _MOST)))
    retrieval = Retrieval(model.retriever, index, neighbor_rule(model.config))
    min_f1 = earlier.min_f1 if earlier else MIN_F1  # so that a saved threshold keeps its meaning
    try:
        report = fit_calibration(model, retrieval, questions, min_f1=min_f1, progress=ranks.is_main, share=ranks.map)
    except NotCalibratedError as error:
        return [f"The eval questions could not calibrate the model. {error}"]
    return ["The model is calibrated on the eval questions.", str(report), *cautions(questions)]
