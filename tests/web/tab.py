"""A browser tab on the chat page, used as a person would use it."""

import base64
from pathlib import Path

from playwright.sync_api import expect


def sent(backend):
    return [(each.role, each.content) for each in backend.requests[-1].prompt.messages]


class Tab:
    def __init__(self, page):
        self.page, self.urls, self.faults = page, [], []
        self.prompt = page.get_by_role("textbox", name="Message", exact=True)
        self.questions = page.locator(".bubble")
        self.answers = page.locator(".answer")
        self.titles = page.locator("#chats .title")
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("pageerror", self.faults.append)
        page.on("console", lambda line: "Policy" in line.text and self.faults.append(line.text))
        page.on("dialog", lambda dialog: dialog.accept())

    def open(self, url):
        self.page.goto(url)
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.prompt.fill(text)
        self.prompt.press("Enter")

    def ask(self, text):
        self.send(text)
        expect(self.questions.last).to_have_text(text)
        return self.finished()

    def finished(self):
        expect(self.answers.last).to_have_attribute("aria-busy", "false")
        return self.answers.last

    def download(self, name):
        with self.page.expect_download() as caught:
            self.button(name).click()
        return Path(caught.value.path()).read_text()

    def upload(self, text):
        file = {"name": "chats.json", "mimeType": "application/json", "buffer": text.encode()}
        self.page.locator("#file").set_input_files(file)

    def attach(self, name, data, kind="", by="drop"):
        """`by` is "drop" or "paste"."""
        self.prompt.evaluate(
            """(box, [name, data, type, by]) => {
                const given = new DataTransfer();
                const bytes = Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0));
                given.items.add(new File([bytes], name, { type }));
                const Kind = by === "drop" ? DragEvent : ClipboardEvent;
                const fields = { dataTransfer: given, clipboardData: given, bubbles: true };
                box.dispatchEvent(new Kind(by, fields));
            }""",
            [name, base64.b64encode(data).decode(), kind, by],
        )
        expect(self.page.locator("#attached .waiting")).to_have_count(0)

    def fill_storage(self):
        self.page.evaluate(
            """for (let size = 1 << 22, n = 0; size; ) {
                try { localStorage.setItem(n++, "x".repeat(size)) } catch { size >>= 1 }
            }"""
        )

    def beside(self):
        """Another tab of the same browser."""
        return Tab(self.page.context.new_page()).open(self.page.url)

    @property
    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")
