"""The chat page in Chromium, on a scripted model."""

import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import yaml
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from colab_llm.backends.base import Status
from colab_llm.errors import EngineError
from colab_llm.generation import Reasoning, Text
from tests.api.live import HELLO, KEY
from tests.api.scripted import ANSWER, MODEL, Pause, finish, greeting
from tests.web import samples
from tests.web.tab import Tab, sent

pytestmark = pytest.mark.once

# What version 1 stores. Later versions must go on reading it.
STORED = {
    "id": "1-2",
    "title": "Kept",
    "updated": 1_700_000_000_000,
    "messages": [
        {"role": "user", "content": "Old question"},
        {"role": "assistant", "content": "Old answer", "reasoning": "", "finish": "stop"},
    ],
}


def in_page(tab, body, argument):
    """Runs `body` with the page's own modules."""
    return tab.page.evaluate(
        f"""async (given) => {{
            const {{ markdown }} = await import("/web/markdown.js");
            const {{ patch }} = await import("/web/dom.js");
            {body}
        }}""",
        argument,
    )


class Letters(HTMLParser):
    """Each letter, with the elements around it that give it meaning."""

    def __init__(self, html):
        super().__init__()
        self.found, self._open = [], []
        self.feed(re.sub(r'<div class="code-bar">.*?</div>', "", html))

    def handle_starttag(self, tag, attributes):
        if tag == "hr":
            self.found.append(tag)
        elif tag != "br":
            self._open.append(dict(attributes).get("href") or {"s": "del"}.get(tag, tag))

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        around = sorted(tag for tag in self._open if tag not in ("div", "p", "span"))
        self.found += [(letter, around) for letter in data if letter.strip()]


def test_the_link_opens_a_chat_and_its_key_leaves_the_address(tab, server, backend):
    def script(_):
        yield from (Reasoning(0, "Hmm."), Text(0, "Use **this**:\n```py\nx = "))
        while not seen:
            yield Pause(0.03)
        yield from (Text(0, "'<b>'\n```"), finish())

    backend.script, seen = script, False
    tab.send("Hi")
    expect(tab.answers.locator("strong")).to_have_text("this")
    seen = True
    answer = tab.finished()
    expect(answer).to_contain_text(re.compile(r"[\d.]+ tokens/s · 4 tokens"))
    expect(answer.get_by_text("Hmm.")).to_be_hidden()
    answer.get_by_text("Thoughts").click()
    expect(answer.get_by_text("Hmm.")).to_be_visible()
    tab.button("Copy code").click()
    assert tab.clipboard == "x = '<b>'"

    assert tab.page.url == f"{server.url}/"
    tab.page.reload()
    tab.ask("More")
    assert [role for role, _ in sent(backend)] == ["user", "assistant", "user"]
    assert all(url.startswith(server.url) and "sk-" not in url.split("#")[0] for url in tab.urls)


def test_a_missing_wrong_or_revoked_key_is_named_and_asked_for(tab, server, backend):
    def give(key):
        tab.page.get_by_label("Key or link").fill(key)
        tab.page.keyboard.press("Enter")

    reason = tab.page.locator("#key-reason")
    tab.button("Forget key").click()
    tab.page.reload()
    expect(reason).to_contain_text("needs a key")
    for wrong in ("sk-wrong", "ключ"):
        give(wrong)
        expect(reason).to_contain_text("wrong, or has been revoked")

    give(f" {server.team.add('ana').invite(server.url).link} ")
    expect(tab.page.locator("#name")).to_have_text("ana")
    backend.script = [Text(0, "Half"), Pause()]
    tab.send("Hi")
    expect(tab.answers).to_contain_text("Half")
    server.team.revoke("ana")
    expect(reason).to_be_visible()
    give(server.team.guest.key)
    expect(tab.finished()).to_contain_text(re.compile("Half.*revoked"))


def test_a_question_waits_through_the_loading_and_the_queue_and_can_be_stopped(
    tab, server, backend
):
    backend.status, backend.script = Status("downloading", 0.42), [Pause()]
    tab.send("Hi")
    expect(tab.page.locator("#loading")).to_contain_text("downloading42%")
    expect(tab.answers).to_contain_text("Waiting for the model")
    backend.status = Status("ready")
    expect(tab.answers).to_contain_text("Next in the queue")
    tab.page.keyboard.press("Escape")
    expect(tab.finished()).to_contain_text("Stopped")
    assert backend.comes_to_run(0)

    with server.start_post("/v1/chat/completions", {"messages": HELLO}):
        assert backend.comes_to_run(1)
        tab.button("Retry").click()
        expect(tab.answers).to_contain_text("Number 2 in the queue")
        tab.button("Stop").click()
    assert backend.comes_to_run(0)


def test_retry_and_edit_replace_what_follows_and_can_be_undone(tab, backend):
    backend.script = [Text(0, "Part"), EngineError("The engine died.")]
    expect(tab.ask("One")).to_contain_text("PartThe engine died.")
    backend.script = greeting
    tab.button("Retry").click()
    expect(tab.answers).to_contain_text(ANSWER.strip())
    tab.finished()
    tab.ask("Two")

    tab.button("Edit").first.click()
    tab.page.keyboard.type(" more")
    tab.page.keyboard.press("Shift+Enter")
    tab.page.keyboard.type("line\n")
    expect(tab.questions).to_have_text(["One more line"])
    tab.finished()
    assert sent(backend) == [("user", "One more\nline")]
    tab.button("Undo").click()
    tab.page.reload()
    expect(tab.questions).to_have_text(["One", "Two"])


def test_a_stream_that_is_cut_does_not_look_complete(tab, backend):
    chunk = json.dumps({"choices": [{"delta": {"content": "Half"}}]})
    tab.page.route(
        "**/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\n"), times=1
    )
    expect(tab.ask("One")).to_contain_text("HalfThe connection broke")
    tab.page.route("**/completions", lambda route: route.fulfill(status=530, body="<p>"), times=1)
    expect(tab.ask("Two")).to_contain_text("cannot be reached")

    backend.script = [Text(0, "So far"), Pause()]
    tab.send("Three")
    expect(tab.answers.last).to_contain_text("So far")
    tab.page.reload()
    expect(tab.finished()).to_contain_text(re.compile("So far(Unfinished|The connection broke)"))


def test_settings_are_sent_and_kept_and_blank_ones_leave_the_models_defaults(tab, backend):
    tab.button("Settings").click()
    for label, value in {"System prompt": "Be brief.", "Temperature": "0", "Top p": "7"}.items():
        tab.page.get_by_label(label, exact=True).fill(value)
    tab.page.get_by_label("Longest answer").fill("9")
    tab.page.get_by_label("Thinking").select_option("On")
    tab.page.keyboard.press("Escape")
    for _ in ("at once", "after a reload"):
        tab.ask("Hi")
        request = backend.requests[-1]
        assert sent(backend)[0] == ("system", "Be brief.")
        assert (request.max_tokens, request.prompt.thinking) == (9, True)
        sampling = request.sampling
        assert (sampling.temperature, sampling.top_p, sampling.top_k) == (0, 1, 20)
        tab.page.reload()


def test_the_snippets_work_and_never_hold_the_owners_key(tab, server, backend):
    def snippet(client):
        tab.page.get_by_label(client, exact=True).check()
        return tab.page.locator("#snippet code").inner_text()

    tab.open(f"{server.url}/#key={KEY}").button("Connect").click()
    expect(tab.page.locator("#owner-note")).to_be_visible()
    programs = f"{snippet('Python')}\n{snippet('Anthropic')}"
    alone = {"capture_output": True, "encoding": "utf-8", "env": {"PYTHONUTF8": "1"}}
    assert subprocess.run([sys.executable, "-c", programs], **alone).stdout == ANSWER * 2
    reply = json.loads(subprocess.run(["sh", "-c", snippet("curl")], **alone).stdout)
    assert reply["choices"][0]["message"]["content"] == ANSWER
    [model] = yaml.safe_load(snippet("Continue"))["models"]
    assert (model["apiBase"], model["model"]) == (f"{server.url}/v1", MODEL.name)
    assert model["apiKey"] == server.team.guest.key
    assert server.team.guest.key in snippet("JavaScript")
    assert KEY not in tab.page.content()


def test_chats_are_exported_without_the_key_and_imported_once(tab, server):
    tab.ask("Grüße / 你好")
    exported = tab.download("Export all")
    tab.titles.hover()
    assert ANSWER in tab.download("Export as Markdown: Grüße / 你好")
    assert server.team.guest.key not in exported
    tab.button("Delete: Grüße / 你好").click()
    tab.button("Undo").click()
    tab.titles.hover()
    tab.button("Delete: Grüße / 你好").click()
    tab.page.reload()
    expect(tab.titles).to_have_count(0)

    for text, told in [
        ("\ufeff" + exported.replace("\n", "\r\n"), "Imported 1 chat"),
        (exported, "all here"),
        (exported[:-9], "cannot be read"),
        (json.dumps(json.loads(exported) | {"version": 2}), "newer colab_llm"),
    ]:
        tab.upload(text)
        expect(tab.page.locator("#toast")).to_contain_text(told)
    expect(tab.titles).to_have_text(["Grüße / 你好"])


def test_stored_chats_are_read_and_entries_that_cannot_be_are_left_alone(tab):
    foreign = {"colab_llm.v2.chat.3": "{}", "colab_llm.v1.chat.4": '{"id": "4", "mess'}
    entries = foreign | {"colab_llm.v1.chat.1-2": json.dumps(STORED)}
    tab.page.evaluate("(entries) => { Object.assign(localStorage, entries) }", entries)
    tab.page.reload()
    tab.button("Kept").click()
    expect(tab.answers).to_have_text("Old answer", use_inner_text=True)
    tab.ask("New")
    assert foreign.items() <= tab.page.evaluate("({ ...localStorage })").items()


def test_two_tabs_lose_nothing_even_in_one_conversation(tab, server, backend):
    other = Tab(tab.page.context.new_page()).open(server.url)
    tab.ask("Shared")
    other.button("Shared").click()
    other.ask("From the other")
    expect(tab.questions).to_have_text(["Shared", "From the other"])

    backend.script = [Text(0, "Slow"), Pause()]
    tab.send("First")
    expect(tab.answers.last).to_contain_text("Slow")
    expect(other.questions).to_have_count(3)
    backend.script = greeting
    other.ask("Second")
    tab.button("Stop").click()
    expect(other.titles).to_have_text(["Shared (copy)", "Shared"])
    copy, original = json.loads(other.download("Export all"))["chats"]
    assert [each["content"] for each in copy["messages"][-2:]] == ["First", "Slow"]
    assert [each["content"] for each in original["messages"][-2:]] == ["Second", ANSWER]
    assert other.faults == []


def test_with_storage_full_a_chat_goes_on_and_is_stored_once_there_is_room(tab, backend):
    tab.ask("Old " * 200)
    tab.fill_storage()
    tab.button("New chat").click()
    tab.ask("New")
    assert len(json.loads(tab.download("Export now"))["chats"]) == 2
    tab.titles.last.hover()
    tab.page.get_by_role("button", name="Delete: Old").click()
    expect(tab.page.locator("#full")).to_be_hidden()
    tab.page.reload()
    expect(tab.titles).to_have_text(["New"])


def test_an_answer_runs_no_script_and_loads_nothing(tab, backend):
    backend.script = [Reasoning(0, samples.HARMFUL), Text(0, samples.HARMFUL), finish()]
    answer = tab.ask(samples.HARMFUL)
    expect(answer.locator(".text")).to_contain_text("<script>window.ran = 1</script> <img")
    assert tab.page.locator("#messages :is(script, img, style, iframe), #chats img").count() == 0
    links = answer.locator(".text a").evaluate_all("(all) => all.map((a) => [a.href, a.rel])")
    assert links == [["https://pictures.invalid/loaded.png", "noreferrer"]]
    assert tab.page.evaluate("window.ran") is None
    assert not any("loaded" in url for url in tab.urls)


def test_markdown_reads_as_it_does_in_markdown_it(tab):
    ours = in_page(tab, "return given.map((text) => markdown(text).innerHTML)", samples.USUAL)
    for text, html in zip(samples.USUAL, ours, strict=True):
        assert Letters(html).found == Letters(MarkdownIt("js-default").render(text)).found, text


def test_text_drawn_a_letter_at_a_time_ends_as_if_drawn_whole_and_keeps_its_nodes(tab):
    body = """
        const live = document.createElement("div");
        let first;
        for (let end = 0; end <= given.length; end++) {
            patch(live, markdown(given.slice(0, end), true));
            if (end === 20) first = live.querySelector("strong").firstChild;
            if (end === 8 && live.textContent !== "Bold t") return live.textContent;
        }
        patch(live, markdown(given));
        return live.innerHTML === markdown(given).innerHTML && live.contains(first);"""
    assert in_page(tab, body, "\n\n".join(["**Bold text** first", *samples.USUAL[:7]])) is True


def test_no_text_makes_the_renderer_slow_or_deep(tab):
    # At this size, linear work takes milliseconds, and quadratic work up to a minute.
    body = """
        const depth = (node) => 1 + [...node.children].reduce((d, c) => Math.max(d, depth(c)), 0);
        return given.filter(([start, piece, end]) => {
            const began = performance.now();
            const node = markdown(start + piece + end);
            patch(node, markdown(start + piece.repeat(40_000 / piece.length) + end, true));
            return performance.now() - began > 5000 || depth(node) > 100;
        });"""
    assert in_page(tab, body, samples.SLOW) == []


def test_on_a_phone_nothing_is_wider_than_the_screen_and_the_list_is_a_drawer(
    browser, server, backend
):
    backend.script = [Text(0, f"{'w' * 99}\n```\n{'w' * 99}\n```\n{'a|' * 30}\n-|-"), finish()]
    phone = {"viewport": {"width": 340, "height": 640}, "is_mobile": True, "has_touch": True}
    with browser.new_context(**phone, color_scheme="dark") as profile:
        tab = Tab(profile.new_page()).open(f"{server.url}/#key={server.team.guest.key}")
        tab.send("w" * 99)  # on a screen's keyboard, Enter adds a line
        expect(tab.questions).to_have_count(0)
        tab.button("Send").tap()
        tab.finished()
        for part in ("html", "#scroller"):
            assert tab.page.locator(part).evaluate("(node) => node.scrollWidth") == 340
        expect(tab.titles).to_be_hidden()
        tab.button("Conversations").tap()
        tab.button("New chat").tap()
        expect(tab.page.get_by_text("What shall we work on?")).to_be_visible()
