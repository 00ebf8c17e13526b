"""The retrievers for LangChain and LlamaIndex, in those libraries."""

import asyncio

import pytest
from langchain_tests.integration_tests import RetrieversIntegrationTests
from llama_index.core.schema import MetadataMode
from llama_index.core.vector_stores import MetadataFilter, MetadataFilters

from emdr2_hf import InputError
from emdr2_hf.adapters.langchain import EMDR2LangChainRetriever
from emdr2_hf.adapters.llama_index import EMDR2LlamaIndexRetriever
from tiny import ASKED, PASSAGES


@pytest.fixture(scope="module")
def model(make_model):
    return make_model(
        passages=[row | {"team": row["id"][-4:], "tags": row["id"].split("-")} for row in PASSAGES], lexical="bm25"
    )


@pytest.mark.asyncio
@pytest.mark.filterwarnings("ignore:.*is not an async function")
class TestLangChainsStandard(RetrieversIntegrationTests):
    retriever_constructor = EMDR2LangChainRetriever
    retriever_query_example = ASKED[0]

    @pytest.fixture(autouse=True)
    def _model(self, model):
        self.model = model

    @property
    def retriever_constructor_params(self):
        return {"model": self.model, "k": 2}


def test_langchain_gets_the_models_passages_and_a_call_only_narrows_the_filter(model):
    retriever = EMDR2LangChainRetriever(model=model, where={"team": "home", "title": ["fox", "owl", "eel"]})
    where = {"title": ["owl", "eel", "yak"]}
    expected = model.retrieve(ASKED[0], where={"team": "home", "title": ["owl", "eel"]})
    for documents in (retriever.invoke(ASKED[0], where=where), asyncio.run(retriever.ainvoke(ASKED[0], where=where))):
        assert [(d.id, d.page_content, d.metadata["score"], d.metadata["scores"]) for d in documents] == [
            (p.id, p.text, p.score, p.scores) for p in expected
        ]
        assert [document.metadata["team"] for document in documents] == ["home"] * 2
    assert retriever.invoke(ASKED[0], where={"team": "meal"}) == []
    with pytest.raises(ValueError, match="filter"):
        EMDR2LangChainRetriever(model=model, filter={"team": "home"})
    assert (retriever | len).batch(ASKED[:2]) == [3, 3]


def test_llamaindex_gets_the_models_passages(model):
    inner = MetadataFilters(filters=[MetadataFilter(key="title", value=["owl", "eel", "yak"], operator="in")])
    filters = MetadataFilters(filters=[MetadataFilter(key="team", value="home"), inner])
    retriever = EMDR2LlamaIndexRetriever(model, 2, filters)
    expected = model.retrieve(ASKED[0], 2, where={"team": "home", "title": ["owl", "eel", "yak"]})
    for nodes in (retriever.retrieve(ASKED[0]), asyncio.run(retriever.aretrieve(ASKED[0]))):
        assert [(n.node_id, n.score, n.metadata["team"], n.get_content(MetadataMode.LLM)) for n in nodes] == [
            (p.id, p.score, "home", f"title: {p.title}\n\n{p.text}") for p in expected
        ]


def test_two_filters_on_a_list_both_hold(model):
    filters = MetadataFilters(filters=[MetadataFilter(key="tags", value=tag) for tag in ("owl", "meal")])
    assert [node.node_id for node in EMDR2LlamaIndexRetriever(model, filters=filters).retrieve("Why?")] == ["owl-meal"]


@pytest.mark.parametrize(("operator", "condition"), [(">", "and"), ("==", "or")])
def test_a_filter_that_cannot_be_applied_is_refused(model, operator, condition):
    filters = MetadataFilters(filters=[MetadataFilter(key="team", value="a", operator=operator)], condition=condition)
    with pytest.raises(InputError, match=r"[Oo]nly"):
        EMDR2LlamaIndexRetriever(model, filters=filters)
