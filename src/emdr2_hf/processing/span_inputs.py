"""An extractive reader's token ids: a question beside each window of a text."""

from emdr2_hf.configuration import EMDR2SpanReaderConfig, position_limit
from emdr2_hf.processing.tokens import Processor, TextEncoder, Tokens

_WINDOW = 384  # tokens, as such models are trained with


class SpanProcessor(Processor):
    name = "span_reader"

    def __init__(self, config: EMDR2SpanReaderConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def folders(self) -> list[str]:
        return ["span_tokenizer"]

    @property
    def text(self) -> TextEncoder:
        return self.encoder("span_tokenizer")

    def windows(self, question: str, text: str) -> list[Tokens]:
        """Each has its `offsets` in the text. They overlap by a third, and a very long question keeps its end."""
        encoder, length = self.text, min(_WINDOW, position_limit(self.config.extractor))
        question = encoder.literal(question)
        (asked,) = encoder([question], add_special_tokens=False, return_offsets_mapping=True)
        if len(asked["input_ids"]) > length // 4:
            question = question[asked["offset_mapping"][-(length // 4)][0] :]
        return encoder.windows(question, text, length, overlap=length // 3)
