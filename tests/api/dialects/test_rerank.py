import pytest

from colab_llm.backends.base import Scores
from tests.api.live import LiveServer
from tests.api.scripted import ScriptedBackend

ASK = {"query": "a", "documents": ["ab", {"text": "aaa"}, "b"]}


class Counts:
    """A document scores how often the query is in it."""

    name, reranker = None, "acme/reranker"

    async def score(self, query, documents, keep=None):
        return Scores([document.count(query) for document in documents], 5)


@pytest.fixture(scope="module")
def post():
    with LiveServer(ScriptedBackend(), Counts()) as server, server.client() as http:
        yield lambda path="/v1/rerank", **fields: http.post(path, json=ASK | fields)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_the_best_documents_come_first(post, path):
    reply = post(path, top_n=2).json()
    assert reply["results"] == [
        {"index": 1, "relevance_score": 3, "document": {"text": "aaa"}},
        {"index": 0, "relevance_score": 1, "document": {"text": "ab"}},
    ]
    assert (reply["model"], reply["usage"]) == ("acme/reranker", {"total_tokens": 5})


def test_documents_can_be_left_out_of_the_reply(post):
    assert post(return_documents=False).json()["results"][2] == {"index": 2, "relevance_score": 0}


@pytest.mark.parametrize(
    "fields",
    [
        {"query": ""},
        {"query": "a" * 16_385},
        {"documents": ["a"] * 2049},
        {"documents": [{"title": "a"}]},
        {"rank_fields": ["title"]},
    ],
)
def test_bad_input_gets_400(post, fields):
    reply = post(**fields)
    assert reply.status_code == 400 and reply.json()["error"]["param"].startswith(*fields)


def test_a_missing_model_is_named_by_its_option(post, http):
    assert "--rerank-model" in http.post("/v1/rerank", json=ASK).text
    assert "--embedding-model" in post("/v1/embeddings", input="a").text
