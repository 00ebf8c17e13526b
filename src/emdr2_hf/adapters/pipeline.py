"""`transformers.pipeline("open-qa", model=...)`."""

from typing import Any

from transformers.pipelines import PIPELINE_REGISTRY, Pipeline

from emdr2_hf.core.errors import InputError
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA


class OpenQAPipeline(Pipeline):
    """Gives `{"answer", "score", "passages"}` for a question. Keywords are those of `EMDR2ForOpenQA.answer`."""

    _load_tokenizer = _load_processor = _load_image_processor = _load_feature_extractor = False

    def __call__(self, inputs: Any = None, *, question: Any = None, **options: Any) -> Any:
        # The model batches by itself; the pipeline's batching would need a tokenizer to pad with.
        asked = question if inputs is None else inputs
        options = self._forward_params | options
        if not isinstance(self.model, EMDR2ForOpenQA):
            raise InputError(f"The open-qa pipeline needs an EMDR2ForOpenQA, not a {type(self.model).__name__}.")
        if self._batch_size:
            options.setdefault("batch_size", self._batch_size)
        return self.postprocess(self._forward(self.preprocess(asked), **options))

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return {}, {name: value for name, value in options.items() if name != "dtype"}, {}

    def preprocess(self, inputs: Any) -> Any:
        if isinstance(inputs, dict):
            return inputs.get("question")
        return [self.preprocess(item) for item in inputs] if isinstance(inputs, list) else inputs

    def _forward(self, questions: Any, **options: Any) -> Any:
        return self.model.answer(questions, **options)

    def postprocess(self, answers: Any) -> Any:
        return [answer.to_dict() for answer in answers] if isinstance(answers, list) else answers.to_dict()


PIPELINE_REGISTRY.register_pipeline("open-qa", OpenQAPipeline, pt_model=EMDR2ForOpenQA, type="text")
