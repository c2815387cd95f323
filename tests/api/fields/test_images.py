"""Images in each dialect, for a model that sees."""

import base64
import io
import random
import struct
import zlib
from dataclasses import replace

import PIL.Image
import pytest

from tests.api.live import HELLO

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
RED, BLUE = (255, 0, 0), (0, 0, 255)


def saved(picture, kind="png", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def encoded(data):
    return base64.b64encode(data).decode()


PNG = saved(PIL.Image.new("RGB", (4, 3), RED))
URL = f"data:image/png;base64,{encoded(PNG)}"
BLOCK = {"type": "image", "source": {"type": "base64", "data": encoded(PNG)}}
INPUT = {"type": "input_image", "image_url": URL}


def part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    return {"role": "user", "content": list(parts)}


@pytest.fixture(autouse=True)
def sees(backend):
    backend.info = replace(backend.info, sees=True)


@pytest.fixture
def ask(http):
    def ask(data):
        url = data if isinstance(data, str) else f"data:image/jpeg;base64,{encoded(data)}"
        return http.post(CHAT, json={"messages": [user(part(url), "What is this?")]})

    return ask


@pytest.fixture
def seen(ask, backend):
    def seen(data):
        assert (reply := ask(data)).status_code == 200, reply.text
        return PIL.Image.open(io.BytesIO(backend.request.prompt.messages[0].images[0].data))

    return seen


def test_clients_are_told_that_the_model_sees(http):
    assert (
        http.get("/me").json()["sees"] is http.get("/v1/models").json()["data"][0]["sees"] is True
    )


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (CHAT, user(part(URL))),
        (CHAT, user({"type": "image_url", "image_url": URL})),
        (CHAT, user({"type": "file", "file": {"file_data": URL}})),
        (CHAT, user(part(f" DATA:image/png;base64,{base64.encodebytes(PNG).decode()}"))),
        (CHAT, user(part(base64.urlsafe_b64encode(PNG).decode().rstrip("=")))),
        (CHAT, {"role": "tool", "content": [{"type": "image", "data": encoded(PNG)}]}),
        (MESSAGES, user(BLOCK)),
        (MESSAGES, user({"type": "tool_result", "content": [BLOCK]})),
        (MESSAGES, user({"type": "tool_result", "content": [BLOCK], "is_error": True})),
        (RESPONSES, user(INPUT)),
        (RESPONSES, {"type": "function_call_output", "call_id": "a", "output": [INPUT]}),
    ],
)
def test_an_image_reaches_the_model_unchanged(http, backend, path, message):
    assert http.post(path, json={"messages": [message], "input": [message]}).status_code == 200
    assert [image.data for image in backend.request.prompt.messages[0].images] == [PNG]


def test_a_stored_response_keeps_its_image(sdk, backend):
    first = sdk.responses.create(model="m", input=[user(INPUT)])
    sdk.responses.create(model="m", input="And its colour?", previous_response_id=first.id)
    assert backend.requests[1].prompt.messages[0].images[0].data == PNG


def test_a_phone_photo_is_turned_upright_and_scaled_down(seen):
    photo, exif = PIL.Image.new("RGB", (4800, 3600), BLUE), PIL.Image.Exif()
    photo.paste(RED, (0, 0, 2400, 3600))
    exif[0x0112] = 6  # the stored left edge is the top
    picture = seen(saved(photo, "jpeg", exif=exif))
    assert picture.size == (1773, 2364) and not picture.getexif()
    assert picture.getpixel((900, 100)) == pytest.approx(RED, abs=3)


def test_a_photo_of_200_megapixels_is_taken(seen):
    picture = seen(saved(PIL.Image.new("L", (16320, 12240), 90), "jpeg"))
    assert (picture.size, picture.getpixel((5, 5))) == ((2364, 1773), (90, 90, 90))


def test_a_file_may_be_larger_than_a_body_of_text(seen):
    noise = PIL.Image.frombytes("RGB", (1600, 1600), random.Random(0).randbytes(3 * 1600**2))
    assert seen(saved(noise, compress_level=0)).size == (1600, 1600)


@pytest.mark.parametrize(
    ("kind", "mode", "colour", "expected"),
    [
        ("png", "RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("png", "I;16", 0x8000, (128, 128, 128)),
        ("png", "L", 9, (9, 9, 9)),
        ("gif", "RGB", RED, RED),
        ("webp", "RGB", BLUE, BLUE),
        ("jpeg", "CMYK", (0, 255, 255, 0), RED),
    ],
)
def test_every_colour_mode_becomes_rgb(seen, kind, mode, colour, expected):
    picture = seen(saved(PIL.Image.new(mode, (8, 8), colour), kind))
    assert picture.getpixel((4, 4)) == pytest.approx(expected, abs=3)


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("data", "word"),
    [
        ("https://example.invalid/cat.png", "fetches no URL"),
        ("", "no data"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1", "HEIC"),
        (b"<svg/>", "JPEG, PNG, WebP or GIF"),
        (PNG[:45], "cut short"),
        (claiming(10_000, 5_000), "10000 x 5000 pixels"),
        (claiming(60_000, 60_000), "million"),
        (b"\xff\xd8" * (2**24 + 9), "over 32 MB"),
    ],
    ids=range(8),
)
def test_an_image_that_cannot_be_taken_is_refused_with_the_cause(ask, backend, data, word):
    reply = ask(data)
    assert reply.status_code == 400 and word in reply.text and "messages[0].content" in reply.text
    assert backend.requests == []


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp"])
def test_damage_anywhere_in_a_file_is_never_a_server_error(ask, kind):
    exif, chance = PIL.Image.Exif(), random.Random(0)
    exif[0x0112] = 6
    whole = saved(PIL.Image.new("RGB", (9, 9), RED), kind, exif=exif)
    for _ in range(25):
        data = bytearray(whole)
        data[chance.randrange(min(len(data), 90))] = chance.randrange(256)
        assert ask(bytes(data)).status_code in (200, 400)


def test_too_many_images_are_refused_before_any_is_read(http):
    reply = http.post(CHAT, json={"messages": [user(*[part("broken")] * 33)]})
    assert reply.status_code == 400 and "the limit is 32" in reply.text


def test_a_bad_image_in_an_earlier_turn_becomes_a_note(http, backend):
    http.post(CHAT, json={"messages": [user(part("https://example.invalid/a.png")), *HELLO]})
    assert "image omitted: This server fetches no URL" in backend.request.prompt.messages[0].content
