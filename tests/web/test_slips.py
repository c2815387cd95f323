"""Nothing that a user wrote or got is lost to one slip, and no chat reaches a dead end."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from colab_llm.errors import ContextLengthError
from colab_llm.generation import Finish, Text, Usage
from tests.api.scripted import ANSWER, MODEL, Pause, finish
from tests.web.tab import Tab, sent

pytestmark = pytest.mark.once
HERE = Path(__file__).parent  # the two _v1 files are as the first release's page wrote them


@pytest.fixture
def small_context(backend, monkeypatch):
    """The model takes 100 characters."""
    generate = backend.generate

    async def checked(request):
        if sum(len(each.content) for each in request.prompt.messages) > 100:
            raise ContextLengthError("Shorten it.")
        return await generate(request)

    monkeypatch.setattr(backend, "generate", checked)


def start_chats(tab, *titles):
    for title in titles:
        tab.button("New chat").click()
        tab.ask(title)


def test_a_full_context_leaves_the_oldest_turns_out_and_says_so(tab, backend, small_context):
    for letter in "ab":
        expect(tab.ask(letter * 40)).not_to_contain_text("left out")
    expect(tab.ask("hi")).to_contain_text("oldest turns were left out")
    assert sent(backend) == [("user", "b" * 40), ("assistant", ANSWER), ("user", "hi")]
    expect(tab.questions).to_have_count(3)


def test_turns_are_left_out_before_the_answer_has_no_room(tab, backend):
    tab.ask("One")
    backend.script = [Text(0, "Long"), Finish(0, "length", Usage(2000, 40, 0))]
    tab.ask("Two")
    tab.ask("Three")
    assert sent(backend) == [("user", "Two"), ("assistant", "Long"), ("user", "Three")]


def test_a_refused_text_is_not_sent_again_and_costs_no_history(tab, backend, small_context):
    tab.ask("First")
    expect(tab.ask("x" * 200)).to_contain_text("will not be sent")
    tab.ask("Other")
    assert sent(backend) == [("user", "First"), ("assistant", ANSWER), ("user", "Other")]


def test_a_double_click_deletes_one_chat_and_every_deletion_can_be_undone(tab):
    start_chats(tab, "A", "B", "C")
    tab.titles.first.hover()
    tab.button("Delete: C").dblclick(delay=50)
    expect(tab.titles).to_have_text(["B", "A"])
    tab.button("Delete: B").click()
    tab.ask("D")
    tab.button("Undo").click()
    tab.button("Undo").click()
    tab.page.reload()
    expect(tab.titles).to_have_text(["D", "C", "B", "A"])


def test_a_double_click_on_send_does_not_stop_the_answer(tab, backend):
    backend.script = [Text(0, "Going"), Pause()]
    tab.prompt.fill("Hi")
    tab.button("Send").dblclick(delay=50)
    expect(tab.answers).to_contain_text("Going")
    expect(tab.answers).to_have_attribute("aria-busy", "true")
    tab.button("Stop").click()


def test_undo_after_two_retries_brings_the_later_turns_back_and_every_version_is_kept(tab, backend):
    for question in ("One", "Two", "Three"):
        tab.ask(question)
    for answer in ("Second", "Third"):
        backend.script = [Text(0, answer), finish()]
        tab.button("Retry").first.click()
        expect(tab.finished()).to_contain_text(answer)
    expect(tab.page.locator("#toast")).to_contain_text("with 2 later turns")
    tab.button("Undo").click()
    expect(tab.questions).to_have_text(["One", "Two", "Three"])
    tab.page.reload()
    for answer in ("Second", "Third"):
        tab.button("Later version").click()
        expect(tab.answers).to_contain_text([answer])


def test_retries_while_offline_keep_the_good_answer(tab):
    tab.ask("One")
    tab.page.route("**/completions", lambda route: route.abort(), times=2)
    for _ in range(2):
        tab.button("Retry").click()
        expect(tab.finished()).to_contain_text("cannot be reached")
    expect(tab.answers).to_contain_text("2/2")
    tab.button("Undo").click()
    expect(tab.answers).to_contain_text(ANSWER.strip())


def test_the_title_follows_the_first_question_until_the_chat_is_renamed(tab):
    def edit():
        tab.button("Edit").click()
        tab.page.keyboard.type("er\n")
        tab.finished()

    tab.ask("Old")
    edit()
    expect(tab.titles).to_have_text(["Older"])
    tab.button("Undo").click()
    tab.titles.hover()
    tab.button("Rename: Old").click()
    tab.page.keyboard.type("Mine\n")
    edit()
    tab.page.reload()
    expect(tab.titles).to_have_text(["Mine"])


def test_forget_key_holds_in_every_tab_and_says_that_the_chats_stay(tab):
    tab.ask("Private")
    other = tab.beside()
    expect(other.page.locator("#name")).to_have_text("guest")
    tab.button("Forget key").click()
    expect(other.page.get_by_text("Enter your key")).to_be_visible()
    other.page.evaluate("import('/web/status.js').then((status) => status.refresh())")
    tab.page.reload()
    expect(tab.page.get_by_text("Your chats stay in this browser")).to_be_visible()
    tab.button("Delete all chats").click()
    assert tab.page.evaluate("localStorage.length") == 0


def test_a_draft_stays_with_its_chat_and_outlives_a_reload(tab):
    tab.ask("A")
    tab.prompt.fill("For A")
    tab.button("New chat").click()
    expect(tab.prompt).to_have_value("")
    tab.prompt.fill("For a new one")
    tab.page.reload()
    expect(tab.prompt).to_have_value("For a new one")
    tab.button("A").click()
    expect(tab.prompt).to_have_value("For A")


def test_reset_clears_the_system_prompt_too_and_can_be_undone(tab):
    tab.button("Settings").click()
    (system := tab.page.get_by_label("System prompt")).fill("Be brief.")
    tab.button("Reset").click()
    expect(system).to_have_value("")
    tab.button("Undo reset").click()
    expect(system).to_have_value("Be brief.")


def test_an_import_into_full_storage_says_so(tab):
    expect(tab.page.locator("#name")).to_have_text("guest")
    tab.fill_storage()
    tab.upload((HERE / "export_v1.json").read_text())
    expect(tab.page.locator("#toast")).to_contain_text("Storage is full")


def test_on_a_phone_the_notice_covers_nothing_and_escape_closes_only_the_drawer(
    browser, server, backend
):
    phone = {"viewport": {"width": 340, "height": 640}, "is_mobile": True, "has_touch": True}
    with browser.new_context(**phone) as profile:
        tab = Tab(profile.new_page()).open(f"{server.url}/#key={server.team.guest.key}")
        tab.prompt.fill("Hi")
        tab.button("Send").tap()
        tab.finished()
        backend.script = [Text(0, "Going"), Pause()]
        tab.button("Retry").tap()
        notice = tab.page.locator("#toast").bounding_box()
        assert notice["y"] + notice["height"] <= tab.questions.bounding_box()["y"]
        assert tab.button("Undo").bounding_box()["height"] >= 44
        tab.button("Conversations").tap()
        tab.page.keyboard.press("Escape")
        expect(tab.titles).to_be_hidden()
        expect(tab.answers).to_have_attribute("aria-busy", "true")


@pytest.mark.parametrize("way", ["storage", "export"])
def test_what_the_first_release_wrote_opens_whole(tab, backend, way):
    export = (HERE / "export_v1.json").read_text()
    if way == "storage":
        entries = json.loads((HERE / "storage_v1.json").read_text())
        tab.page.evaluate("(entries) => { Object.assign(localStorage, entries) }", entries)
        tab.page.reload()
    else:
        tab.upload(export)
    tab.button("Grüße: what is 2 + 2?").click()
    expect(tab.answers).to_contain_text(["Let me think.It is four.", "HalfThe engine died."])
    written, again = (json.loads(text)["chats"] for text in (export, tab.download("Export all")))
    assert [chat | {"id": ""} for chat in again] == [chat | {"id": ""} for chat in written]
    tab.ask("More")
    assert len(sent(backend)) == (6 if way == "storage" else 5)  # storage has a system prompt


def test_a_picker_appears_with_a_second_language_model_and_its_choice_is_sent(tab, backend):
    picker = tab.page.get_by_label("Model", exact=True)
    tab.ask("Hi")
    expect(picker).to_be_hidden()
    cards = [{"id": name, "max_model_len": 2048} for name in (MODEL.name, "pirate")]
    listing = {"data": [*cards, {"id": "an-embedder"}]}
    tab.page.route("**/v1/models", lambda route: route.fulfill(json=listing), times=2)
    tab.page.reload()
    expect(picker.locator("option")).to_have_text(["tiny", "pirate"])
    picker.select_option("pirate")
    tab.page.reload()
    expect(picker).to_have_value("pirate")
    tab.ask("Ahoy")
    assert backend.requests[-1].model == "pirate"
