import base64
import struct

import openai
import pytest

from colab_llm.backends.base import Embeddings
from tests.api.live import KEY, LiveServer
from tests.api.scripted import ScriptedBackend


class Lengths:
    """A text's vector starts with its length."""

    name, reranker = "acme/embedder", None

    async def embed(self, texts, keep=None):
        return Embeddings([struct.pack("<3f", len(text[:keep]), 4, 12) for text in texts], 5)


@pytest.fixture(scope="module")
def embed():
    with (
        LiveServer(ScriptedBackend(), Lengths()) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as sdk,
    ):
        yield lambda texts, **options: sdk.embeddings.create(model="any", input=texts, **options)


def test_vectors_come_in_order_as_floats_or_base64(embed):
    reply = embed(["abc", "a"], encoding_format="float")
    assert [(e.index, e.embedding) for e in reply.data] == [(0, [3, 4, 12]), (1, [1, 4, 12])]
    assert (reply.model, reply.usage.prompt_tokens) == ("acme/embedder", 5)
    [packed] = embed("abc", encoding_format="base64").data
    assert struct.unpack("<3f", base64.b64decode(packed.embedding)) == (3, 4, 12)


def test_fewer_dimensions_keep_the_direction_and_the_length(embed):
    assert embed("abc", dimensions=2).data[0].embedding == pytest.approx([7.8, 10.4])


@pytest.mark.parametrize(("cut", "length"), [(2, 2), (-1, 3)])
def test_texts_are_cut_if_asked(embed, cut, length):
    assert embed("abc", extra_body={"truncate_prompt_tokens": cut}).data[0].embedding[0] == length


@pytest.mark.parametrize(
    ("texts", "options", "words"),
    [
        ([1, 2], {}, "check_embedding_ctx_length=False"),
        ([[1, 2]], {}, "check_embedding_ctx_length=False"),
        ([], {}, "at least 1"),
        (["a"] * 2049, {}, "at most 2048"),
        ("a", {"dimensions": 4}, "vectors have 3"),
    ],
)
def test_bad_input_gets_400(embed, texts, options, words):
    with pytest.raises(openai.BadRequestError, match=words):
        embed(texts, **options)


def test_without_an_embedding_model_the_error_names_the_option(sdk):
    with pytest.raises(openai.BadRequestError, match="--embedding-model"):
        sdk.embeddings.create(model="any", input="Hi")
