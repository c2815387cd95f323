"""POST /page/maths: LaTeX in an answer, as MathML for the chat page."""

import html
import re
from typing import Any
from xml.etree.ElementTree import Element

from fastapi import APIRouter
from latex2mathml.converter import convert_to_element
from pydantic import Field

from colab_llm.api.http.bodies import Body, JsonRoute
from colab_llm.concurrency import on_thread

FORMULAS, CHARACTERS, DEPTH = 32, 2000, 40  # web/maths.js has the first two as well

Tree = list[Any]  # a tag, its attributes, and then its children: text or trees

# Whatever else the library writes is dropped: links, styles, colours and sizes among it.
_TAGS = re.compile(
    r"math|m(i|n|o|text|space|row|frac|sqrt|root|style|phantom|sub|sup|subsup|under|over|underover"
    r"|table|tr|td|enclose)"
)
_WORDS = re.compile(
    r"accent|accentunder|columnalign|displaystyle|fence|form|largeop|mathvariant|movablelimits"
    r"|notation|separator|stretchy"
)
_LENGTHS = re.compile(r"linethickness|[lr]space|m(in|ax)size|width")
# Macros can expand without end, and each nested \sideset doubles the work.
_EXPANDING = re.compile(r"\\((re)?new(?!line)|provide|Declare|[gex]?def|let|sideset)")
_ALIGNED = re.compile(r"(\\(?:begin|end))\{(?:align|aligned|gather|gathered|eqnarray)\*?\}")
_NUMBERING = re.compile(r"\\(?:begin|end)\{equation\*?\}|\\label\{[^{}]*\}|\\nonumber")


class Formulas(Body):
    formulas: list[str] = Field(max_length=FORMULAS)


def routes() -> APIRouter:
    router = APIRouter(route_class=JsonRoute)

    @router.post("/page/maths")
    async def draw(body: Formulas) -> list[Tree | None]:
        return await on_thread(lambda: [to_mathml(latex) for latex in body.formulas])

    return router


def to_mathml(latex: str) -> Tree | None:
    """None if it cannot be drawn. A tree, not markup, so that text can never become a tag."""
    if len(latex) > CHARACTERS or _EXPANDING.search(latex):
        return None
    bare = re.sub(r"\\.", "", latex)
    if bare.count("{") != bare.count("}"):  # the library would draw a part of it
        return None
    latex = _ALIGNED.sub(r"\1{align*}", _NUMBERING.sub("", latex))
    try:
        return _tree(convert_to_element(latex), DEPTH)
    except Exception:  # the library's errors have no common base
        return None


def _tree(element: Element, levels_left: int) -> Tree:
    if not levels_left:
        raise RecursionError
    tag = element.tag if _TAGS.fullmatch(element.tag) else "mrow"
    attributes = {name: value for name, value in element.items() if _is_harmless(name, value)}
    text = [html.unescape(element.text)] if element.text else []  # symbols come as references
    return [tag, attributes, *text, *(_tree(child, levels_left - 1) for child in element)]


def _is_harmless(name: str, value: str) -> bool:
    if _LENGTHS.fullmatch(name):
        return bool(re.fullmatch(r"0|\d(\.\d{1,4})?(em|ex|pt|px)", value))
    return bool(_WORDS.fullmatch(name) and re.fullmatch(r"[a-z -]{1,40}", value))
