"""The panel's HTML. Models, repos, tunnels and errors write some of it, so all is escaped."""

from typing import Any

import jinja2
from markdown_it import MarkdownIt
from markupsafe import Markup

from colab_llm.notebook.messages import reworded

# HTML stays text, no image loads, and no link can take the notebook's tab elsewhere.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True}).disable(
    ["image", "link", "autolink", "reference"]
)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("colab_llm.notebook"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters["markdown"] = lambda text: Markup(_MARKDOWN.render(text))
_TEMPLATES.filters["reworded"] = reworded


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.html").render(values)


def set_visible(widget: Any, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def style() -> str:
    return f"<style>{_TEMPLATES.get_template('panel.css').render()}</style>"
