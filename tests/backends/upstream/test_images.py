"""Images on their way to an upstream."""

from dataclasses import replace

import pytest

from colab_llm.errors import RequestError
from colab_llm.generation import Chat, Media, Message, Request
from tests.api import live, scripted
from tests.api.fields.test_images import PNG, URL, part
from tests.backends.upstream.stand_in import StandIn, before, events, running

pytestmark = pytest.mark.anyio
IMAGE = Media("image", "messages[0].content", URL)
QUESTION = Request(Chat((Message("user", (IMAGE, "What?")),)))
RESULT = Request(Chat((Message("user", "Look."), Message("tool", (IMAGE,), answers="a"))))


async def test_an_image_is_passed_on_as_data():
    async with before(upstream := StandIn()) as backend:
        await events(backend, QUESTION)
    [message] = upstream.bodies[0]["messages"]
    assert message["content"] == [part(URL), {"type": "text", "text": "What?"}]


async def test_a_tools_image_follows_its_result_in_a_users_message():
    async with before(upstream := StandIn()) as backend:
        await events(backend, RESULT)
    _, result, after = upstream.bodies[0]["messages"]
    assert isinstance(result["content"], str) and after == {"role": "user", "content": [part(URL)]}


@pytest.mark.parametrize(("asked", "tries"), [(QUESTION, 1), (RESULT, 2)])
async def test_a_server_that_refuses_an_earlier_image_is_tried_with_a_note(asked, tries):
    upstream = StandIn()
    upstream.script = (400, "This model has no vision.")
    async with before(upstream) as backend:
        with pytest.raises(RequestError):
            await events(backend, asked)
    assert len(upstream.bodies) == tries
    assert ("image omitted" in str(upstream.bodies[-1])) == (tries == 2)


@pytest.mark.parametrize("sees", [False, True])
async def test_another_colab_llm_tells_whether_it_sees(sees):
    behind = scripted.ScriptedBackend()
    behind.info = replace(behind.info, sees=sees)
    with live.LiveServer(behind) as server:
        async with running(upstream=server.url, upstream_key=live.KEY) as backend:
            assert backend.model.sees is sees
            await events(backend, RESULT)
    assert [image.data for image in behind.request.prompt.messages[1].images] == [PNG] * sees
