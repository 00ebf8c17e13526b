"""The retriever's token ids."""

from emdr2_hf._words import with_file_name
from emdr2_hf.configuration import EMDR2RetrieverConfig
from emdr2_hf.errors import InputError
from emdr2_hf.outputs import Passage
from emdr2_hf.processing.tokens import Processor, TextEncoder, Tokens, as_asked
from emdr2_hf.settings import PAIR


class RetrieverProcessor(Processor):
    name = "retriever"

    def __init__(self, config: EMDR2RetrieverConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def folders(self) -> list[str]:
        used = {"question": True, "passage": not self.config.shared_towers, "reranker": self.config.cross_encoder}
        return [f"{name}_tokenizer" for name, present in used.items() if present]

    @property
    def pairs(self) -> TextEncoder:
        return self.encoder("reranker_tokenizer")

    @property
    def questions(self) -> TextEncoder:
        return self.encoder("question_tokenizer")

    @property
    def passages(self) -> TextEncoder:
        return self.encoder("passage_tokenizer")

    @property
    def passage_limit(self) -> int:
        return self.config.retriever_max_length

    def passage_lengths(self, titles: list[str], texts: list[str]) -> list[int]:
        return [len(row["input_ids"]) for row in self.passage_tokens(titles, texts, cut=False)]

    def question_tokens(self, questions: list[str]) -> list[Tokens]:
        encoder, config = self.questions, self.config
        settings = (config.lowercase, config.retriever_max_length)
        keys = [(config.question_prefix + encoder.literal(self._asked(text)), settings) for text in questions]
        rows = encoder.recent.get(keys, lambda new: self._tokens(encoder, [text for text, _ in new]))
        return [{"input_ids": row["input_ids"]} for row in rows]

    def passage_tokens(self, titles: list[str], texts: list[str], cut: bool = True) -> list[Tokens]:
        encoder, prefix, template = self.passages, self.config.passage_prefix, self.config.passage_format
        if template == PAIR:
            columns = [[prefix + encoder.literal(title) for title in titles], list(map(encoder.literal, texts))]
        else:
            pairs = zip(titles, texts, strict=True)
            columns = [[prefix + encoder.fill(template if a.strip() else "{text}", title=a, text=b) for a, b in pairs]]
        return self._tokens(encoder, *columns, cut=cut) if texts else []

    def cached_passage_tokens(self, passages: list[Passage]) -> list[Tokens]:
        """For the hits of a batch, which come again. Indexing sees each passage once, and keeps none."""
        config = self.config
        settings = (config.passage_format, config.passage_prefix, config.lowercase, config.retriever_max_length)
        keys = [(passage.title, passage.text, settings) for passage in passages]
        return self.passages.cache.get(keys, lambda new: self.passage_tokens([k[0] for k in new], [k[1] for k in new]))

    def pair_tokens(self, question: str, passages: list[Passage]) -> list[Tokens]:
        """The re-ranker's inputs. One that is too long is cut in the passage."""
        encoder, limit = self.pairs, self.config.reranker_max_length
        question = self._asked(question)

        def tokenize(keys: list[tuple[str, str, int]]) -> list[Tokens]:
            if fault := self.no_room_in_pair(question):
                raise InputError(f"A question {fault}.")
            asked, texts = [encoder.literal(question)] * len(keys), [encoder.literal(text) for _, text, _ in keys]
            return encoder(asked, texts, truncation="only_second", max_length=limit)

        return encoder.recent.get([(question, self._pair_text(passage), limit) for passage in passages], tokenize)

    def no_room_in_pair(self, question: str) -> str | None:
        """What keeps the re-ranker from reading a question, if anything."""
        (tokens,), limit = self.pairs([self.pairs.literal(question)], ["a"]), self.config.reranker_max_length
        if (length := len(tokens["input_ids"])) > limit:
            return f"takes {length:,} tokens, which leaves no room for a passage (reranker_max_length is {limit})"
        return None

    def _asked(self, question: str) -> str:
        return as_asked(question, self.config.uniform_questions)

    def _pair_text(self, passage: Passage) -> str:
        title = passage.title
        if self.config.search_file_names:
            title = with_file_name(title, passage.metadata.get("file"))
        return f"{title}. {passage.text}" if title.strip() else passage.text

    def _tokens(self, encoder: TextEncoder, *columns: list[str], cut: bool = True) -> list[Tokens]:
        cased = [list(map(encoder.lower, column)) for column in columns] if self.config.lowercase else columns
        return encoder(*cased, truncation=cut, max_length=self.config.retriever_max_length if cut else None)
