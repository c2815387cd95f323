"""A server's State as HTML: the heading, the notes, and the card with its link and keys."""

import functools
import json
import math
import re
import time

import segno
from markupsafe import Markup

from colab_llm.hosting import hosted_notebook
from colab_llm.notebook.markup import render
from colab_llm.server.state import State

_NO_GPU = "The model runs on the CPU. For a GPU, "
_WHERE_GPUS_ARE = {
    "colab": "pick one under Runtime > Change runtime type, then Run all.",
    "kaggle": "pick one under Settings > Accelerator, then Run all.",
}


_PLAN = re.compile(r"(The plan for .*?, estimated): (.*)\.")


def render_header(state: State) -> str:
    if has_ended(state):
        stage, title, facts = state.status.stage.title(), "", ["Run the cell to start again."]
    elif state.switching_to:
        stage, title, facts = "Switching", state.switching_to, ["The keys stay the same"]
    elif model := state.model:
        stage, title, facts = "Serving", model.name, [model.device, f"context: {model.context:,}"]
        facts += [f"kernels: {state.status.path}"] if state.status.path else []
    elif state.status.outage:
        stage, title, facts = "Restarting", "colab_llm", ["The link and keys stay the same"]
    else:
        stage, title, facts = "Starting", "colab_llm", []
    if state.expires_at and state.tunnel:
        hours, minutes = divmod(max(0, math.ceil((state.expires_at - time.time()) / 60)), 60)
        facts.append(f"the link closes in {f'{hours} h ' if hours else ''}{minutes} min")
    return render("header", stage=stage, title=title, facts=facts)


def render_card(state: State, *, with_owner_key: bool = False) -> str:
    return render(
        "card",
        link=state.link,
        url=state.url,
        reach=_reach(state),
        guest_key=state.guest_key,
        owner_key=with_owner_key and state.shown_key,
        qr=_qr_code(state.link),
        snippet=_snippet(state),
    )


def render_notes(state: State, error: object) -> str:
    """The plan is drawn as a table, and a failed switch is left to the Model tab."""
    rest, plan = [], ""
    for note in notes(state):
        if found := _PLAN.fullmatch(note):
            rows = [re.split(r" (?=\d)", each, maxsplit=1) for each in found[2].split("; ")]
            if all(len(row) == 2 for row in rows):
                plan = render("plan", title=found[1], rows=rows)
                continue
        if note != state.switch_failure:
            rest.append(note)
    return render("notes", notes=rest, error=error) + plan


def has_ended(state: State) -> bool:
    return state.status.stage in ("stopped", "failed")


def notes(state: State) -> list[str]:
    found = list(state.notes)
    # A free tier that is out of GPUs offers a runtime without one, which is easy to miss.
    if (host := hosted_notebook()) and state.model and state.model.device == "CPU":
        found.append(_NO_GPU + _WHERE_GPUS_ARE[host])
    return found


@functools.lru_cache(1)  # the card is drawn each second, in the process that streams the tokens
def _qr_code(link: str) -> Markup:
    # Dark on white in any theme: not every camera reads it the other way round.
    return Markup(segno.make_qr(link, error="l").svg_inline(omitsize=True, light="#fff"))


def _reach(state: State) -> str:
    if state.tunnel and state.tunnel.stage == "open":
        return f"works for anyone who has it, through {state.tunnel.provider}"
    return "is a local one: no tunnel is open"


def _snippet(state: State) -> str:
    return f"""\
from openai import OpenAI

client = OpenAI(
    base_url={_literal(state.url + "/v1")},
    api_key={_literal(state.guest_key)},
)
reply = client.chat.completions.create(
    model={_literal(state.model.name if state.model else "default")},
    messages=[{{"role": "user", "content": "Say hello."}}],
    max_tokens=128,
)
print(reply.choices[0].message.content)"""


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
