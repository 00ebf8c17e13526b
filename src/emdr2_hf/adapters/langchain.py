"""A model as a LangChain retriever."""

import asyncio
from typing import Any

from emdr2_hf.adapters.shared import all_of, metadata_of
from emdr2_hf.core.errors import import_extra
from emdr2_hf.modeling.open_qa import EMDR2ForOpenQA

import_extra("langchain_core", "langchain")

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from pydantic import ConfigDict

__all__ = ["EMDR2LangChainRetriever"]


class EMDR2LangChainRetriever(BaseRetriever):
    """Gives a `Document` for each passage, with its columns, `title`, `location`, `score` and `scores` as metadata.

    Args:
        model: one that has an index.
        k: how many passages; by default the model's `top_k`. `invoke` takes it too.
        where: as in the model's `retrieve`. One that is given to `invoke` narrows it further.

    Example:
        >>> documents = EMDR2LangChainRetriever(model=model, k=4).invoke("Who approves refunds?")
    """

    model_config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)  # or a misnamed filter would be ignored

    model: EMDR2ForOpenQA
    k: int | None = None
    where: dict[str, Any] | None = None

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, k: int | None = None, where: dict[str, Any] | None = None
    ) -> list[Document]:
        filters = all_of(self.model, [*(self.where or {}).items(), *(where or {}).items()])
        passages = self.model.retrieve(query, self.k if k is None else k, where=filters)
        return [Document(id=p.id, page_content=p.text, metadata=metadata_of(p)) for p in passages]

    async def _aget_relevant_documents(self, query: str, *, run_manager: Any, **options: Any) -> list[Document]:
        return await asyncio.to_thread(self._get_relevant_documents, query, run_manager=run_manager, **options)
