"""A model as a LlamaIndex retriever."""

import asyncio
from collections.abc import Iterator
from typing import Any

from emdr2_hf.adapters.shared import all_of, metadata_of
from emdr2_hf.core.errors import InputError, import_extra
from emdr2_hf.core.outputs import Passage
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA

import_extra("llama_index.core", "llama-index")

from llama_index.core.retrievers import BaseRetriever
from llama_index.core.schema import NodeRelationship, NodeWithScore, QueryBundle, RelatedNodeInfo, TextNode
from llama_index.core.vector_stores import FilterCondition, FilterOperator, MetadataFilters

__all__ = ["EMDR2LlamaIndexRetriever"]


class EMDR2LlamaIndexRetriever(BaseRetriever):
    """Gives a scored node for each passage, with its columns, `title`, `location` and `scores` as metadata.

    Args:
        model: one that has an index.
        similarity_top_k: how many passages; by default the model's `top_k`.
        filters: `MetadataFilters` that are joined by "and", with the operators "==" and "in".
        **options: those of LlamaIndex's `BaseRetriever`, such as `callback_manager`.

    Example:
        >>> nodes = EMDR2LlamaIndexRetriever(model, similarity_top_k=4).retrieve("Who approves refunds?")
    """

    def __init__(
        self,
        model: EMDR2ForOpenQA,
        similarity_top_k: int | None = None,
        filters: MetadataFilters | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._model = model
        self._top_k = similarity_top_k
        self._filters = list(_conditions(filters)) if filters else []

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        passages = self._model.retrieve(query_bundle.query_str, self._top_k, where=all_of(self._model, self._filters))
        return [NodeWithScore(node=_node(passage), score=passage.score) for passage in passages]

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return await asyncio.to_thread(self._retrieve, query_bundle)


def _conditions(filters: MetadataFilters) -> Iterator[tuple[str, Any]]:
    if filters.condition not in (FilterCondition.AND, None):
        raise InputError(f'Filters can only be joined by "and", not by {filters.condition.value!r}.')
    for item in filters.filters:
        if isinstance(item, MetadataFilters):
            yield from _conditions(item)
        elif item.operator in (FilterOperator.EQ, FilterOperator.IN):
            yield item.key, item.value
        else:
            raise InputError(f'The filter on {item.key!r} has {item.operator.value!r}. Only "==" and "in" work.')


def _node(passage: Passage) -> TextNode:
    metadata = metadata_of(passage)
    hidden = [key for key in metadata if key != "title"]  # LlamaIndex would put all the others into prompts
    return TextNode(
        id_=passage.id,
        text=passage.text,
        metadata=metadata,
        excluded_llm_metadata_keys=hidden,
        excluded_embed_metadata_keys=hidden,
        relationships={NodeRelationship.SOURCE: RelatedNodeInfo(node_id=str(metadata["doc_id"] or passage.id))},
    )
