"""Images, text files and PDFs, from the browser to the model."""

import io
import json
from dataclasses import replace

import pypdf
import pytest
from matplotlib.figure import Figure
from PIL import Image
from playwright.sync_api import expect

from colab_llm.api import pdf, pdf_reader
from tests.api.scripted import MODEL
from tests.web.tab import sent

pytestmark = pytest.mark.once


def picture(size=(40, 20), kind="PNG", **options):
    Image.new("RGB", size, "red").save(saved := io.BytesIO(), kind, **options)
    return saved.getvalue()


def document(text):
    (figure := Figure()).text(0.1, 0.5, text)
    figure.savefig(saved := io.BytesIO(), format="pdf")
    return saved.getvalue()


def blank_document(pages=1, password=None):
    writer = pypdf.PdfWriter()
    for _ in range(pages):
        writer.add_blank_page(10, 10)
    if password:
        writer.encrypt(password)
    writer.write(saved := io.BytesIO())
    return saved.getvalue()


def seen(backend):
    images = [image for each in backend.requests[-1].prompt.messages for image in each.images]
    return [Image.open(io.BytesIO(image.data)) for image in images]


@pytest.fixture
def sees(backend):
    backend.info = replace(MODEL, sees=True)


@pytest.fixture
def ready(tab):
    expect(tab.page.locator("#model-name")).to_have_text("tiny")
    return tab


def test_a_pasted_image_outlives_a_reload_a_deletion_and_an_export(sees, ready, backend):
    tab = ready
    tab.attach("shot.png", picture(), "image/png", by="paste")
    tab.page.reload()
    tab.ask("What")
    exported = tab.download("Export all")
    for bring_back in (tab.button("Undo").click, lambda: tab.upload(exported)):
        tab.titles.hover()
        tab.button("Delete: What").click()
        bring_back()
        tab.button("What").click()
        tab.page.reload()
        expect(tab.page.locator(".question canvas")).to_be_visible()
    tab.ask("Again")
    [image] = seen(backend)
    assert (image.size, image.getpixel((0, 0))) == ((40, 20), (255, 0, 0))
    assert len(json.loads(exported)["files"]) == 1


def test_a_phones_photo_is_sent_upright_and_smaller(sees, ready, backend):
    (exif := Image.Exif())[0x0112] = 6  # the camera was turned
    ready.attach("photo.jpg", picture((3136, 1000), "JPEG", exif=exif), "image/jpeg")
    ready.button("Send").click()
    ready.finished()
    assert seen(backend)[0].size == (500, 1568)
    expect(ready.titles).to_have_text(["photo.jpg"])


def test_text_and_pdfs_are_sent_as_text_and_stay_through_an_edit(ready, backend):
    ready.attach("a.py", "\ufeffx = 'é'\r\ny = 2".encode())
    ready.attach("b.pdf", document("The answer is 42"), "application/pdf")
    ready.attach("c.txt", b"Unwanted")
    ready.button("Remove c.txt").click()
    ready.ask("Read")
    ready.button("Edit").click()
    ready.page.keyboard.type(" it\n")
    ready.finished()
    [(_, text)] = sent(backend)
    assert text == (
        "<file name=\"a.py\">\nx = 'é'\ny = 2\n</file>\n\n"
        '<file name="b.pdf">\nThe answer is 42\n</file>\n\nRead it'
    )


def test_what_cannot_be_attached_is_named_with_the_reason(ready):
    for name, data, kind, reason in [
        ("a.png", picture(), "image/png", "cannot see images"),
        ("a.zip", b"PK\x03\x04\0\0", "", "not an image, a PDF or UTF-8 text"),
        ("a.txt", b"a" * (2**20 + 1), "", "over 1 MB"),
        ("a.pdf", b"%PDF-1.7 cut", "", "cannot be read"),
    ]:
        ready.attach(name, data, kind)
        expect(ready.page.locator("#not-attached")).to_contain_text(f"{name} was not attached")
        expect(ready.page.locator("#not-attached")).to_contain_text(reason)
    expect(ready.button("Send")).to_be_disabled()


def test_a_pdf_without_text_or_with_too_many_pages_is_refused():
    assert "may be a scan" in pdf_reader.read(blank_document())["error"]
    assert "over 500 pages" in pdf_reader.read(blank_document(501))["error"]


def test_a_pdf_with_a_password_is_refused(server):
    reply = server.client().post("/page/pdf", content=blank_document(password="secret"))
    assert reply.status_code == 400 and "encrypted" in reply.text


def test_a_pdf_that_takes_too_long_is_given_up(server, monkeypatch):
    monkeypatch.setattr(pdf, "SECONDS", 0.001)
    reply = server.client().post("/page/pdf", content=blank_document())
    assert reply.status_code == 400 and "too long" in reply.text


@pytest.mark.parametrize("path", ["/page/pdf", "/page/maths"])
def test_the_pages_own_routes_need_a_key(server, path):
    assert server.client(key=None).post(path, json={"formulas": []}).status_code == 401
