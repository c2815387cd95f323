"""Formulas, and the Markdown that models write beyond the standard."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

from colab_llm.api.maths import to_mathml
from colab_llm.generation import Text
from tests.api.scripted import finish

pytestmark = pytest.mark.once


def answer_to(tab, backend, text):
    backend.script = [Text(0, text), finish()]
    return tab.ask("Write").locator(".text")


def nodes(tree):
    yield tree
    for child in tree[2:]:
        if isinstance(child, list):
            yield from nodes(child)


def test_formulas_are_drawn_in_every_notation(tab, backend):
    minus, star = "\N{MINUS SIGN}", "*"
    written = {
        "$a*b*c$": f"a{star}b{star}c",
        r"So $\{1,2\}$.": "{1,2}",
        r"\[ E = mc^2 \]": "E=mc2",
        r"The \(x_1\) and": "x1",
        "The $ y $ and": "y",
        "So:\n$$\na\n- b\n\n+ c\n$$": f"a{minus}b+c",
        "- \\[\n  \\begin{aligned} a &= 1 \\\\ b &= 2 \\end{aligned}\n  \\]": "a=1b=2",
        "| n |\n|-|\n| $|z|$ |": "|z|",
    }
    answer = answer_to(tab, backend, "\n\n".join(written))
    expect(answer.locator("math")).to_have_text(list(written.values()))
    expect(answer.locator("math[display=block]")).to_have_count(3)


def test_prices_variables_code_and_broken_formulas_stay_as_written(tab, backend):
    lines = ["$5 or $6", "5 $ or 6 $ each", "$HOME/$USER", "US$1-$2", r"$\frac{a$", r"$x^$"]
    answer = answer_to(tab, backend, "\n\n".join([*lines, "`$x$`", "$y$"]))
    expect(answer.locator("math")).to_have_text(["y"])
    expect(answer.locator("p")).to_have_text([*lines, "$x$", "y"])


def test_a_fence_inside_a_fence_and_a_pipe_inside_code_split_nothing(tab, backend):
    inner = "Run:\n```sh\nls\n```\nDone"
    answer = answer_to(tab, backend, f"```md\n{inner}\n```\n| a | b |\n|-|-|\n| `x | y` | z |")
    assert answer.locator("pre").all_text_contents() == [inner]
    expect(answer.locator("td")).to_have_text(["x | y", "z"])


PIECES = [
    *(r"\href{https://a.invalid}", r"\style{position:fixed}", r"\class{primary}", r"\color{red}"),
    *(r"\text{<img src=x>}", r"\hspace{9999em}", r"\rule{99em}{99em}", r"\unicode{xD800}"),
    *(r"\frac", r"\sqrt", r"\left(", r"\right)", "{", "}", "{x}", "^", "_", "&", "<", '"'),
]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=6).map("".join))
def test_no_formula_gets_a_link_a_style_or_a_size_of_its_own(latex):
    for tag, attributes, *_ in nodes(to_mathml(latex + "{x}") or ["math", {}]):
        assert tag.startswith("m")
        assert not attributes.keys() & {"href", "style", "class", "id", "mathcolor"}
        assert "99" not in str(attributes)


@pytest.mark.parametrize(
    "latex", ["x" * 2001, "{" * 900 + "}" * 900, r"\def\a{\a\a}\a", r"\sideset{a}{b}{c}"]
)
def test_a_formula_past_the_limits_is_left_as_text(latex):
    assert to_mathml(latex) is None


def test_too_many_formulas_at_once_are_refused(server):
    assert server.client().post("/page/maths", json={"formulas": ["x"] * 33}).status_code == 400
